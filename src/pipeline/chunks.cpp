#include "pipeline/chunks.h"

#include <algorithm>

#include "codecs/codec.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

// A multiple of every block's length.
constexpr std::size_t kChunkValues = std::size_t{1} << 17;

}  // namespace

void Chunks::add(const StoredTensor& tensor) {
  const std::size_t values = tensor.meta.numel();
  const std::size_t row = tensor.meta.row_length();
  Cut cut{size_, row, kChunkValues};
  if (values != 0) {
    if (row <= kChunkValues)
      cut = {size_, values, std::max(kChunkValues / row, tensor.rows_per_read) * row};
    size_ += values / cut.boundary * divide_up(cut.boundary, cut.chunk_values);
  }
  cuts_.push_back(cut);
  total_values_ += values;
}

Chunk Chunks::operator[](std::size_t index) const {
  const auto cut = std::ranges::upper_bound(cuts_, index, {}, &Cut::first_chunk) - 1;
  const std::size_t per_stretch = divide_up(cut->boundary, cut->chunk_values);
  const std::size_t stretch = (index - cut->first_chunk) / per_stretch;
  const std::size_t within = (index - cut->first_chunk) % per_stretch * cut->chunk_values;
  return {static_cast<std::size_t>(cut - cuts_.begin()), stretch * cut->boundary + within,
          std::min(cut->chunk_values, cut->boundary - within)};
}

std::span<std::byte> read_chunk(const StoredTensor& tensor, const Chunk& chunk,
                                std::vector<std::byte>& buffer) {
  const Codec& codec = codec_of(tensor.meta.dtype());
  const std::span<std::byte> bytes = grown(buffer, codec.row_bytes(chunk.count));
  tensor.read(codec.row_bytes(chunk.first), bytes);
  return bytes;
}

}  // namespace bitlathe
