#include "models/imatrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/fail.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"

namespace bitlathe {
namespace {

constexpr std::string_view kSums = ".in_sum2";
constexpr std::string_view kCounts = ".counts";

std::vector<float> floats_of(const std::filesystem::path& path, const StoredTensor& tensor) {
  if (tensor.meta.dtype() != DType::F32) {
    fail(ErrorCode::BadFile, "{}: \"{}\" is {}, and an imatrix holds f32", path.string(),
         tensor.name, dtype_name(tensor.meta.dtype()));
  }
  std::vector<float> values(tensor.meta.numel());
  tensor.read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace

Imatrix Imatrix::read(const std::filesystem::path& path) {
  Imatrix imatrix;
  imatrix.path_ = path;
  if (const InputFile file(path); file.head(kGgufMagic.size()) == kGgufMagic) {
    imatrix.read_gguf_form();
  } else {
    imatrix.read_legacy_form(file);
  }
  if (imatrix.entries_.empty()) {
    fail(ErrorCode::BadFile, "{} is not an imatrix: it has no statistics; llama-imatrix makes one",
         path.string());
  }
  return imatrix;
}

void Imatrix::read_gguf_form() {
  const GgufModel file = read_gguf(path_);
  dataset_ = file.metadata.first_text("imatrix.datasets").value_or("");
  chunks_ = static_cast<std::uint32_t>(file.metadata.integer("imatrix.chunk_count").value_or(0));

  struct Pair {
    const StoredTensor* sums = nullptr;
    const StoredTensor* counts = nullptr;
  };
  std::map<std::string, Pair> pairs;
  for (const StoredTensor& tensor : file.tensors) {
    const std::string weight = tensor.name.substr(0, tensor.name.rfind('.'));
    if (tensor.name.ends_with(kSums)) pairs[weight].sums = &tensor;
    if (tensor.name.ends_with(kCounts)) pairs[weight].counts = &tensor;
  }
  for (const auto& [name, pair] : pairs) {
    if (pair.sums == nullptr || pair.counts == nullptr || pair.sums->meta.numel() == 0 ||
        pair.sums->meta.numel() / pair.sums->meta.row_length() != pair.counts->meta.numel()) {
      fail(ErrorCode::BadFile, "{} is damaged: the sums and counts of \"{}\" do not match",
           path_.string(), name);
    }
    add(name, floats_of(path_, *pair.sums), floats_of(path_, *pair.counts));
  }
}

void Imatrix::read_legacy_form(const InputFile& file) {
  ByteCursor cursor(file, file.size());
  // The form has no magic number, so a count that makes no sense is the sign of another file.
  const auto read_count = [&](std::size_t limit) {
    const std::size_t count = file.size() < 4 ? 0 : cursor.number<std::uint32_t>();
    if (count == 0 || count > limit) fail_wrong_format(file, "an imatrix, as llama-imatrix writes");
    return count;
  };
  for (std::size_t left = read_count(limits::kTensors); left > 0; --left) {
    const std::string name(cursor.take(read_count(limits::kNameBytes)));
    const auto calls = static_cast<float>(std::max(cursor.number<std::int32_t>(), 1));
    const std::string_view bytes = cursor.take(read_count(INT32_MAX) * sizeof(float));
    std::vector<float> sums(bytes.size() / sizeof(float));
    std::memcpy(sums.data(), bytes.data(), bytes.size());
    add(name, std::move(sums), {&calls, 1});
  }
  if (cursor.position() == file.size()) return;
  chunks_ = cursor.number<std::uint32_t>();
  dataset_ = cursor.take(cursor.number<std::uint32_t>());
}

void Imatrix::add(const std::string& name, std::vector<float> sums, std::span<const float> counts) {
  const auto check = [&](std::span<const float> values) {
    for (const float value : values) {
      if (std::isfinite(value) && value >= 0) continue;
      fail(std::isfinite(value) ? ErrorCode::BadFile : ErrorCode::NonFinite,
           "{}: the entry for \"{}\" holds {}, and importance must be finite and not negative; "
           "make the imatrix again, from the model's BF16 or F32 form",
           path_.string(), name, value);
    }
  };
  check(sums);
  check(counts);
  const std::size_t columns = sums.size() / counts.size();
  for (std::size_t matrix = 0; matrix < counts.size(); ++matrix) {
    for (float& sum : std::span(sums).subspan(matrix * columns, columns)) {
      sum = counts[matrix] > 0 ? sum / std::max(counts[matrix], 1.0F) : 1.0F;
    }
  }
  if (counts.size() > 1) {
    total_experts_ += counts.size();
    unreached_experts_ += static_cast<std::size_t>(std::ranges::count(counts, 0.0F));
  }
  if (!entries_.emplace(name, std::move(sums)).second) {
    fail(ErrorCode::BadFile, "{} is damaged: it has two entries for \"{}\"", path_.string(), name);
  }
}

std::span<const float> Imatrix::for_tensor(const StoredTensor& tensor) const {
  const auto entry = entries_.find(tensor.name);
  if (entry == entries_.end()) return {};
  const Shape& shape = tensor.meta.shape();
  std::size_t needed = tensor.meta.row_length();
  for (std::size_t i = 0; i + 2 < shape.size(); ++i) needed *= shape[i];
  if (entry->second.size() != needed) {
    fail(ErrorCode::ShapeMismatch,
         "{} has {} values for \"{}\", which needs {}; use an imatrix made for this model",
         path_.string(), entry->second.size(), tensor.name, needed);
  }
  return entry->second;
}

void Imatrix::keep_entries(const std::function<bool(const std::string&)>& is_wanted) {
  std::erase_if(entries_, [&](const auto& entry) { return !is_wanted(entry.first); });
}

void Imatrix::rename_entries(const std::function<std::string(const std::string&)>& new_name) {
  for (auto& [name, means] : std::exchange(entries_, {}))
    entries_[new_name(name)] = std::move(means);
}

void Imatrix::describe_in(GgufMetadata& metadata) const {
  metadata.set("quantize.imatrix.file", path_.filename().string());
  metadata.erase("quantize.imatrix.dataset");
  if (!dataset_.empty()) {
    // The imatrix may have been made on Windows.
    metadata.set("quantize.imatrix.dataset", dataset_.substr(dataset_.find_last_of("/\\") + 1));
  }
  metadata.set("quantize.imatrix.entries_count", static_cast<std::uint32_t>(entries_.size()));
  metadata.erase("quantize.imatrix.chunks_count");
  if (chunks_ > 0) metadata.set("quantize.imatrix.chunks_count", chunks_);
}

}  // namespace bitlathe
