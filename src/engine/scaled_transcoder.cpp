#include "engine/scaled_transcoder.h"

#include <utility>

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
  return find_tile_ranges(layout, {strip.first, strip.count}, values.data(), extremes);
}

}  // namespace

std::vector<float> largest_magnitudes(std::span<const StoredTensor> tensors,
                                      const Context& context) {
  Strips strips;
  std::vector<StoredTensor> floats;
  for (const StoredTensor& tensor : tensors) strips.add(floats.emplace_back(as_f32(tensor)));
  std::vector<std::vector<float>> buffers(pipeline_slots(context));
  std::vector<Range> ranges(buffers.size());
  std::vector<float> largest(tensors.size());
  const auto work = [&](const Strip& strip, std::size_t slot) {
    const std::span<const float> values = read_strip(floats[strip.tensor], strip, buffers[slot]);
    ranges[slot] = range_of(values);
    if (!is_finite(ranges[slot]))
      require_encodable(floats[strip.tensor], strip.first, values, codec_of(DType::F32));
  };
  stream_strips(strips, "finding ranges", context, work, [&](const Strip& strip, std::size_t slot) {
    largest[strip.tensor] = std::max(largest[strip.tensor], largest_magnitude(ranges[slot]));
  });
  return largest;
}

ScaledTarget::ScaledTarget(const PlannedTensor& tensor, OutputFile& output)
    : tensor_(tensor),
      output_(output),
      rule_(tensor.scales->rule),
      values_(as_f32(*tensor.source)),
      layout_(values_.meta.shape(), rule_.scheme.granularity) {
  const std::size_t row = values_.meta.row_length();
  const Granularity& granularity = rule_.scheme.granularity;
  const bool cuts_between_groups = granularity.kind == Granularity::Kind::Group &&
                                   layout_.unit() == row && layout_.scale_shape().back() != row &&
                                   Strips::kValues % granularity.group_size == 0;
  if (row <= Strips::kValues && layout_.unit() <= kLongestUnit) {
    rows_together_ = layout_.unit() / row * tensor.scales->rows_together;
  } else if (!cuts_between_groups && tensor.encoded.empty()) {
    shared_.emplace();
  }
}

void ScaledTarget::write(const QuantizationParams& params, std::size_t first) const {
  tensor_.scales->write(params, first, std::bind_front(&OutputFile::write, &output_));
}

QuantizationParams ScaledTarget::read_params(std::size_t first, std::size_t end) const {
  QuantizationParams params = ScaleChooser(rule_.scheme, rule_.largest).blank(end - first);
  const InputFile file(tensor_.encoded);
  const std::size_t start =
      codec_of(tensor_.dtype).row_bytes(values_.meta.numel()) + first * sizeof(float);
  file.read(start, std::as_writable_bytes(std::span(params.scales)));
  if (!params.zero_points.empty()) {
    file.read(start + layout_.scale_count() * sizeof(float),
              std::as_writable_bytes(std::span(params.zero_points)));
  }
  return params;
}

void ScaledTarget::prepare(std::span<std::optional<ScaledTarget>> targets, const Context& context) {
  Strips strips;
  std::vector<ScaledTarget*> passed;
  for (std::optional<ScaledTarget>& target : targets) {
    if (!target) continue;
    // NVFP4's groups choose their own scales, but under a divisor for the whole tensor.
    ScaleRule& rule = target->rule_;
    if (scaled_format_of(rule.scheme).scale_kind == ScaleKind::Fp8 && rule.largest == 0)
      rule.largest = largest_magnitudes({&target->values_, 1}, context).front();
    if (!target->shared_) continue;
    strips.add(target->values_);
    passed.push_back(&*target);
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
    slot.first = find_extremes(tensor, passed[strip.tensor]->layout_, strip,
                               read_strip(tensor, strip, slot.values), slot.extremes);
  };
  Extremes all;
  std::vector<Range> ranges;
  const auto finish = [&](const Strip& strip, std::size_t index) {
    ScaledTarget& target = *passed[strip.tensor];
    if (strip.first == 0) all.reset(target.layout_.scale_count());
    all.merge(slots[index].extremes, slots[index].first);
    if (strip.first + strip.count != target.values_.meta.numel()) return;
    all.read(ranges);
    target.shared_ = target.rule_.choose(ranges, 0);
    target.write(*target.shared_, 0);
  };
  stream_strips(strips, "finding ranges", context, work, finish);
}

void ScaledTranscoder::run(const ScaledTarget& target, const Strip& strip) {
  const PlannedTensor& tensor = target.tensor_;
  const std::span<const float> values = read_strip(target.values_, strip, values_);
  const Tile tile = {strip.first, strip.count};
  const std::size_t row = target.values_.meta.row_length();
  std::size_t first = 0;
  QuantizationParams own;
  if (!tensor.encoded.empty()) {
    first = target.layout_.scales_of(tile).first;
    own = target.read_params(first, target.layout_.scales_of(tile).second);
  } else if (!target.shared_) {
    first = find_extremes(target.values_, target.layout_, strip, values, extremes_);
    extremes_.read(ranges_);
    own = target.rule_.choose(ranges_, ranges_.size() * row / strip.count);
  }
  if (!target.shared_) target.write(own, first);

  const Codec& codec = codec_of(tensor.dtype);
  const ScaleWindow window = {*codec.scaled, target.layout_, target.shared_ ? *target.shared_ : own,
                              first};
  std::uint8_t* codes = grown(codes_, strip.count).data();
  const std::span<std::byte> packed = grown(packed_, byte_count(codec, row, tile));
  const std::size_t offset = byte_offset(codec, row, strip.first);
  if (tensor.encoded.empty()) {
    if (!window.encode(tile, values.data(), target.rule_.code_rule(), codes))
      require_encodable(target.values_, strip.first, values, codec);
    pack_tile(codec, row, tile, codes, packed.data());
  } else {
    InputFile(tensor.encoded).read(offset, packed);
    unpack_tile(codec, row, tile, packed.data(), codes);
  }
  if (tensor.scales->excess_codes) {
    const std::byte sign_bits{codec.scaled->bits == 4 ? std::uint8_t{0x88} : std::uint8_t{0x80}};
    for (std::byte& byte : packed) byte ^= sign_bits;
  }
  target.output_.write(tensor.offset + offset, packed);

  const std::span<float> restored = grown(restored_, strip.count);
  window.decode(tile, codes, restored.data());
  measures_ = {};
  measures_.add(values, restored);
  measures_.add_clipped(window.count_clipped(tile, values.data(), restored.data()));
}

}  // namespace bitlathe
