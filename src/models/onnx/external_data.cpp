#include "models/onnx/external_data.h"

#include <algorithm>
#include <cstdint>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/input_file.h"
#include "files/io/limits.h"
#include "files/io/paths.h"

namespace bitlathe::onnx {
namespace fs = std::filesystem;

std::string ExternalData::Range::read() const {
  std::string bytes(length, '\0');
  InputFile(file).read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

// Any bytes pass for weights, so a link could copy a private file into the output.
fs::path ExternalData::find(std::string_view tensor, const std::string& location) const {
  const fs::path name = fs::path(location).lexically_normal();
  if (name.empty() || name.is_absolute() || *name.begin() == "..") {
    fail(ErrorCode::BadFile, "\"{}\" in {} has its data at \"{}\", outside the model's folder",
         tensor, model_.string(), name.string());
  }
  fs::path path = model_.parent_path() / name;
  if (!is_present(path)) {
    fail(ErrorCode::Io, "{} keeps its weights in {}, which is missing; copy that file too",
         model_.string(), path.string());
  }
  if (!lies_with_model(path, model_.parent_path())) {
    fail(ErrorCode::BadFile,
         "{} keeps its weights in {}, a link to outside the model's folder; if you trust it, put "
         "the file itself there",
         model_.string(), path.string());
  }
  return path;
}

ExternalData::Range ExternalData::claim(std::string_view tensor, const Entries& entries,
                                        std::optional<std::size_t> usual_length) {
  const InputFile file(find(tensor, entries.location));
  const auto number = [&](std::string_view key, const std::string& text, std::size_t otherwise) {
    const auto parsed = text.empty() ? otherwise : parse_number<std::size_t>(text);
    if (parsed && *parsed <= INT64_MAX) return *parsed;
    fail(ErrorCode::BadFile, "\"{}\" in {} has the {} \"{}\", which is not a number of bytes",
         tensor, model_.string(), key, text);
  };
  const std::size_t offset = number("offset", entries.offset, 0);
  const std::size_t length = number(
      "length", entries.length, usual_length.value_or(file.size() - std::min(offset, file.size())));
  if (offset + length > file.size()) file.fail_cut_short(offset + length);
  const std::size_t claimed = claimed_[file.path()] += length;
  if (claimed > limits::kOnnxDataReuse * file.size()) {
    fail(ErrorCode::LimitExceeded,
         "the tensors of {} claim over {} times the bytes that {} has, which is the limit",
         model_.string(), limits::kOnnxDataReuse, file.path().string());
  }
  return {file.path(), offset, length};
}

std::vector<fs::path> ExternalData::files() const {
  std::vector<fs::path> paths;
  paths.reserve(claimed_.size());
  for (const auto& entry : claimed_) paths.push_back(entry.first);
  return paths;
}

}  // namespace bitlathe::onnx
