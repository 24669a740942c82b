#include "engine/strips.h"

#include <algorithm>

#include "codecs/codec.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {

void Strips::add(const StoredTensor& tensor, std::size_t rows_together) {
  const std::size_t values = tensor.meta.numel();
  const std::size_t row = tensor.meta.row_length();
  Cut cut{size_, row, kValues};
  if (values != 0) {
    const std::size_t rows = round_up(std::max(kValues / row, tensor.rows_per_read), rows_together);
    if (row <= kValues) cut = {size_, values, rows * row};
    size_ += values / cut.boundary * divide_up(cut.boundary, cut.strip_values);
  }
  cuts_.push_back(cut);
  total_values_ += values;
}

Strip Strips::operator[](std::size_t index) const {
  const auto cut = std::ranges::upper_bound(cuts_, index, {}, &Cut::first_strip) - 1;
  const std::size_t per_stretch = divide_up(cut->boundary, cut->strip_values);
  const std::size_t stretch = (index - cut->first_strip) / per_stretch;
  const std::size_t within = (index - cut->first_strip) % per_stretch * cut->strip_values;
  return {static_cast<std::size_t>(cut - cuts_.begin()), stretch * cut->boundary + within,
          std::min(cut->strip_values, cut->boundary - within)};
}

std::span<std::byte> read_strip(const StoredTensor& tensor, const Strip& strip,
                                std::vector<std::byte>& buffer) {
  const Codec& codec = codec_of(tensor.meta.dtype());
  const std::span<std::byte> bytes = grown(buffer, codec.row_bytes(strip.count));
  tensor.read(codec.row_bytes(strip.first), bytes);
  return bytes;
}

std::span<float> read_strip(const StoredTensor& tensor, const Strip& strip,
                            std::vector<float>& buffer) {
  const std::span<float> values = grown(buffer, strip.count);
  tensor.read(strip.first * sizeof(float), std::as_writable_bytes(values));
  return values;
}

void stream_strips(const Strips& strips, std::string_view stage, const Context& context,
                   const StripStage& work, const StripStage& finish) {
  Progress progress{stage, 0, strips.total_values()};
  ordered_pipeline(
      context, strips.size(), [&](std::size_t item, std::size_t slot) { work(strips[item], slot); },
      [&](std::size_t item, std::size_t slot) {
        finish(strips[item], slot);
        progress.done += strips[item].count;
        report_progress(context, progress);
      });
}

}  // namespace bitlathe
