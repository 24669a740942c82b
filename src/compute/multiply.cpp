#include "compute/multiply.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "compute/activation_codes.h"
#include "compute/float_kernel.h"
#include "compute/integer_kernel.h"
#include "compute/reused_memory.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

/// The left side is prepared this many bytes at a time, however many rows it has.
constexpr std::size_t kBatchBytes = std::size_t{4} << 20;
/// A block of rows stays in the second-level cache while the weights pass by.
constexpr std::size_t kBlockBytes = std::size_t{200} << 10;
constexpr std::size_t kMostBlockRows = 96;
/// A multiple of every kernel's tile.
constexpr std::size_t kRowUnit = 12;
/// Multiplications that are worth handing to another thread.
constexpr std::size_t kTaskProducts = std::size_t{1} << 20;
constexpr std::size_t kTaskValues = std::size_t{1} << 14;
/// A multiple of every type's block.
constexpr std::size_t kDecodedLength = 256;

/// Rows and outputs of the result.
struct Patch {
  std::size_t first_row;
  std::size_t rows;
  std::size_t first_output;
  std::size_t outputs;
};

void store(const Destination& to, const Patch& patch, const float* values, std::size_t stride) {
  for (std::size_t done = 0, count = 1; done < patch.rows; done += count) {
    const std::size_t row = patch.first_row + done;
    const float* from = values + done * stride;
    if (to.plane == 0) {
      std::copy_n(from, patch.outputs, to.values + row * to.stride + patch.first_output);
      continue;
    }
    count = std::min(patch.rows - done, to.plane - row % to.plane);
    float* image = to.values + row / to.plane * to.stride;
    transpose(from, stride, count, patch.outputs,
              image + patch.first_output * to.plane + row % to.plane, to.plane);
  }
}

std::size_t batch_rows(std::size_t rows, std::size_t row_bytes) {
  const std::size_t most = round_up(divide_up(kBatchBytes, row_bytes), kMostBlockRows);
  return divide_up(rows, divide_up(rows, most));
}

/// Shares out `rows` rows, in even blocks, by outputs in multiples of `unit`.
template <class Work>
void for_each_patch(const Context& context, std::size_t rows, std::size_t most_rows,
                    const WeightStorage& weights, std::size_t unit, const Work& work) {
  const std::size_t block = round_up(divide_up(rows, divide_up(rows, most_rows)), kRowUnit);
  // Reading the weights costs about as much as multiplying them by a few rows.
  const std::size_t cost = (std::min(rows, block) + 3) * weights.inputs;
  const std::size_t width = round_up(divide_up(kTaskProducts, cost), unit);
  const std::size_t across = divide_up(weights.outputs, width);
  parallel_for(context, divide_up(rows, block) * across, 1, [&](std::size_t task, std::size_t) {
    const std::size_t row = task / across * block;
    const std::size_t output = task % across * width;
    work(
        Patch{row, std::min(block, rows - row), output, std::min(width, weights.outputs - output)});
  });
}

/// Rows to prepare at once: a cache line of them, for readers that transpose.
std::size_t piece_rows(std::size_t inputs) {
  return inputs > kTaskValues ? 1 : round_up(divide_up(kTaskValues, inputs), 16);
}

/// `fill(codes, row of codes, row of the product, count)` brings the left side.
template <class Fill>
void multiply_integers(const Product& product, int bits, const Context& context, const Fill& fill) {
  const WeightStorage& weights = WeightStorage::of(product.weights);
  const Destination& to = product.destination;
  const std::size_t batch = batch_rows(product.rows, weights.inputs);
  ActivationCodes codes(*weights.panels, batch, bits);
  const std::size_t fitting = kBlockBytes / (codes.stride() * codes.parts());
  const std::size_t most_rows = std::clamp(fitting / kRowUnit * kRowUnit, kRowUnit, kMostBlockRows);

  for (std::size_t first = 0; first < product.rows; first += batch) {
    const std::size_t rows = std::min(batch, product.rows - first);
    parallel_for(context, rows, piece_rows(weights.inputs),
                 [&](std::size_t begin, std::size_t end) {
                   fill(codes, begin, first + begin, end - begin);
                 });
    for_each_patch(context, rows, most_rows, weights, kStripOutputs, [&](const Patch& patch) {
      alignas(64) std::array<float, kMostBlockRows * kStripOutputs> room;
      for (std::size_t done = 0; done < patch.outputs; done += kStripOutputs) {
        const Patch strip{first + patch.first_row, patch.rows, patch.first_output + done,
                          std::min(kStripOutputs, patch.outputs - done)};
        const StripEnding ending(product.steps, strip.first_output, strip.outputs);
        const bool direct = to.plane == 0 && strip.outputs == kStripOutputs;
        float* out =
            direct ? to.values + strip.first_row * to.stride + strip.first_output : room.data();
        multiply_strip({codes, patch.first_row, patch.rows, *weights.panels, strip.first_output,
                        ending, out, direct ? to.stride : kStripOutputs});
        if (!direct) store(to, strip, room.data(), kStripOutputs);
      }
    });
  }
}

/// Adds a patch's products to `sums`, decoding no more weights at a time than the cache holds.
class FloatPatch {
 public:
  FloatPatch(const WeightStorage& weights, const Patch& patch, const float* left, float* sums,
             std::size_t stride)
      : weights_(weights), patch_(patch), left_(left), sums_(sums), stride_(stride) {}

  void add() {
    if (weights_.panels) {
      add_from_panels();
    } else if (weights_.matrix_layout == WeightLayout::OutputsByInputs) {
      add_from_output_rows();
    } else {
      add_from_input_rows();
    }
  }

 private:
  static constexpr std::size_t kBlockValues = 4096;

  /// Calls `visit` with a product for each block of that size, whose values it is to fill in.
  template <class Visit>
  void for_each_block(std::size_t inputs, std::size_t outputs, const Visit& visit) {
    for (std::size_t input = 0; input < weights_.inputs; input += inputs) {
      for (std::size_t done = 0; done < patch_.outputs; done += outputs) {
        visit(input, patch_.first_output + done, std::min(outputs, patch_.outputs - done),
              BlockProduct{left_ + input, weights_.inputs, patch_.rows, block_.data(),
                           std::min(inputs, weights_.inputs - input), outputs, sums_ + done,
                           stride_});
      }
    }
  }

  void add_from_panels() {
    for_each_block(kBlockValues / kStripOutputs, kStripOutputs,
                   [&](std::size_t input, std::size_t output, std::size_t, const BlockProduct& it) {
                     decode_strip(*weights_.panels, output, input, it.inputs, block_.data());
                     add_outer_products(it);
                   });
  }

  void add_from_output_rows() {
    TileReader reader(weights_.matrix);
    for_each_block(
        kBlockValues / kDotOutputs, kDotOutputs,
        [&](std::size_t input, std::size_t output, std::size_t count, const BlockProduct& it) {
          for (std::size_t i = 0; i < count; ++i) {
            reader.values_into({(output + i) * weights_.inputs + input, it.inputs},
                               &block_[i * it.inputs]);
          }
          add_dot_products(it);
        });
  }

  void add_from_input_rows() {
    TileReader reader(weights_.matrix);
    for_each_block(
        kBlockValues / kDecodedLength, kDecodedLength,
        [&](std::size_t input, std::size_t output, std::size_t count, const BlockProduct& it) {
          for (std::size_t i = 0; i < it.inputs; ++i) {
            reader.values_into({(input + i) * weights_.outputs + output, count},
                               &block_[i * kDecodedLength]);
          }
          add_outer_products(it);
        });
  }

  alignas(64) std::array<float, kBlockValues> block_ = {};
  const WeightStorage& weights_;
  Patch patch_;
  const float* left_;
  float* sums_;
  std::size_t stride_;
};

void finish_sums(const LayerSteps& steps, std::size_t first_output, std::span<float> sums) {
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (!steps.output_scales.empty()) sums[i] *= steps.output_scales[first_output + i];
    if (!steps.bias.empty()) sums[i] += steps.bias[first_output + i];
    sums[i] = std::min(std::max(sums[i], steps.lowest), steps.highest);
  }
}

void multiply_floats(const RowReader& read, const Product& product, const Context& context) {
  const WeightStorage& weights = WeightStorage::of(product.weights);
  const std::size_t inputs = weights.inputs;
  const bool by_input_rows =
      !weights.panels && weights.matrix_layout == WeightLayout::InputsByOutputs;
  const std::size_t unit = by_input_rows ? kDecodedLength : kStripOutputs;
  const std::size_t batch = batch_rows(product.rows, inputs * sizeof(float));
  TensorData buffer = reused_tensor({batch, inputs}, DType::F32);
  float* const left = buffer.as_mut_slice<float>().data();

  for (std::size_t first = 0; first < product.rows; first += batch) {
    const std::size_t rows = std::min(batch, product.rows - first);
    parallel_for(context, rows, piece_rows(inputs), [&](std::size_t begin, std::size_t end) {
      float* room = left + begin * inputs;
      const float* values = read(first + begin, end - begin, room);
      if (values != room) std::copy_n(values, (end - begin) * inputs, room);
    });
    for_each_patch(context, rows, kMostBlockRows, weights, unit, [&](Patch patch) {
      const std::size_t stride = round_up(patch.outputs, unit);
      std::vector<float> sums(patch.rows * stride);
      FloatPatch(weights, patch, left + patch.first_row * inputs, sums.data(), stride).add();
      for (std::size_t row = 0; row < patch.rows; ++row)
        finish_sums(product.steps, patch.first_output, {&sums[row * stride], patch.outputs});
      patch.first_row += first;
      store(product.destination, patch, sums.data(), stride);
    });
  }
}

}  // namespace

bool is_plain_f32(const TensorData& tensor) {
  return tensor.dtype() == DType::F32 && tensor.meta().is_contiguous() &&
         reinterpret_cast<std::uintptr_t>(tensor.as_bytes().data()) % alignof(float) == 0;
}

void check_operand(const TensorData& tensor) {
  if (!tensor.is_quantized()) check_is_float(tensor, "a product");
}

void multiply(const RowReader& read_inputs, const Product& product, const Context& context) {
  const WeightStorage& weights = WeightStorage::of(product.weights);
  const LayerSteps& steps = product.steps;
  if (product.rows == 0 || weights.outputs == 0) return;
  const auto read = [&](std::size_t first, std::size_t count, float* room) -> const float* {
    const float* values = read_inputs(first, count, room);
    if (steps.input_scales.empty()) return values;
    scale_columns(values, count, steps.input_scales, room);
    return room;
  };
  if (!weights.panels || steps.activations == Activations::Exact) {
    multiply_floats(read, product, context);
    return;
  }
  const std::size_t inputs = weights.inputs;
  multiply_integers(
      product, steps.activations == Activations::Int7 ? 7 : 8, context,
      [&](ActivationCodes& codes, std::size_t row, std::size_t first, std::size_t count) {
        const auto room = std::make_unique_for_overwrite<float[]>(count * inputs);
        const float* values = read(first, count, room.get());
        for (std::size_t i = 0; i < count; ++i) codes.quantize_row(row + i, values + i * inputs);
      });
}

TensorData multiply(const TensorData& left, const PackedWeights& weights, const LayerSteps& steps,
                    const Context& context) {
  check_operand(left);
  const std::size_t inputs = weights.inputs();
  if (left.shape().empty() || left.shape().back() != inputs) {
    fail(ErrorCode::ShapeMismatch,
         "cannot multiply shape {} by a matrix of {} inputs and {} outputs; its last size must be "
         "{}",
         left.shape(), inputs, weights.outputs(), inputs);
  }
  Shape shape = left.shape();
  shape.back() = weights.outputs();
  TensorData result = reused_tensor(shape, DType::F32);
  const std::span<float> out = result.as_mut_slice<float>();
  if (inputs == 0 || out.empty()) {
    std::ranges::fill(out, 0);
    for (std::size_t at = 0; at < out.size(); at += weights.outputs())
      finish_sums(steps, 0, out.subspan(at, weights.outputs()));
    return result;
  }
  std::optional<LayerSteps> exact;
  if (left.is_quantized()) exact.emplace(steps).activations = Activations::Exact;
  const Product product{left.num_elements() / inputs,
                        weights,
                        exact ? *exact : steps,
                        {out.data(), weights.outputs()}};

  const std::optional<IntegerPanels>& panels = WeightStorage::of(weights).panels;
  const std::optional<ParamIndex> index = ParamIndex::of(left.meta(), shape.size() - 1);
  if (panels && index && steps.input_scales.empty() &&
      (index->group == SIZE_MAX || index->group % panels->segment_inputs == 0)) {
    multiply_integers(
        product, codec_of(left.dtype()).scaled->bits, context,
        [&](ActivationCodes& codes, std::size_t row, std::size_t first, std::size_t count) {
          TileReader reader(left);
          for (std::size_t i = 0; i < count; ++i) {
            codes.copy_row(row + i, reader.codes({(first + i) * inputs, inputs}), left.meta(),
                           *index, first + i);
          }
        });
    return result;
  }
  const float* in_place = is_plain_f32(left) ? left.as_slice<float>().data() : nullptr;
  const auto read = [&](std::size_t first, std::size_t count, float* room) -> const float* {
    if (in_place != nullptr) return in_place + first * inputs;
    TileReader(left).values_into({first * inputs, count * inputs}, room);
    return room;
  };
  multiply(read, product, context);
  return result;
}

}  // namespace bitlathe
