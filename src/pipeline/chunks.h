// Cutting stored tensors into pieces small enough to stay in a core's cache.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "files/stored_tensor.h"

namespace bitlathe {

/// Values [first, first + count) of a tensor: whole rows, or part of one very long row.
struct Chunk {
  std::size_t tensor;
  std::size_t first;
  std::size_t count;
};

/// The chunks of several tensors, in order. They do not depend on the thread count.
class Chunks {
 public:
  /// A multiple of every block's length. Longer rows are cut into parts this long.
  static constexpr std::size_t kValues = std::size_t{1} << 17;

  /// Rows are taken a multiple of `rows_together` at a time, unless they are cut.
  void add(const StoredTensor& tensor, std::size_t rows_together = 1);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Chunk operator[](std::size_t index) const;
  [[nodiscard]] std::size_t total_values() const { return total_values_; }

 private:
  struct Cut {
    std::size_t first_chunk;
    /// No chunk crosses a multiple of this many values.
    std::size_t boundary;
    std::size_t chunk_values;
  };

  std::vector<Cut> cuts_;
  std::size_t size_ = 0;
  std::size_t total_values_ = 0;
};

/// The first `count` elements of a buffer that only ever grows.
template <class T>
std::span<T> grown(std::vector<T>& buffer, std::size_t count) {
  if (buffer.size() < count) buffer.resize(count);
  return std::span(buffer).first(count);
}

/// Reads a chunk's stored bytes into `buffer`.
std::span<std::byte> read_chunk(const StoredTensor& tensor, const Chunk& chunk,
                                std::vector<std::byte>& buffer);

/// The same, for a tensor of F32.
std::span<float> read_chunk(const StoredTensor& tensor, const Chunk& chunk,
                            std::vector<float>& buffer);

using ChunkStage = std::function<void(const Chunk& chunk, std::size_t slot)>;

/// ordered_pipeline over the chunks, reporting progress as `stage`.
void stream_chunks(const Chunks& chunks, std::string_view stage, const Context& context,
                   const ChunkStage& work, const ChunkStage& finish);

}  // namespace bitlathe
