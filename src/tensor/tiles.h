// Every operation walks its tensors in tiles that stay in the nearest cache, and hands tiles to
// threads in pieces. Where sums are kept, both depend on the shape alone, and so do the results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "bitlathe/tensor_data.h"
#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "core/streaming.h"
#include "tensor/scale_layout.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {

/// A multiple of every block.
inline constexpr std::size_t kTileValues = 4096;
inline constexpr std::size_t kPieceValues = std::size_t{1} << 17;

/// Each tile is whole units, or if a unit is longer than `length`, a part of one.
class Tiles {
 public:
  Tiles(std::size_t count, std::size_t unit, std::size_t length = kTileValues)
      : count_(count),
        stretch_(unit == 0 ? 1 : std::max(unit, length / unit * unit)),
        length_(length),
        parts_(divide_up(stretch_, length)) {}
  explicit Tiles(const TensorMeta& meta, std::size_t length = kTileValues)
      : Tiles(meta.numel(), meta.row_length(), length) {}

  [[nodiscard]] std::size_t size() const { return divide_up(count_, stretch_) * parts_; }
  [[nodiscard]] Tile operator[](std::size_t index) const {
    const std::size_t skipped = index % parts_ * length_;
    const std::size_t begin = index / parts_ * stretch_ + skipped;
    return {begin, std::min({length_, stretch_ - skipped, count_ - begin})};
  }
  /// The elements of tiles [first, end).
  [[nodiscard]] Tile joined(std::size_t first, std::size_t end) const {
    const std::size_t begin = (*this)[first].begin;
    const Tile last = (*this)[end - 1];
    return {begin, last.begin + last.count - begin};
  }
  [[nodiscard]] std::size_t per_piece() const { return divide_up(kPieceValues, length_); }

 private:
  std::size_t count_;
  std::size_t stretch_;
  std::size_t length_;
  std::size_t parts_;
};

/// Runs every tile through a worker; `make_worker()` gives one to each piece, for its buffers.
template <class MakeWorker>
void for_each_tile(const Context& context, const Tiles& tiles, const MakeWorker& make_worker) {
  // No result depends on these pieces, so a small tensor is shared out too, as far as that repays
  // waking a thread.
  const std::size_t share = divide_up(tiles.size(), context.threads());
  const std::size_t grain = std::clamp(share, divide_up(tiles.per_piece(), 4), tiles.per_piece());
  parallel_for(context, tiles.size(), grain, [&](std::size_t first, std::size_t end) {
    auto worker = make_worker();
    for (std::size_t index = first; index < end; ++index) worker(tiles[index]);
  });
}

/// A buffer that is reused and never cleared.
template <class T>
class Scratch {
 public:
  std::span<T> take(std::size_t count) {
    if (count > capacity_) {
      memory_ = std::make_unique_for_overwrite<T[]>(count);
      capacity_ = count;
    }
    return {memory_.get(), count};
  }

 private:
  std::unique_ptr<T[]> memory_;
  std::size_t capacity_ = 0;
};

/// For work that memory limits: `worker(tile, bytes)` stores each tile of a contiguous result.
template <class MakeWorker>
void fill_tiles(const Context& context, const TensorMeta& source, const Codec& codec,
                std::span<std::byte> out, const MakeWorker& make_worker) {
  const std::size_t row = source.row_length();
  // Streaming pays where most of the bytes moved are written. Its tiles are short, so that reading
  // the next overlaps writing the last. Others are long, as the work is so light that going from
  // tile to tile shows.
  const bool streams = out.size() >= kStreamedBytes && codec.block_bytes >= sizeof(float);
  const Tiles tiles(source, streams ? kTileValues / 4 : 4 * kTileValues);
  for_each_tile(context, tiles, [&] {
    return [&, worker = make_worker(), streamer = Streamer()](Tile tile) mutable {
      std::byte* place = out.data() + byte_offset(codec, row, tile.begin);
      if (!streams) return worker(tile, place);
      worker(tile, streamer.room_for({place, byte_count(codec, row, tile)}));
      streamer.send();
    };
  });
}

/// Copies elements of whole bytes between a tensor's storage and their row-major order.
void gather(const TensorMeta& meta, const std::byte* storage, Tile tile, std::byte* out);
void scatter(const TensorMeta& meta, const std::byte* in, Tile tile, std::byte* storage);

/// Reads the tiles of any tensor, in place where it can. A result lasts until the next call.
class TileReader {
 public:
  explicit TileReader(const TensorData& tensor);

  /// As a contiguous tensor would store them.
  const std::byte* bytes(Tile tile);
  /// Unpacked, for a scaled format.
  const std::uint8_t* codes(Tile tile);
  std::span<const float> values(Tile tile);
  void values_into(Tile tile, float* out);

 private:
  const TensorMeta& meta_;
  const Codec& codec_;
  const std::byte* storage_;
  bool contiguous_;
  ScaleLayout layout_;
  Scratch<std::byte> gathered_;
  Scratch<std::uint8_t> codes_;
  Scratch<float> values_;
};

/// Writes the codes of a scaled format into a contiguous tensor.
class CodeWriter {
 public:
  CodeWriter(const Codec& codec, std::size_t row_length, std::byte* out)
      : codec_(codec), row_length_(row_length), out_(out) {}

  /// Room for the tile's unpacked codes, which finish() then stores.
  std::uint8_t* start(Tile tile);
  void finish(Tile tile);

 private:
  const Codec& codec_;
  std::size_t row_length_;
  std::byte* out_;
  Scratch<std::uint8_t> codes_;
};

/// Throws for the tensor's first value that is NaN, infinite or above `largest`, if it has one.
/// `action` is what could not be done, such as "quantize to f16".
void check_values(const TensorData& tensor, float largest, std::string_view action);

/// What a tensor of a scaled format has, or for a small float without any, a scale of 1.
const QuantizationParams& params_or_unit(const std::optional<QuantizationParams>& params);

/// Throws TypeMismatch unless the tensor holds plain floats.
void check_is_float(const TensorData& tensor, std::string_view operation);
/// Throws unless a caller's buffer of `bytes` bytes suits a tensor of that shape and dtype.
void check_output(const Shape& shape, DType dtype, std::size_t bytes);

}  // namespace bitlathe
