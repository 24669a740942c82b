// Cutting stored tensors into pieces small enough to stay in a core's cache.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Values [first, first + count) of a tensor: whole rows, or part of one very long row.
struct Strip {
  std::size_t tensor;
  std::size_t first;
  std::size_t count;
};

/// The strips of several tensors, in order. They do not depend on the thread count.
class Strips {
 public:
  /// A multiple of every block's length. Longer rows are cut into parts this long.
  static constexpr std::size_t kValues = std::size_t{1} << 17;

  /// Rows are taken a multiple of `rows_together` at a time, unless they are cut.
  void add(const StoredTensor& tensor, std::size_t rows_together = 1);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Strip operator[](std::size_t index) const;
  [[nodiscard]] std::size_t total_values() const { return total_values_; }

 private:
  struct Cut {
    std::size_t first_strip;
    /// No strip crosses a multiple of this many values.
    std::size_t boundary;
    std::size_t strip_values;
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

/// Reads a strip's stored bytes into `buffer`.
std::span<std::byte> read_strip(const StoredTensor& tensor, const Strip& strip,
                                std::vector<std::byte>& buffer);

/// The same, for a tensor of F32.
std::span<float> read_strip(const StoredTensor& tensor, const Strip& strip,
                            std::vector<float>& buffer);

using StripStage = std::function<void(const Strip& strip, std::size_t slot)>;

/// ordered_pipeline over the strips, reporting progress as `stage`.
void stream_strips(const Strips& strips, std::string_view stage, const Context& context,
                   const StripStage& work, const StripStage& finish);

}  // namespace bitlathe
