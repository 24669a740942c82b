#include "compute/integer_panels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/parallel.h"

namespace bitlathe {
namespace {

// With shorter groups, applying the scales takes longer than multiplying floats does.
constexpr std::size_t kShortestGroup = 16;

const ScaledFormat& format_of(const TensorMeta& meta) { return *codec_of(meta.dtype()).scaled; }

/// A step's 32 pairs each have a 16-bit sum. It is furthest from zero when the activations are
/// `top` at the weights of one sign and 0 at the others.
void cut_into_runs(const std::int8_t* codes, std::size_t steps, int top,
                   std::vector<std::uint8_t>& runs) {
  constexpr std::size_t kPairs = kStepBytes / 2;
  const int budget = INT16_MAX / top;
  std::array<std::int16_t, kPairs> above = {};
  std::array<std::int16_t, kPairs> below = {};
  std::uint8_t length = 0;
  for (std::size_t step = 0; step < steps;) {
    const std::int8_t* pairs = codes + step * kStepBytes;
    std::int16_t furthest = 0;
    for (std::size_t i = 0; i < kPairs; ++i) {
      const int positive = std::max<int>(pairs[2 * i], 0) + std::max<int>(pairs[2 * i + 1], 0);
      above[i] = static_cast<std::int16_t>(above[i] + positive);
      below[i] = static_cast<std::int16_t>(below[i] + positive - pairs[2 * i] - pairs[2 * i + 1]);
      furthest = std::max(furthest, std::max(above[i], below[i]));
    }
    // One step alone always fits, as 2 * 128 is within the budget.
    if (furthest <= budget && length < UINT8_MAX) {
      ++length;
      ++step;
    } else {
      runs.push_back(length);
      length = 0;
      above = below = {};
    }
  }
  runs.push_back(length);
}

class Packer {
 public:
  Packer(IntegerPanels& panels, const TensorData& matrix, WeightLayout layout,
         const ParamIndex& index)
      : panels_(panels),
        meta_(matrix.meta()),
        index_(index),
        codes_(matrix.codes()),
        transposed_(layout == WeightLayout::InputsByOutputs) {}

  void pack(std::size_t panel) const {
    const std::size_t length = panels_.steps * panels_.step_inputs();
    const std::size_t first = panel * kPanelOutputs;
    const std::size_t count =
        std::min(kPanelOutputs, panels_.outputs - std::min(first, panels_.outputs));
    std::vector<std::uint8_t> rows(kPanelOutputs * length);
    read_rows(first, count, length, rows.data());
    for (std::size_t row = 0; row < count; ++row) set_params(first + row, &rows[row * length]);

    std::byte* out = panels_.codes.as_mut_bytes().data() + panel * panels_.panel_bytes();
    for (std::size_t step = 0; step < panels_.steps; ++step) {
      for (std::size_t row = 0; row < kPanelOutputs; ++row, out += 4) {
        std::array<std::uint32_t, 2> quads = {};
        const std::uint8_t* in = &rows[row * length + step * panels_.step_inputs()];
        std::memcpy(quads.data(), in, 4);
        if (panels_.nibbles) std::memcpy(&quads[1], in + 4, 4);
        quads[0] |= quads[1] << 4;
        std::memcpy(out, quads.data(), 4);
      }
    }
    if (panels_.nibbles) return;
    const auto* packed = reinterpret_cast<const std::int8_t*>(panels_.panel(panel));
    const std::size_t segment_steps = panels_.segment_inputs / 4;
    for (std::size_t step = 0; step < panels_.steps; step += segment_steps) {
      const std::size_t steps = std::min(segment_steps, panels_.steps - step);
      cut_into_runs(packed + step * kStepBytes, steps, 127, panels_.runs[panel].seven_bits);
      cut_into_runs(packed + step * kStepBytes, steps, 15, panels_.runs[panel].four_bits);
    }
  }

 private:
  void read_rows(std::size_t first, std::size_t count, std::size_t length,
                 std::uint8_t* rows) const {
    const auto* codes = reinterpret_cast<const std::uint8_t*>(codes_.as_bytes().data());
    const auto shift = static_cast<std::uint8_t>(panels_.shift);
    const std::size_t inputs = panels_.inputs;
    const std::size_t outputs = panels_.outputs;
    const auto copy = [&](std::size_t row, std::size_t input, std::size_t from) {
      rows[row * length + input] = static_cast<std::uint8_t>(codes[from] + shift);
    };
    if (transposed_) {
      for (std::size_t i = 0; i < inputs; ++i) {
        for (std::size_t row = 0; row < count; ++row) copy(row, i, i * outputs + first + row);
      }
    } else {
      for (std::size_t row = 0; row < count; ++row) {
        for (std::size_t i = 0; i < inputs; ++i) copy(row, i, (first + row) * inputs + i);
      }
    }
  }

  void set_params(std::size_t output, const std::uint8_t* row) const {
    for (std::size_t segment = 0; segment < panels_.segments; ++segment) {
      const std::size_t begin = segment * panels_.segment_inputs;
      const std::size_t count = std::min(panels_.segment_inputs, panels_.inputs - begin);
      const CentredParams params(meta_, index_.at(output, begin));
      const std::size_t to = panels_.param_at(output, segment);
      const std::int32_t zero_point = panels_.shift + params.zero_point;
      if (!panels_.zero_points.empty()) panels_.zero_points[to] = zero_point;
      if (!panels_.offsets.empty()) panels_.offsets[to] = params.offset;
      panels_.scales[to] = params.scale;
      std::int32_t sum = 0;
      for (std::size_t i = 0; i < count; ++i) sum += static_cast<std::int8_t>(row[begin + i]);
      panels_.sums[to] = sum - zero_point * static_cast<std::int32_t>(count);
    }
  }

  IntegerPanels& panels_;
  const TensorMeta& meta_;
  ParamIndex index_;
  TensorData codes_;
  bool transposed_;
};

}  // namespace

CentredParams::CentredParams(const TensorMeta& meta, std::size_t index) {
  const QuantizationParams& params = *meta.quantization();
  scale = params.scales[index] / params.scale_divisor;
  zero_point = params.zero_points.empty() ? 0 : params.zero_points[index];
  if (params.offsets.empty()) return;
  const double zero = zero_point - params.offsets[index] / double{scale};
  const ScaledFormat& format = format_of(meta);
  zero_point =
      static_cast<int>(std::lround(std::clamp<double>(zero, format.lowest, format.highest)));
  offset = static_cast<float>((zero_point - zero) * scale);
}

std::optional<ParamIndex> ParamIndex::of(const TensorMeta& meta, std::size_t summed_axis) {
  if (!meta.quantization() || !format_of(meta).is_integer()) return std::nullopt;
  const Granularity& granularity = meta.quantization()->granularity;
  if (meta.quantization()->scales.size() == 1) return ParamIndex{};
  const Shape& shape = meta.shape();
  const auto axis = static_cast<std::size_t>(
      granularity.axis < 0 ? granularity.axis + std::ssize(shape) : granularity.axis);
  const bool is_last = summed_axis + 1 == shape.size();

  if (granularity.kind == Granularity::Kind::Channel) {
    if (axis == summed_axis) return std::nullopt;
    const std::span between = std::span(shape).first(shape.size() - 1);
    return ParamIndex{.rows_sharing = is_last ? saturating_product(between.subspan(axis + 1)) : 1,
                      .row_period = shape[axis],
                      .row_stride = 1};
  }
  if (axis != summed_axis) return std::nullopt;
  const std::size_t groups = divide_up(shape[axis], granularity.group_size);
  return ParamIndex{.row_stride = is_last ? groups : 1,
                    .group = groups == 1 ? SIZE_MAX : granularity.group_size,
                    .group_stride = is_last ? 1 : shape.back()};
}

std::optional<IntegerPanels> IntegerPanels::pack(const TensorData& matrix, WeightLayout layout,
                                                 const Context& context) {
  const std::size_t summed_axis = layout == WeightLayout::InputsByOutputs ? 0 : 1;
  const std::optional<ParamIndex> index = ParamIndex::of(matrix.meta(), summed_axis);
  if (!index || matrix.num_elements() == 0) return std::nullopt;
  const bool grouped = index->group != SIZE_MAX;
  if (grouped &&
      (index->group % 8 != 0 || index->group < kShortestGroup || index->group > kLongestSegment)) {
    return std::nullopt;
  }

  const ScaledFormat& format = format_of(matrix.meta());
  IntegerPanels panels{.inputs = matrix.shape()[summed_axis],
                       .outputs = matrix.shape()[1 - summed_axis],
                       .nibbles = format.bits <= 4};
  panels.steps = divide_up(panels.inputs, panels.step_inputs());
  panels.segment_inputs = grouped ? index->group : kLongestSegment;
  panels.segments = divide_up(panels.inputs, panels.segment_inputs);
  panels.shift = panels.nibbles ? -format.lowest : (format.highest > INT8_MAX ? INT8_MIN : 0);

  const std::size_t padded = round_up(panels.outputs, kStripOutputs);
  const std::size_t count = padded / kPanelOutputs;
  panels.codes =
      TensorData::uninitialized(TensorMeta::from_shape({count, panels.panel_bytes()}, DType::U8));
  const QuantizationParams& params = *matrix.meta().quantization();
  const auto is_set = [](auto value) { return value != 0; };
  panels.scales.resize(padded * panels.segments);
  panels.sums.resize(panels.scales.size());
  if (!params.offsets.empty()) panels.offsets = panels.scales;
  if (!params.offsets.empty() || std::ranges::any_of(params.zero_points, is_set))
    panels.zero_points = panels.sums;
  if (!panels.nibbles) panels.runs.resize(count);

  const Packer packer(panels, matrix, layout, *index);
  parallel_for(context, count, 4, [&](std::size_t begin, std::size_t end) {
    for (std::size_t panel = begin; panel < end; ++panel) packer.pack(panel);
  });
  return panels;
}

TensorData IntegerPanels::unpack(const TensorMeta& meta, WeightLayout layout) const {
  TensorData result = TensorData::uninitialized(
      TensorMeta::from_shape(meta.shape(), format_of(meta).lowest < 0 ? DType::I8 : DType::U8));
  std::byte* out = result.as_mut_bytes().data();
  const bool transposed = layout == WeightLayout::InputsByOutputs;
  for (std::size_t output = 0; output < outputs; ++output) {
    for (std::size_t i = 0; i < inputs; ++i) {
      out[transposed ? i * outputs + output : output * inputs + i] =
          static_cast<std::byte>(stored_code(output, i) - shift);
    }
  }
  return result;
}

void IntegerPanels::decode_output(std::size_t output, float* values) const {
  for (std::size_t segment = 0, i = 0; segment < segments; ++segment) {
    const std::size_t at = param_at(output, segment);
    const int zero_point = zero_points.empty() ? shift : zero_points[at];
    const float scale = scales[at];
    const float offset = offsets.empty() ? 0 : offsets[at];
    for (const std::size_t end = std::min(inputs, i + segment_inputs); i < end; ++i)
      values[i] = static_cast<float>(stored_code(output, i) - zero_point) * scale + offset;
  }
}

std::size_t IntegerPanels::byte_size() const {
  std::size_t bytes = codes.as_bytes().size() +
                      4 * (scales.size() + zero_points.size() + offsets.size() + sums.size());
  for (const Runs& it : runs) {
    bytes += sizeof(Runs) + it.seven_bits.capacity() + it.four_bits.capacity();
  }
  return bytes;
}

}  // namespace bitlathe
