#include "outputs/gguf/lossless_types.h"

#include <algorithm>

#include "codecs/blocks/trained_levels.h"
#include "engine/strips.h"
#include "files/stored/decoded.h"

namespace bitlathe {

LosslessTypes lossless_types(const StoredTensor& tensor) {
  using enum DType;
  constexpr std::size_t kTriedRows = 8;
  const std::size_t columns = tensor.meta.row_length();
  if (codec_of(tensor.meta.dtype()).kind != CodecKind::Float || tensor.meta.numel() <= columns)
    return {};
  LosslessTypes types = {Q4_0, GgufMxfp4, Q5_0, Q8_0, Q2_0, TQ2_0, TQ1_0, Q1_0};
  std::erase_if(types, [&](DType dtype) { return columns % block_values(dtype) != 0; });

  const StoredTensor values = as_f32(tensor);
  const std::size_t rows = tensor.meta.numel() / columns;
  std::vector<float> buffer;
  float low = 0;
  float high = 0;
  for (std::size_t i = 0; i < kTriedRows && !types.empty(); ++i) {
    const std::size_t first = (2 * i + 1) * rows / (2 * kTriedRows) * columns;
    const auto row = read_strip(values, {0, first, std::min(columns, Strips::kValues)}, buffer);
    std::erase_if(types,
                  [&](DType dtype) { return !lies_on_levels(*codec_of(dtype).block_format, row); });
    low = std::min(low, std::ranges::min(row));
    high = std::max(high, std::ranges::max(row));
  }
  // Zeros and constants fit by chance, and say nothing of the other rows.
  return low < 0 && high > 0 ? types : LosslessTypes();
}

void keep_trained_levels(const LosslessTypes& types, bool may_change, PlannedTensor& tensor) {
  const Codec& planned = codec_of(tensor.dtype);
  auto found = std::ranges::find(types, tensor.dtype);
  if (found == types.end() && may_change && planned.kind == CodecKind::Block) {
    found = std::ranges::find_if(types, [&](DType dtype) {
      return codec_of(dtype).bits_per_value() <= planned.bits_per_value();
    });
  }
  if (found == types.end()) return;
  tensor.wanted = tensor.dtype = *found;
  tensor.on_levels = true;
  tensor.reason = "trained on levels that this type has";
}

}  // namespace bitlathe
