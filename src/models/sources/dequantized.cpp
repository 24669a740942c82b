#include "models/sources/dequantized.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "codecs/codec.h"
#include "codecs/packing.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "models/sources/patches.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

constexpr std::size_t kWordBits = 32;
constexpr std::size_t kWordBytes = 4;

std::size_t first_bit(CodeFields fields, std::size_t index) {
  const auto bits = static_cast<std::size_t>(fields.bits);
  const std::size_t per_word = kWordBits / bits;
  return fields.pads_words ? index / per_word * kWordBits + index % per_word * bits : index * bits;
}

/// The code at `bit` of words that lie `stride` bytes apart.
std::uint8_t code_at(const std::byte* words, std::size_t stride, std::size_t bit, int bits) {
  const std::byte* word = words + bit / kWordBits * stride;
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  std::memcpy(&low, word, kWordBytes);
  if (bit % kWordBits + bits > kWordBits) std::memcpy(&high, word + stride, kWordBytes);
  return (std::uint64_t{high} << kWordBits | low) >> bit % kWordBits & ((1U << bits) - 1);
}

class Dequantizer {
 public:
  explicit Dequantizer(ScaledWeight weight)
      : weight_(std::move(weight)),
        values_(weight_.shape),
        scales_(weight_.scales.meta.shape()),
        row_bytes_(weight_.codes.meta.byte_size() / (values_.matrices * values_.rows)),
        column_step_(weight_.column_blocks || weight_.fields.pads_words ? values_.columns
                     : scales_.columns == 1 ? kWordBits
                                            : std::lcm(kWordBits, weight_.block.columns)) {}

  void operator()(const Patch& patch, std::span<float> out) const {
    Patch wide = patch;
    wide.first_column = patch.first_column / column_step_ * column_step_;
    const std::size_t end = round_up(patch.first_column + patch.columns, column_step_);
    wide.columns = std::min(end, values_.columns) - wide.first_column;
    if (wide.columns == patch.columns) {
      decode(patch, out);
      return;
    }
    std::vector<float> values(wide.columns);
    decode(wide, values);
    std::copy_n(&values[patch.first_column - wide.first_column], patch.columns, out.begin());
  }

 private:
  /// Whole rows of blocks.
  struct BlockParams {
    std::vector<float> scales;
    std::vector<std::int32_t> zero_points;
  };

  void decode(const Patch& patch, std::span<float> out) const {
    const std::size_t top = patch.first_row / weight_.block.rows;
    const std::size_t bottom = divide_up(patch.first_row + patch.rows, weight_.block.rows);
    BlockParams params = read_params(patch.matrix, top, bottom - top);
    if (weight_.column_blocks) params = by_column(params);
    const std::size_t per_row = params.scales.size() / (bottom - top);
    const std::size_t run = weight_.column_blocks ? 1 : weight_.block.columns;

    Scratch<std::byte> stored;
    const std::byte* bytes = read_codes(patch, stored);
    Scratch<std::uint8_t> unpacked;
    for (std::size_t row = 0; row < patch.rows; ++row) {
      const std::size_t at =
          ((patch.first_row + row) / weight_.block.rows - top) * per_row + patch.first_column / run;
      const Scaling scaling = {&params.scales[at],
                               params.zero_points.empty() ? nullptr : &params.zero_points[at],
                               nullptr, run};
      decode_row(unpack(bytes + row * row_bytes_, patch.columns, unpacked), scaling,
                 out.subspan(row * patch.columns, patch.columns));
    }
  }

  [[nodiscard]] BlockParams read_params(std::size_t matrix, std::size_t top,
                                        std::size_t rows) const {
    const std::size_t first = Patch{matrix % scales_.matrices, top, rows, 0, 0}.start(scales_);
    const std::size_t count = rows * scales_.columns;
    BlockParams params = {floats_of(weight_.scales, first, count), {}};
    if (const auto& global = weight_.global_scale) {
      const float factor = floats_of(*global, matrix % global->meta.numel(), 1)[0];
      if (weight_.global_scale_divides) {
        for (float& scale : params.scales) scale /= factor;
      } else {
        for (float& scale : params.scales) scale *= factor;
      }
    }
    if (weight_.zero_points) {
      for (const float zero_point : floats_of(*weight_.zero_points, first, count)) {
        params.zero_points.push_back(static_cast<std::int32_t>(zero_point) + weight_.zero_offset);
      }
    } else if (weight_.zero_offset != 0) {
      params.zero_points.assign(count, weight_.zero_offset);
    }
    return params;
  }

  [[nodiscard]] BlockParams by_column(const BlockParams& params) const {
    const std::vector<float> blocks = floats_of(*weight_.column_blocks, 0, values_.columns);
    for (const float block : blocks) {
      if (block >= 0 && block < static_cast<float>(scales_.columns)) continue;
      fail(ErrorCode::BadFile, "\"{}\" names group {}, and there are {}; download it again",
           weight_.column_blocks->name, block, scales_.columns);
    }
    BlockParams spread;
    for (std::size_t first = 0; first < params.scales.size(); first += scales_.columns) {
      for (const float block : blocks) {
        const std::size_t at = first + static_cast<std::size_t>(block);
        spread.scales.push_back(params.scales[at]);
        if (!params.zero_points.empty()) spread.zero_points.push_back(params.zero_points[at]);
      }
    }
    return spread;
  }

  const std::byte* read_codes(const Patch& patch, Scratch<std::byte>& scratch) const {
    // unpack_codes reads on to the next code that ends on a byte.
    constexpr std::size_t kOverrun = 8;
    const std::size_t end_column = patch.first_column + patch.columns;
    const std::size_t skip = first_bit(weight_.fields, patch.first_column) / 8;
    const std::size_t end =
        end_column == values_.columns ? row_bytes_ : first_bit(weight_.fields, end_column) / 8;
    const std::size_t size = (patch.rows - 1) * row_bytes_ + end - skip;
    const std::span<std::byte> bytes = scratch.take(size + kOverrun);
    std::ranges::fill(bytes.last(kOverrun), std::byte{0});
    weight_.codes.read((patch.matrix * values_.rows + patch.first_row) * row_bytes_ + skip,
                       bytes.first(size));
    return bytes.data();
  }

  const std::uint8_t* unpack(const std::byte* row, std::size_t count,
                             Scratch<std::uint8_t>& scratch) const {
    const CodeFields fields = weight_.fields;
    if (fields.bits == 8) return reinterpret_cast<const std::uint8_t*>(row);
    const std::span<std::uint8_t> codes = scratch.take(count);
    if (fields.bits > 1 && !fields.pads_words) {
      unpack_codes(fields.bits, row, codes);
      return codes.data();
    }
    for (std::size_t i = 0; i < count; ++i) {
      codes[i] = code_at(row, kWordBytes, first_bit(fields, i), fields.bits);
    }
    return codes.data();
  }

  void decode_row(const std::uint8_t* codes, const Scaling& scaling, std::span<float> out) const {
    const Codec& codec = codec_of(weight_.code_type);
    if (codec.scaled != nullptr) {
      codec.scaled->decode(*codec.scaled, codes, scaling, out);
      return;
    }
    codec.decode(reinterpret_cast<const std::byte*>(codes), out);
    for (std::size_t i = 0; i < out.size(); ++i) out[i] *= scaling.scales[i / scaling.run];
  }

  ScaledWeight weight_;
  MatrixStack values_;
  MatrixStack scales_;
  std::size_t row_bytes_;
  /// A part of a row is decoded from a multiple of this, where a word and a block both start.
  std::size_t column_step_;
};

constexpr std::size_t kMxfp4Values = 32;
constexpr std::size_t kMxfp4CodeBytes = kMxfp4Values / 2;

/// From byte j holding codes 2j and 2j + 1, to its holding codes j and j + 16.
void pair_halves(const std::byte* neighbours, std::byte* out) {
  // Gives each of a word's eight codes a byte.
  const auto spread = [&](std::size_t word) {
    std::uint32_t packed = 0;
    std::memcpy(&packed, neighbours + word * kWordBytes, kWordBytes);
    std::uint64_t codes = packed;
    codes = (codes | codes << 16) & 0x0000FFFF0000FFFF;
    codes = (codes | codes << 8) & 0x00FF00FF00FF00FF;
    return (codes | codes << 4) & 0x0F0F0F0F0F0F0F0F;
  };
  const std::uint64_t paired[] = {spread(0) | spread(2) << 4, spread(1) | spread(3) << 4};
  std::memcpy(out, paired, sizeof paired);
}

}  // namespace

std::size_t CodeFields::words_for(std::size_t codes) const {
  return pads_words ? divide_up(codes, kWordBits / bits) : divide_up(codes * bits, kWordBits);
}

StoredTensor dequantized(ScaledWeight weight) {
  std::string name = weight.codes.name;
  Shape shape = weight.shape;
  return computed_by_patch(std::move(name), std::move(shape), Dequantizer(std::move(weight)));
}

StoredTensor unpacked_down_columns(StoredTensor words, Shape shape, CodeFields fields) {
  const MatrixStack stack(words.meta.shape());
  const auto fill = [=, read = std::move(words.read)](const Patch& patch, std::span<float> out) {
    const std::size_t top = first_bit(fields, patch.first_row) / kWordBits;
    const std::size_t stride = stack.columns * kWordBytes;
    std::vector<std::byte> bytes((fields.words_for(patch.first_row + patch.rows) - top) * stride);
    read((patch.matrix * stack.rows + top) * stride, bytes);
    for (std::size_t row = 0; row < patch.rows; ++row) {
      const std::size_t bit = first_bit(fields, patch.first_row + row) - top * kWordBits;
      for (std::size_t column = 0; column < patch.columns; ++column) {
        out[row * patch.columns + column] =
            code_at(&bytes[(patch.first_column + column) * kWordBytes], stride, bit, fields.bits);
      }
    }
  };
  return computed_by_patch(std::move(words.name), std::move(shape), fill);
}

StoredTensor as_gguf_mxfp4(StoredTensor blocks, StoredTensor exponents) {
  Shape shape = exponents.meta.shape();
  shape.back() *= kMxfp4Values;
  const auto read = [read_codes = std::move(blocks.read), read_scales = std::move(exponents.read)](
                        std::size_t offset, std::span<std::byte> out) {
    constexpr std::size_t kBlockBytes = 1 + kMxfp4CodeBytes;
    const std::size_t first = offset / kBlockBytes;
    const std::size_t count = out.size() / kBlockBytes;
    Scratch<std::byte> scratch;
    const std::span<std::byte> stored = scratch.take(out.size());
    read_scales(first, stored.first(count));
    read_codes(first * kMxfp4CodeBytes, stored.subspan(count));
    for (std::size_t block = 0; block < count; ++block) {
      out[block * kBlockBytes] = stored[block];
      pair_halves(&stored[count + block * kMxfp4CodeBytes], &out[block * kBlockBytes + 1]);
    }
  };
  return {std::move(blocks.name), TensorMeta::from_shape(std::move(shape), DType::GgufMxfp4), read};
}

}  // namespace bitlathe
