#include "models/onnx/weights.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/floats.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "rounding/error_feedback.h"

namespace bitlathe::onnx {
namespace {

constexpr float kLargestPair = 128;
constexpr int kInt4Code = 22;

/// To nearest, ties to even, for |x| < 2^22.
float nearest(float x) {
  constexpr float kShift = 12582912;
  return x + kShift - kShift;
}

/// The int4 scale with the least squared error, of those that put the extreme value near code -8.
float block_scale(std::span<const float> values) {
  const float extreme = std::ranges::max(values, {}, [](float value) { return std::abs(value); });
  if (std::abs(extreme) < 16 * FLT_MIN) return FLT_MIN;
  float best = 0;
  float least = INFINITY;
  for (const float code : {-8.0F, -7.0F, -7.5F, -8.5F, -9.0F}) {
    float error = 0;
    for (const float value : values) {
      const float exact = value / extreme * code;
      const float gap = exact - nearest(std::clamp(exact, -8.0F, 7.0F));
      error += gap * gap;
    }
    if (error / (code * code) < least) {
      least = error / (code * code);
      best = extreme / code;
    }
  }
  return best;
}

/// A layer's scales and codes, as ONNX Runtime's kernels need them.
class LayerCodes {
 public:
  LayerCodes(const Model& model, const Layer& layer, const RoundingOptions& options)
      : layer_(layer),
        options_(options),
        matrix_(matrix_of(model, layer)),
        weights_(matrix_.as_slice<float>()),
        is_int4_(options.form == Form::Blocks),
        block_(is_int4_ ? options.block_size : layer.columns),
        scales_(divide_up(layer.columns, block_) * layer.rows),
        codes_(weights_.size()) {
    if (options.form != Form::Static && options.form != Form::Dynamic) return;
    const std::size_t channels = layer.columns / layer.taps;
    for (std::size_t column = 0; column < layer.columns; ++column) {
      const std::size_t other = (column % layer.taps * channels + column / layer.taps) ^ 1;
      partners_.push_back(other < layer.columns ? other % channels * layer.taps + other / channels
                                                : kAlone);
    }
  }

  RoundedWeights round(const Shape& shape, const Context& context) && {
    parallel_for(context, layer_.rows, kPanelRows, [&](std::size_t begin, std::size_t end) {
      for (std::size_t row = begin; row < end; ++row) {
        choose_scales(row);
        for (std::size_t column = 0; !options_.feedback && column < layer_.columns; ++column) {
          round_one(row, column, weights_[row * layer_.columns + column]);
        }
      }
    });
    for (std::size_t group = 0; options_.feedback && group < layer_.groups; ++group)
      round_group(group, context);
    RoundedWeights result;
    result.block_size = block_;
    measure(result);
    const std::size_t rows = layer_.rows;
    const Shape scale_shape = is_int4_ ? Shape{scales_.size() / rows, rows} : Shape{rows};
    result.scales = TensorData(std::move(scales_), scale_shape);
    TensorData codes = layer_.kind == Layer::Kind::Product
                           ? transposed(TensorData(std::move(codes_), {rows, layer_.columns}))
                           : TensorData(std::move(codes_), shape);
    result.codes = is_int4_ ? packed(codes) : make_constant(std::move(codes));
    return result;
  }

 private:
  static constexpr std::size_t kAlone = SIZE_MAX;

  /// ONNX packs int4 over the whole tensor, with no padding after a row.
  static std::shared_ptr<const Constant> packed(const TensorData& codes) {
    const std::span<const std::int8_t> values = codes.as_slice<std::int8_t>();
    std::vector<std::uint8_t> bytes(divide_up(values.size(), 2));
    for (std::size_t i = 0; i < values.size(); ++i) bytes[i / 2] |= (values[i] & 15) << (i % 2 * 4);
    const Shape length = {bytes.size()};
    return std::make_shared<Constant>(
        Constant{codes.shape(), kInt4Code, {std::move(bytes), length}});
  }

  float& scale_at(std::size_t row, std::size_t column) {
    return scales_[(is_int4_ ? column / block_ * layer_.rows : 0) + row];
  }

  void choose_scales(std::size_t row) {
    const std::span<const float> values = weights_.subspan(row * layer_.columns, layer_.columns);
    for (std::size_t first = 0; is_int4_ && first < values.size(); first += block_) {
      scale_at(row, first) =
          block_scale(values.subspan(first, std::min(block_, values.size() - first)));
    }
    if (is_int4_) return;
    float scale = options_.least_scales.empty() ? 0 : options_.least_scales[row];
    for (std::size_t column = 0; column < values.size(); ++column) {
      scale = std::max(scale, std::abs(values[column]) * (1 / 127.0F));
      if (partners_.empty() || partners_[column] == kAlone) continue;
      scale = std::max(scale, std::abs(values[column] / kLargestPair +
                                       values[partners_[column]] / kLargestPair));
    }
    scales_[row] = std::max(scale, FLT_MIN);
  }

  /// Returns the error. A partner that is not rounded yet has the code 0, which limits nothing.
  float round_one(std::size_t row, std::size_t column, float value) {
    std::int8_t* codes = &codes_[row * layer_.columns];
    float low = is_int4_ ? -8 : -127;
    float high = is_int4_ ? 7 : 127;
    if (!partners_.empty() && partners_[column] != kAlone) {
      const float partner = codes[partners_[column]];
      low = std::max(low, -kLargestPair - partner);
      high = std::min(high, kLargestPair - partner);
    }
    const float scale = scale_at(row, column);
    const float code = nearest(std::max(low, std::min(high, value / scale)));
    codes[column] = static_cast<std::int8_t>(code);
    return value - code * scale;
  }

  void round_group(std::size_t group, const Context& context) {
    const FeedbackFactor factor(options_.inputs->hessians()[group], {}, context);
    const std::size_t group_rows = layer_.rows / layer_.groups;
    parallel_for(context, group_rows, kPanelRows, [&](std::size_t begin, std::size_t end) {
      const std::size_t top = group * group_rows + begin;
      const auto round_column = [&](std::size_t position, const float* values, float* errors) {
        const std::size_t column = factor.column(position);
        for (std::size_t row = 0; row < end - begin; ++row)
          errors[row] = round_one(top + row, column, values[row]) / *factor.at(position, position);
      };
      round_panel(factor, {&weights_[top * layer_.columns], layer_.columns}, end - begin,
                  {1, round_column});
    });
  }

  void measure(RoundedWeights& result) {
    std::vector<float> restored(layer_.columns);
    for (std::size_t row = 0; row < layer_.rows; ++row) {
      const std::span<const float> values = weights_.subspan(row * layer_.columns, layer_.columns);
      for (std::size_t column = 0; column < values.size(); ++column) {
        restored[column] =
            static_cast<float>(codes_[row * layer_.columns + column]) * scale_at(row, column);
      }
      result.error.add(values, restored);
      result.bias_correction.push_back(
          options_.inputs != nullptr
              ? options_.inputs->mean_loss(layer_.group_of(row), values, restored)
              : 0);
    }
  }

  const Layer& layer_;
  const RoundingOptions& options_;
  TensorData matrix_;
  std::span<const float> weights_;
  bool is_int4_;
  std::size_t block_;
  std::vector<float> scales_;
  std::vector<std::int8_t> codes_;
  /// The column that each is paired with; empty if the layer runs in float.
  std::vector<std::size_t> partners_;
};

}  // namespace

void require_finite(const Model& model, const Layer& layer) {
  for (const std::string& name : {layer.weight, layer.bias}) {
    const TensorData* data = model.floats(name);
    if (data == nullptr) continue;
    if (const auto index = find_unencodable(data->as_slice<float>(), FLT_MAX)) {
      fail(ErrorCode::NonFinite,
           "\"{}\" holds {} at index {}, which cannot be quantized; repair the model, or keep the "
           "node \"{}\" in float with --override",
           name, data->as_slice<float>()[*index], *index, layer.node);
    }
  }
}

RoundedWeights round_weights(const Model& model, const Layer& layer, const RoundingOptions& options,
                             const Context& context) {
  RoundingOptions usable = options;
  usable.feedback =
      options.feedback && options.inputs != nullptr && !options.inputs->hessians().empty();
  return LayerCodes(model, layer, usable).round(model.floats(layer.weight)->shape(), context);
}

}  // namespace bitlathe::onnx
