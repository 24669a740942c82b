#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/stored/decoded.h"
#include "models/views.h"

namespace bitlathe {
namespace {

/// A square whose rows are 16 bytes. Every target has vectors that wide, so nothing is dispatched.
template <std::size_t kBytes>
void transpose_tile(const std::byte* from, std::size_t from_stride, std::byte* to,
                    std::size_t to_stride) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr std::size_t kSide = 16 / kBytes;
  const hn::Full128<hwy::UnsignedFromSize<kBytes>> cells;
  const hn::Full128<std::uint8_t> bytes;
  std::array<hn::Vec<decltype(cells)>, kSide> rows;
  for (std::size_t i = 0; i < kSide; ++i) {
    const auto* row = reinterpret_cast<const std::uint8_t*>(from + i * from_stride);
    rows[i] = hn::BitCast(cells, hn::LoadU(bytes, row));
  }
  // Each round moves one bit of a cell's row number into its column number.
  for (std::size_t done = 1; done < kSide; done *= 2) {
    const auto before = rows;
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      rows[2 * i] = hn::InterleaveLower(cells, before[i], before[i + kSide / 2]);
      rows[2 * i + 1] = hn::InterleaveUpper(cells, before[i], before[i + kSide / 2]);
    }
  }
  for (std::size_t i = 0; i < kSide; ++i) {
    hn::StoreU(hn::BitCast(bytes, rows[i]), bytes,
               reinterpret_cast<std::uint8_t*>(to + i * to_stride));
  }
}

template <std::size_t kBytes>
class Transposer {
 public:
  explicit Transposer(const StoredTensor& source)
      : read_(source.read),
        height_(source.meta.shape().end()[-2]),
        width_(source.meta.shape().back()) {}

  void operator()(std::size_t offset, std::span<std::byte> out) const {
    const std::size_t matrix_bytes = height_ * width_ * kBytes;
    while (!out.empty()) {
      const std::size_t within = offset % matrix_bytes;
      const std::size_t size = std::min(out.size(), matrix_bytes - within);
      read_in_matrix(offset - within, within, out.first(size));
      offset += size;
      out = out.subspan(size);
    }
  }

 private:
  /// The source rows taken at a time: a few cache lines of each row of the result.
  static constexpr std::size_t kBand = 256 / kBytes;
  /// Copying this many unwanted bytes costs about as much as one more read.
  static constexpr std::size_t kWorthSkipping = 4096;

  /// `matrix` is the byte at which the matrix starts.
  void read_in_matrix(std::size_t matrix, std::size_t offset, std::span<std::byte> out) const {
    const std::size_t row_bytes = height_ * kBytes;
    const std::size_t first = offset / row_bytes;
    const std::size_t count = divide_up(offset + out.size(), row_bytes) - first;
    if (count * row_bytes == out.size()) {
      read_columns(matrix, first, count, out.data());
      return;
    }
    std::vector<std::byte> rows(count * row_bytes);
    read_columns(matrix, first, count, rows.data());
    std::memcpy(out.data(), rows.data() + offset % row_bytes, out.size());
  }

  void read_columns(std::size_t matrix, std::size_t first, std::size_t count,
                    std::byte* out) const {
    const bool skips = (width_ - count) * kBytes > kWorthSkipping;
    const std::size_t stride = (skips ? count : width_) * kBytes;
    const auto band =
        std::make_unique_for_overwrite<std::byte[]>(std::min(kBand, height_) * stride);
    for (std::size_t top = 0; top < height_; top += kBand) {
      const std::size_t rows = std::min(kBand, height_ - top);
      const std::size_t start = matrix + (top * width_ + first) * kBytes;
      if (skips) {
        for (std::size_t row = 0; row < rows; ++row) {
          read_(start + row * width_ * kBytes, {&band[row * stride], stride});
        }
      } else {
        read_(start, {band.get(), (rows - 1) * stride + count * kBytes});
      }
      scatter(band.get(), stride, rows, count, out + top * kBytes);
    }
  }

  void scatter(const std::byte* band, std::size_t stride, std::size_t rows, std::size_t columns,
               std::byte* out) const {
    constexpr std::size_t kTile = 16 / kBytes;
    const std::size_t row_bytes = height_ * kBytes;
    for (std::size_t column = 0; column < columns; column += kTile) {
      for (std::size_t row = 0; row < rows; row += kTile) {
        const std::byte* from = band + row * stride + column * kBytes;
        std::byte* to = out + column * row_bytes + row * kBytes;
        if (row + kTile <= rows && column + kTile <= columns) {
          transpose_tile<kBytes>(from, stride, to, row_bytes);
          continue;
        }
        for (std::size_t i = 0; i < std::min(kTile, rows - row); ++i) {
          for (std::size_t j = 0; j < std::min(kTile, columns - column); ++j) {
            std::memcpy(to + j * row_bytes + i * kBytes, from + i * stride + j * kBytes, kBytes);
          }
        }
      }
    }
  }

  StoredTensor::Reader read_;
  std::size_t height_;
  std::size_t width_;
};

}  // namespace

StoredTensor transposed(StoredTensor source) {
  // Each range costs a read for every source row, so ranges are wide: about a million values.
  constexpr std::size_t kValuesPerRead = std::size_t{1} << 20;
  Shape shape = source.meta.shape();
  if (shape.size() < 2 || source.meta.numel() == 0) {
    fail(ErrorCode::ShapeMismatch, "\"{}\" is no matrix, and cannot be transposed", source.name);
  }
  if (codec_of(source.meta.dtype()).kind != CodecKind::Float) source = as_f32(std::move(source));
  const std::size_t bytes = codec_of(source.meta.dtype()).block_bytes;
  const std::size_t rows = shape.back();
  std::swap(shape.end()[-2], shape.back());
  using Reader = StoredTensor::Reader;
  return {source.name, TensorMeta::from_shape(shape, source.meta.dtype()),
          bytes == 2   ? Reader(Transposer<2>(source))
          : bytes == 4 ? Reader(Transposer<4>(source))
                       : Reader(Transposer<8>(source)),
          std::min(rows, divide_up(kValuesPerRead, shape.back()))};
}

}  // namespace bitlathe
