#include "calibrate/onnx/samples.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "core/text.h"
#include "files/io/paths.h"
#include "files/numpy/npy.h"
#include "files/tensor_file/tensor_file.h"

namespace bitlathe::onnx {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOtherBatchAxis =
    "Samples are cut from an array's first axis; if the model's batch is another axis, give each "
    "array one more axis in front, which counts the samples";

bool has_batch_on_later_axis(const Value& input) {
  const auto is_batch = [](const Dimension& it) { return contains(lower_case(it.name), "batch"); };
  return input.dimensions && std::ranges::any_of(*input.dimensions, is_batch) &&
         !is_batch(input.dimensions->front());
}

std::vector<StoredTensor> arrays_in(const fs::path& path) {
  // Such as the files' names, or labels.
  return container_of(path) == Container::Npz
             ? read_npz(std::make_shared<const InputFile>(path), NonNumbers::Skip)
             : read_tensor_file(path).tensors;
}

/// An array, as `count` samples of one input that lie one after another.
struct Slices {
  const Value* input;
  StoredTensor array;
  Shape shape;
  std::size_t count;
};

bool fits(const Value& input, const Shape& shape) {
  return !input.dimensions || std::ranges::equal(*input.dimensions, shape,
                                                 [](const Dimension& wanted, std::size_t size) {
                                                   return wanted.size < 0 ||
                                                          std::cmp_equal(wanted.size, size);
                                                 });
}

std::optional<Slices> slice(const Value& input, const StoredTensor& array, bool split_batches) {
  Shape shape = array.meta.shape();
  const std::size_t rank = input.dimensions ? input.dimensions->size() : shape.size();
  std::size_t count = 1;
  if (shape.size() == rank + 1) {
    count = shape[0];
    shape.erase(shape.begin());
  } else if (shape.size() + 1 == rank) {
    shape.insert(shape.begin(), 1);
  } else if (shape.size() == rank && rank > 0 && input.dimensions) {
    // A vector of no fixed length is a signal, not a batch.
    const std::int64_t fixed = input.dimensions->front().size;
    const std::size_t batch = fixed >= 0 ? fixed
                              : split_batches && rank > 1 && !has_batch_on_later_axis(input)
                                  ? 1
                                  : shape[0];
    if (batch != 0 && shape[0] % batch == 0) count = std::exchange(shape[0], batch) / batch;
  }
  if (!fits(input, shape)) return std::nullopt;
  return Slices{&input, array, shape, count};
}

class SampleFile {
 public:
  SampleFile(const fs::path& path, std::span<const Value> inputs)
      : path_(path), inputs_(inputs), arrays_(arrays_in(path)) {
    // Arrays of unequal lengths may still be one sample, such as the nodes and edges of a graph.
    if (!match(true) && !match(false))
      refuse("the arrays hold different numbers of samples", kOtherBatchAxis);
    // Such a file could claim any number of samples in a few bytes.
    const auto varies = [](const Slices& it) { return it.count > 1 && it.array.meta.numel() != 0; };
    if (count_ > 1 && std::ranges::none_of(slices_, varies)) refuse("its samples are empty");
  }

  [[nodiscard]] std::size_t size() const { return count_; }

  /// Whether an axis of the input's own was taken for the one that counts samples.
  [[nodiscard]] bool cuts_batches() const {
    return std::ranges::any_of(slices_, [](const Slices& it) {
      return it.count > 1 && it.shape.size() == it.array.meta.shape().size();
    });
  }

  [[nodiscard]] Sample read(std::size_t index) const {
    Sample sample;
    for (const Slices& slices : slices_) {
      TensorData data = TensorData::uninitialized(
          TensorMeta::from_shape(slices.shape, slices.array.meta.dtype()));
      slices.array.read(slices.count == 1 ? 0 : index * data.meta().byte_size(),
                        data.as_mut_bytes());
      const DType wanted = *slices.input->dtype;
      sample[slices.input->name] =
          data.dtype() == wanted ? std::move(data) : data.convert_dtype(wanted);
    }
    return sample;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause, std::string_view cure = {}) const {
    Names wanted;
    Names found;
    for (const Value& input : inputs_)
      wanted.push_back(fmt::format("\"{}\": {}", input.name, input.type_text()));
    constexpr std::size_t kShown = 8;
    for (const StoredTensor& array : std::span(arrays_).first(std::min(arrays_.size(), kShown))) {
      found.push_back(fmt::format("\"{}\": {} {}", array.name, dtype_name(array.meta.dtype()),
                                  array.meta.shape()));
    }
    fail(ErrorCode::BadFile,
         "{} does not suit the model: {}. The model expects {}; the file has {}{}{}{}",
         path_.string(), cause, fmt::join(wanted, ", "), fmt::join(found, ", "),
         arrays_.empty()           ? "nothing"
         : arrays_.size() > kShown ? ", ..."
                                   : "",
         cure.empty() ? "" : ". ", cure);
  }

  [[nodiscard]] const StoredTensor& array_for(const Value& input) const {
    const auto named = std::ranges::find(arrays_, input.name, &StoredTensor::name);
    if (named != arrays_.end()) return *named;
    const bool is_nameless =
        arrays_.size() == 1 && (arrays_[0].name == "arr_0" || has_ending(path_, ".npy"));
    if (!is_nameless || inputs_.size() != 1)
      refuse(fmt::format("no array is named \"{}\"", input.name));
    return arrays_[0];
  }

  bool match(bool split_batches) {
    slices_.clear();
    count_ = 1;
    for (const Value& input : inputs_) {
      const StoredTensor& array = array_for(input);
      // Other widths convert. Integers for floats are most likely pixels that were never scaled.
      if (!input.dtype || codec_of(*input.dtype).kind != codec_of(array.meta.dtype()).kind) {
        refuse(fmt::format("\"{}\" has the wrong type", input.name));
      }
      const std::optional<Slices> slices = slice(input, array, split_batches);
      if (!slices) refuse(fmt::format("\"{}\" has the wrong shape", input.name), kOtherBatchAxis);
      slices_.push_back(*slices);
      // An input that is given once serves every sample.
      if (slices->count == 1) continue;
      if (count_ != 1 && count_ != slices->count) return false;
      count_ = slices->count;
    }
    return true;
  }

  fs::path path_;
  std::span<const Value> inputs_;
  std::vector<StoredTensor> arrays_;
  std::vector<Slices> slices_;
  std::size_t count_ = 1;
};

}  // namespace

Samples::Samples(const fs::path& path, std::vector<Value> inputs) : inputs_(std::move(inputs)) {
  if (is_folder(path)) {
    for (const std::string_view ending : {".npy", ".npz", ".safetensors"}) {
      std::ranges::copy(files_ending_in(path, ending), std::back_inserter(files_));
    }
    std::ranges::sort(files_);
  } else {
    files_ = {path};
  }
  std::size_t total = 0;
  for (const fs::path& file : files_) ends_.push_back(total += SampleFile(file, inputs_).size());
  if (total == 0) {
    fail(ErrorCode::BadFile,
         "{} holds no samples; give a .npy, .npz or .safetensors file, or a folder of them",
         path.string());
  }
}

std::vector<std::size_t> Samples::all() const {
  std::vector<std::size_t> indexes(size());
  std::iota(indexes.begin(), indexes.end(), 0);
  return indexes;
}

void Samples::for_each(std::span<const std::size_t> indexes, std::string_view stage,
                       const Context& context, const Visitor& visit) const {
  std::optional<SampleFile> open;
  std::size_t file = 0;
  std::size_t done = 0;
  for (const std::size_t index : indexes) {
    for (; index >= ends_[file]; ++file) open.reset();
    if (!open) open.emplace(files_[file], inputs_);
    const std::size_t within = index - (file == 0 ? 0 : ends_[file - 1]);
    try {
      visit(open->read(within), index);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::Cancelled) throw;
      const bool may_be_miscut = error.code() == ErrorCode::BadFile && open->cuts_batches();
      fail(error.code(), "on sample {} of {}: {}{}", within, files_[file].string(), error.what(),
           may_be_miscut ? fmt::format(". {}", kOtherBatchAxis) : "");
    }
    report_progress(context, {stage, ++done, indexes.size()});
  }
}

std::optional<Sample> made_up_sample(std::span<const Value> inputs) {
  constexpr std::size_t kUsualLength = 32;
  constexpr std::size_t kMostElements = std::size_t{1} << 28;
  std::mt19937_64 random(1);
  Sample sample;
  for (const Value& input : inputs) {
    if (!input.dtype || !input.dimensions) return std::nullopt;
    Shape shape;
    for (const Dimension& dimension : *input.dimensions) {
      shape.push_back(dimension.size >= 0 ? dimension.size : shape.empty() ? 1 : kUsualLength);
    }
    if (saturating_product(shape) > kMostElements) return std::nullopt;
    const bool is_float = codec_of(*input.dtype).kind == CodecKind::Float;
    sample[input.name] =
        (is_float ? TensorData::random(shape, {}, random) : TensorData::ones(shape))
            .convert_dtype(*input.dtype);
  }
  return sample;
}

}  // namespace bitlathe::onnx
