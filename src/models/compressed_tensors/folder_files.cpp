#include "models/compressed_tensors/folder_files.h"

#include <algorithm>
#include <vector>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/output_file.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightEndings[] = {
    ".safetensors", ".index.json", ".bin",     ".pt", ".pth",    ".ckpt", ".gguf", ".onnx",
    ".onnx_data",   ".h5",         ".msgpack", ".ot", ".tflite", ".npz",  ".npy",  ".mlmodel"};

bool holds_weights(const fs::path& file) {
  return std::ranges::any_of(kWeightEndings,
                             [&](std::string_view ending) { return has_ending(file, ending); });
}

/// Such as 2_Dense: a further module of sentence-transformers, whose weights the model needs.
bool is_numbered_module(const fs::path& folder) {
  const std::string name = folder.filename().string();
  const std::size_t end = name.find_first_not_of("0123456789");
  return end != 0 && end != std::string::npos && name[end] == '_';
}

void copy_companion(const fs::path& file, const fs::path& to) {
  std::error_code error;
  fs::create_directories(to.parent_path(), error);
  if (!fs::copy_file(file, to, error))
    fail(ErrorCode::Io, "cannot copy {}: {}", file.string(), error.message());
  // Those of the Hub's cache may be read-only.
  fs::permissions(to, fs::perms::owner_write, fs::perm_options::add, error);
}

/// Whether a file of weights, or a folder with some, goes by a name that another form of the model
/// itself has, or the state of its training.
bool is_model_again(const fs::path& name) {
  constexpr std::string_view kStarts =
      "model pytorch_model tf_model flax_model rust_model consolidated original onnx openvino "
      "coreml metal checkpoint- training_args optimizer scheduler rng_state";
  return has_ending(name, ".gguf") || std::ranges::any_of(split(kStarts, ' '), [&](auto start) {
           return name.filename().string().starts_with(start);
         });
}

/// Each path is within the checkpoint's folder.
struct Companions {
  std::vector<fs::path> copied;
  std::vector<fs::path> weights;
};

Companions companions_in(const fs::path& from) {
  Companions found;
  for (std::vector<fs::path> left = {""}; !left.empty();) {
    const fs::path inside = left.back();
    left.pop_back();
    const std::vector<fs::path> entries = files_ending_in(from / inside, "");
    const bool keeps_weights = is_numbered_module(inside);
    if (!inside.empty() && !keeps_weights && std::ranges::any_of(entries, holds_weights)) {
      found.weights.push_back(inside);
      continue;
    }
    for (const fs::path& entry : entries) {
      const fs::path name = inside / entry.filename();
      std::error_code ignored;
      if (is_folder(entry)) {
        // A link may lead in a circle.
        if (!fs::is_symlink(entry, ignored) && name.filename() != "__pycache__")
          left.push_back(name);
      } else if (fs::is_regular_file(entry, ignored)) {
        (keeps_weights || !holds_weights(entry) ? found.copied : found.weights).push_back(name);
      }
    }
  }
  return found;
}

}  // namespace

void complete_folder(const fs::path& from, const fs::path& to,
                     const std::map<std::string, std::string>& texts) {
  for (const auto& [name, text] : texts) {
    OutputFile output(to / name);
    output.write(0, std::as_bytes(std::span(text)));
    output.commit();
  }
  for (const fs::path& name : companions_in(from).copied) {
    if (!texts.contains(name.string())) copy_companion(from / name, to / name);
  }
}

void warn_of_companions(const fs::path& from, std::span<const fs::path> read,
                        std::vector<std::string>& warnings) {
  const Companions companions = companions_in(from);
  for (const fs::path& name : companions.weights) {
    if (is_model_again(name) || is_model_again(*name.begin()) ||
        std::ranges::count(read, name, &fs::path::filename) != 0)
      continue;
    warnings.push_back(
        fmt::format("{} holds other weights, and is left out; copy it over if the model needs it",
                    name.string()));
  }
  for (const fs::path& name : companions.copied) {
    if (lies_with_model(from / name, from)) continue;
    warnings.push_back(fmt::format(
        "{} is a link to outside the model's folder, and what it leads to is copied; look at it "
        "before you publish the output",
        name.string()));
  }
}

}  // namespace bitlathe
