#include "bitlathe/products.h"

#include <fmt/ranges.h>

#include <numeric>
#include <string_view>
#include <vector>

#include "compute/multiply.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

void check_rank(const TensorData& tensor, std::size_t rank) {
  check_operand(tensor);
  if (tensor.shape().size() != rank) {
    fail(ErrorCode::ShapeMismatch, "this product needs a {}, not shape {}",
         rank == 1 ? "vector" : "matrix", tensor.shape());
  }
}

TensorData transposed(const TensorData& matrix) {
  const TensorMeta& meta = matrix.meta();
  return matrix.view(TensorMeta::from_shape_and_strides({meta.shape()[1], meta.shape()[0]},
                                                        {meta.strides()[1], meta.strides()[0]},
                                                        meta.storage_offset(), meta.dtype()));
}

/// Integer codes with one set of parameters.
class UniformCodes {
 public:
  static bool suits(const TensorData& vector) {
    const std::optional<ParamIndex> index = ParamIndex::of(vector.meta(), 0);
    return index && index->group == SIZE_MAX;
  }

  explicit UniformCodes(const TensorData& vector)
      : reader_(vector),
        format_(*codec_of(vector.dtype()).scaled),
        params_(*vector.meta().quantization()) {}

  /// The codes less their zero point.
  std::span<const std::int16_t> centred(Tile tile) {
    const std::uint8_t* codes = reader_.codes(tile);
    const std::span<std::int16_t> out = centred_.take(tile.count);
    const int mask = (1 << format_.bits) - 1;
    const int sign = -format_.lowest;
    const int zero = sign + (params_.zero_points.empty() ? 0 : params_.zero_points[0]);
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = static_cast<std::int16_t>(((codes[i] & mask) ^ sign) - zero);
    }
    return out;
  }
  [[nodiscard]] double scale() const { return params_.scales[0] / params_.scale_divisor; }
  [[nodiscard]] double offset() const { return params_.offsets.empty() ? 0 : params_.offsets[0]; }

 private:
  TileReader reader_;
  const ScaledFormat& format_;
  const QuantizationParams& params_;
  Scratch<std::int16_t> centred_;
};

static_assert(kTileValues <= kLongestSegment);

double dot_of(UniformCodes& left, UniformCodes& right, Tile tile) {
  const auto a = left.centred(tile);
  const auto b = right.centred(tile);
  const double left_sum = left.scale() * std::reduce(a.begin(), a.end(), 0);
  const double right_sum = right.scale() * std::reduce(b.begin(), b.end(), 0);
  return left.scale() * right.scale() * std::inner_product(a.begin(), a.end(), b.begin(), 0) +
         left.offset() * right_sum +
         right.offset() * (left_sum + left.offset() * static_cast<double>(tile.count));
}

double dot_of(TileReader& left, TileReader& right, Tile tile) {
  const auto a = left.values(tile);
  return std::transform_reduce(a.begin(), a.end(), right.values(tile).begin(), 0.0, std::plus(),
                               [](double x, double y) { return x * y; });
}

template <class Reader>
float dot_by(const TensorData& left, const TensorData& right, const Context& context) {
  const Tiles tiles(left.meta());
  std::vector<double> sums(divide_up(tiles.size(), tiles.per_piece()));
  parallel_for(context, tiles.size(), tiles.per_piece(), [&](std::size_t first, std::size_t end) {
    Reader a(left);
    Reader b(right);
    for (std::size_t i = first; i < end; ++i) sums[i / tiles.per_piece()] += dot_of(a, b, tiles[i]);
  });
  return static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
}

}  // namespace

PackedWeights::PackedWeights(const TensorData& matrix, WeightLayout layout,
                             const Context& context) {
  check_rank(matrix, 2);
  const std::size_t summed_axis = layout == WeightLayout::InputsByOutputs ? 0 : 1;
  WeightStorage storage{.inputs = matrix.shape()[summed_axis],
                        .outputs = matrix.shape()[1 - summed_axis],
                        .meta = matrix.meta(),
                        .layout = layout,
                        .panels = IntegerPanels::pack(matrix, layout, context)};
  if (!matrix.is_quantized() && block_values(matrix.dtype()) == 1 && summed_axis == 0) {
    // Each output's weights can then be read straight through.
    storage.matrix = transposed(matrix).contiguous(context);
    storage.matrix_layout = WeightLayout::OutputsByInputs;
  } else if (!storage.panels) {
    storage.matrix = matrix.contiguous(context);
  }
  storage_ = std::make_shared<const WeightStorage>(std::move(storage));
}

std::size_t PackedWeights::inputs() const noexcept { return storage_->inputs; }
std::size_t PackedWeights::outputs() const noexcept { return storage_->outputs; }

std::size_t PackedWeights::byte_size() const {
  const auto param_bytes = [](const TensorMeta& meta) -> std::size_t {
    const std::optional<QuantizationParams>& params = meta.quantization();
    if (!params) return 0;
    return 4 * (params->scales.size() + params->zero_points.size() + params->offsets.size());
  };
  return param_bytes(storage_->meta) + param_bytes(storage_->matrix.meta()) +
         (storage_->panels ? storage_->panels->byte_size() : storage_->matrix.as_bytes().size());
}

TensorData PackedWeights::unpack() const {
  const WeightStorage& it = *storage_;
  if (it.panels) {
    return TensorData::quantized(it.panels->unpack(it.meta, it.layout), it.meta.dtype(),
                                 *it.meta.quantization());
  }
  return it.layout == it.matrix_layout ? it.matrix : transposed(it.matrix).contiguous();
}

TensorData quantized_matmul(const TensorData& left, const PackedWeights& right,
                            Activations activations, const Context& context) {
  return multiply(left, right, {activations}, context);
}

TensorData quantized_matmul(const TensorData& left, const TensorData& right,
                            const Context& context) {
  const PackedWeights packed(right, WeightLayout::InputsByOutputs, context);
  return multiply(left, packed, {Activations::Exact}, context);
}

TensorData quantized_matvec(const TensorData& matrix, const TensorData& vector,
                            const Context& context) {
  check_rank(vector, 1);
  const PackedWeights packed(matrix, WeightLayout::OutputsByInputs, context);
  return multiply(vector, packed, {Activations::Exact}, context);
}

float quantized_dot(const TensorData& left, const TensorData& right, const Context& context) {
  check_rank(left, 1);
  check_rank(right, 1);
  if (left.shape() != right.shape()) {
    fail(ErrorCode::ShapeMismatch, "a dot product needs vectors of one length, not {} and {}",
         left.shape()[0], right.shape()[0]);
  }
  return UniformCodes::suits(left) && UniformCodes::suits(right)
             ? dot_by<UniformCodes>(left, right, context)
             : dot_by<TileReader>(left, right, context);
}

TensorData quantized_matmul(const QuantizedMatrix& left, const MatrixParams& left_params,
                            const QuantizedMatrix& right, const MatrixParams& right_params,
                            const Context& context) {
  return quantized_matmul(as_tensor(left, left_params), as_tensor(right, right_params), context);
}

TensorData quantized_matvec(const QuantizedMatrix& matrix, const MatrixParams& matrix_params,
                            const QuantizedVector& vector, const MatrixParams& vector_params,
                            const Context& context) {
  return quantized_matvec(as_tensor(matrix, matrix_params), as_tensor(vector, vector_params),
                          context);
}

float quantized_dot(const QuantizedVector& left, const MatrixParams& left_params,
                    const QuantizedVector& right, const MatrixParams& right_params,
                    const Context& context) {
  return quantized_dot(as_tensor(left, left_params), as_tensor(right, right_params), context);
}

}  // namespace bitlathe
