#include "files/stored/column_major.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/sizes.h"

namespace bitlathe {
namespace {

/// Copying this many unwanted bytes costs about as much as one more read.
constexpr std::size_t kWorthSkipping = 4096;
constexpr std::size_t kWindowBytes = std::size_t{1} << 16;

/// A row-major range is a few boxes: a run along one dimension, and all of each later one. Each box
/// is visited in the order of the file, through a window that reads ahead where that pays.
class Reorderer {
 public:
  explicit Reorderer(const StoredTensor& source)
      : read_(source.read),
        shape_(source.meta.shape()),
        size_(block_bytes(source.meta.dtype())),
        to_(source.meta.strides()),
        from_({size_}) {
    for (std::size_t& stride : to_) stride *= size_;
    for (const std::size_t length : shape_) from_.push_back(from_.back() * length);
  }

  void operator()(std::size_t offset, std::span<std::byte> out) const {
    while (!out.empty()) {
      std::size_t dim = 0;
      while (offset % to_[dim] != 0 || to_[dim] > out.size()) ++dim;
      std::size_t start = 0;
      for (std::size_t i = 0; i <= dim; ++i) start += offset / to_[i] % shape_[i] * from_[i];
      const std::size_t run =
          std::min(shape_[dim] - offset / to_[dim] % shape_[dim], out.size() / to_[dim]);
      read_box(start, dim, run, out.data());
      offset += run * to_[dim];
      out = out.subspan(run * to_[dim]);
    }
  }

 private:
  void read_box(std::size_t start, std::size_t dim, std::size_t run, std::byte* out) const {
    const std::size_t line_bytes = (run - 1) * from_[dim] + size_;
    std::size_t ahead = from_[dim] > kWorthSkipping ? size_ : std::min(line_bytes, kWindowBytes);
    if (from_[dim] <= kWorthSkipping && from_[dim + 1] - line_bytes <= kWorthSkipping) {
      ahead = kWindowBytes;
    }
    std::vector<std::byte> window;
    std::size_t window_start = 0;
    for (std::size_t line = 0; line < to_[dim] / size_; ++line) {
      std::byte* to = out;
      for (std::size_t i = dim + 1, rest = line; i < shape_.size(); rest /= shape_[i++]) {
        to += rest % shape_[i] * to_[i];
      }
      for (std::size_t i = 0; i < run; ++i) {
        const std::size_t at = start + line * from_[dim + 1] + i * from_[dim];
        if (at >= window_start + window.size()) {
          window_start = at;
          window.resize(std::min(ahead, from_.back() - at));
          read_(at, window);
        }
        std::memcpy(to + i * to_[dim], &window[at - window_start], size_);
      }
    }
  }

  StoredTensor::Reader read_;
  Shape shape_;
  std::size_t size_;
  /// Strides in bytes. The file's end with its size.
  Shape to_;
  Shape from_;
};

}  // namespace

StoredTensor from_column_major(StoredTensor source) {
  // Each range costs a read for every element of a row, so ranges are many rows.
  constexpr std::size_t kValuesPerRead = std::size_t{1} << 20;
  const TensorMeta& meta = source.meta;
  if (meta.numel() == 0 || meta.shape().size() < 2) return source;
  source.read = Reorderer(source);
  source.rows_per_read = divide_up(kValuesPerRead, meta.row_length());
  return source;
}

}  // namespace bitlathe
