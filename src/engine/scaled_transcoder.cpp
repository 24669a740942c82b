#include "engine/scaled_transcoder.h"

#include <utility>

#include "bitlathe/quantize.h"
#include "core/parallel.h"
#include "engine/execute.h"
#include "files/stored/decoded.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {
namespace {

/// A strip grows to this many values to keep rows that share scales together.
constexpr std::size_t kLongestUnit = 4 * Strips::kValues;

/// Finds the ranges of the scales that a strip touches, and gives the first of those scales.
std::size_t find_extremes(const StoredTensor& tensor, const ScaleLayout& layout, const Strip& strip,
                          std::span<const float> values, Extremes& extremes) {
  require_encodable(tensor, strip.first, values, codec_of(DType::F32));
  const Tile tile = {strip.first, strip.count};
  const auto [first, end] = layout.scales_of(tile);
  extremes.reset(end - first);
  widen_ranges(layout, tile, values.data(), extremes, first);
  return first;
}

}  // namespace

ScaledTarget::ScaledTarget(const PlannedTensor& tensor)
    : tensor_(tensor),
      values_(as_f32(*tensor.source)),
      layout_(values_.meta.shape(), scheme().granularity),
      chooser_(scheme()) {
  const std::size_t row = values_.meta.row_length();
  const Granularity& granularity = scheme().granularity;
  const bool cuts_between_groups = granularity.kind == Granularity::Kind::Group &&
                                   layout_.unit() == row && layout_.scale_shape().back() != row &&
                                   Strips::kValues % granularity.group_size == 0;
  if (row <= Strips::kValues && layout_.unit() <= kLongestUnit) {
    rows_together_ = layout_.unit() / row;
  } else if (!cuts_between_groups) {
    shared_.emplace();
  }
}

void ScaledTarget::settle(QuantizationParams& params, std::size_t first, OutputFile& output) const {
  const PlannedScales& planned = *tensor_.scales;
  if (planned.excess_codes) {
    // With one more code, the range reaches half a step further.
    const auto highest = static_cast<float>(scaled_format_of(scheme()).highest);
    for (float& scale : params.scales) scale *= highest / (highest + 0.5F);
  }
  if (planned.scale_type != DType::F32) {
    const Codec& codec = codec_of(planned.scale_type);
    const float smallest = planned.scale_type == DType::F16 ? 0x1p-24F : 0x1p-126F;
    for (float& scale : params.scales) scale = std::clamp(scale, smallest, codec.largest);
    std::vector<std::byte> bytes(codec.row_bytes(params.scales.size()));
    codec.encode({params.scales}, bytes.data());
    codec.decode(bytes.data(), params.scales);
    output.write(*planned.offsets[Scales] + codec.row_bytes(first), bytes);
    return;
  }
  write_params(tensor_.dtype, params, first, tensor_.scales->offsets,
               std::bind_front(&OutputFile::write, &output));
}

void ScaledTarget::prepare(std::span<std::optional<ScaledTarget>> targets, OutputFile& output,
                           const Context& context) {
  Strips strips;
  std::vector<ScaledTarget*> passed;
  std::vector<ScaleLayout> layouts;
  for (std::optional<ScaledTarget>& target : targets) {
    if (!target) continue;
    // NVFP4's groups choose their own scales, but under a divisor for the whole tensor.
    const bool has_divisor = scaled_format_of(target->scheme()).scale_kind == ScaleKind::Fp8;
    if (!target->shared_ && !has_divisor) continue;
    strips.add(target->values_);
    passed.push_back(&*target);
    layouts.push_back(target->shared_ ? target->layout_
                                      : ScaleLayout(target->values_.meta.shape(), {}));
  }
  struct Slot {
    std::vector<float> values;
    Extremes extremes;
    std::size_t first = 0;
  };
  std::vector<Slot> slots(pipeline_slots(context));
  const auto work = [&](const Strip& strip, std::size_t index) {
    Slot& slot = slots[index];
    const StoredTensor& tensor = passed[strip.tensor]->values_;
    slot.first = find_extremes(tensor, layouts[strip.tensor], strip,
                               read_strip(tensor, strip, slot.values), slot.extremes);
  };
  Extremes all;
  std::vector<Range> ranges;
  const auto finish = [&](const Strip& strip, std::size_t index) {
    ScaledTarget& target = *passed[strip.tensor];
    if (strip.first == 0) all.reset(layouts[strip.tensor].scale_count());
    all.merge(slots[index].extremes, slots[index].first);
    if (strip.first + strip.count != target.values_.meta.numel()) return;
    all.read(ranges);
    if (target.shared_) {
      target.shared_ = choose_params(ranges, target.scheme());
      target.settle(*target.shared_, 0, output);
    } else {
      target.chooser_ = ScaleChooser(target.scheme(), largest_magnitude(ranges[0]));
    }
  };
  stream_strips(strips, "finding ranges", context, work, finish);
}

void ScaledTranscoder::run(const ScaledTarget& target, const Strip& strip, OutputFile& output) {
  const std::span<const float> values = read_strip(target.values_, strip, values_);
  std::size_t first = 0;
  QuantizationParams own;
  if (!target.shared_) {
    first = find_extremes(target.values_, target.layout_, strip, values, extremes_);
    extremes_.read(ranges_);
    own = target.chooser_.blank(ranges_.size());
    target.chooser_.choose(ranges_, own, 0);
    target.settle(own, first, output);
  }
  const Codec& codec = codec_of(target.tensor_.dtype);
  const ScaleWindow window = {*codec.scaled, target.layout_, target.shared_ ? *target.shared_ : own,
                              first};
  const Tile tile = {strip.first, strip.count};
  std::uint8_t* codes = grown(codes_, strip.count).data();
  const bool excess_codes = target.tensor_.scales->excess_codes;
  CodeRule rule = code_rule_of(target.scheme());
  if (excess_codes) rule.lowest = codec.scaled->lowest;
  if (!window.encode(tile, values.data(), rule, codes)) {
    require_encodable(target.values_, strip.first, values, codec);
  }
  const std::size_t row = target.values_.meta.row_length();
  const std::span<std::byte> packed = grown(packed_, byte_count(codec, row, tile));
  pack_tile(codec, row, tile, codes, packed.data());
  if (excess_codes) {
    const std::byte sign_bits{codec.scaled->bits == 4 ? std::uint8_t{0x88} : std::uint8_t{0x80}};
    for (std::byte& byte : packed) byte ^= sign_bits;
  }
  output.write(target.tensor_.offset + byte_offset(codec, row, strip.first), packed);

  const std::span<float> restored = grown(restored_, strip.count);
  window.decode(tile, codes, restored.data());
  measures_ = {};
  measures_.add(values, restored);
  measures_.add_clipped(window.count_clipped(tile, values.data(), restored.data()));
}

}  // namespace bitlathe
