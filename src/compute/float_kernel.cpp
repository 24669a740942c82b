#include "compute/float_kernel.h"

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/float_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "compute/unrolled-inl.h"
#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

template <std::size_t Rows>
void add_outer_tile(const BlockProduct& product, std::size_t row) {
  // Few rows need more sums under way to hide the latency of adding.
  constexpr std::size_t kVectors = Rows <= 2 && kLanes < 16 ? 4 : 2;
  const DF df;
  const float* left = product.left + row * product.left_stride;
  for (std::size_t output = 0; output < product.outputs; output += kVectors * kLanes) {
    VF sums[Rows * kVectors];
    unrolled<Rows * kVectors>([&](std::size_t i)
                                  BITLATHE_INLINE_LAMBDA { sums[i] = hn::Zero(df); });
    for (std::size_t input = 0; input < product.inputs; ++input) {
      const float* weights = product.block + input * product.outputs + output;
      unrolled<Rows * kVectors>([&](std::size_t i) BITLATHE_INLINE_LAMBDA {
        sums[i] = hn::MulAdd(hn::Set(df, left[i / kVectors * product.left_stride + input]),
                             hn::LoadU(df, weights + i % kVectors * kLanes), sums[i]);
      });
    }
    unrolled<Rows * kVectors>([&](std::size_t i) BITLATHE_INLINE_LAMBDA {
      float* out =
          product.out + (row + i / kVectors) * product.out_stride + output + i % kVectors * kLanes;
      hn::StoreU(hn::Add(sums[i], hn::LoadU(df, out)), df, out);
    });
  }
}

void add_outer_products(const BlockProduct& product) {
  for_each_row_tile<6>(product.rows, [&]<std::size_t Rows>(std::size_t row)
                                         HWY_ATTR { add_outer_tile<Rows>(product, row); });
}

template <std::size_t Rows>
void add_dot_tile(const BlockProduct& product, std::size_t row) {
  constexpr std::size_t kSums = Rows * kDotOutputs;
  const DF df;
  const std::size_t inputs = product.inputs;
  const float* left = product.left + row * product.left_stride;
  VF sums[kSums];
  unrolled<kSums>([&](std::size_t i) BITLATHE_INLINE_LAMBDA { sums[i] = hn::Zero(df); });
  const auto add = [&](auto load) BITLATHE_INLINE_LAMBDA {
    unrolled<kSums>([&](std::size_t i) BITLATHE_INLINE_LAMBDA {
      sums[i] = hn::MulAdd(load(left + i % Rows * product.left_stride),
                           load(product.block + i / Rows * inputs), sums[i]);
    });
  };
  std::size_t input = 0;
  for (; input + kLanes <= inputs; input += kLanes) {
    add([&](const float* from) BITLATHE_INLINE_LAMBDA { return hn::LoadU(df, from + input); });
  }
  if (input < inputs) {
    add([&](const float* from) HWY_ATTR { return hn::LoadN(df, from + input, inputs - input); });
  }
  unrolled<kSums>([&](std::size_t i) BITLATHE_INLINE_LAMBDA {
    product.out[(row + i % Rows) * product.out_stride + i / Rows] += hn::ReduceSum(df, sums[i]);
  });
}

void add_dot_products(const BlockProduct& product) {
  for_each_row_tile<3>(product.rows, [&]<std::size_t Rows>(std::size_t row)
                                         HWY_ATTR { add_dot_tile<Rows>(product, row); });
}

template <bool Nibbles>
void decode_lanes(const IntegerPanels& weights, std::size_t output, std::size_t begin,
                  std::size_t end, float* out) {
  constexpr std::size_t kStepInputs = Nibbles ? 8 : 4;
  const DF df;
  const DI di;
  const std::uint8_t* codes = weights.panel(output / kPanelOutputs) + output % kPanelOutputs * 4;
  for (std::size_t input = begin; input < end;) {
    const std::size_t segment = input / weights.segment_inputs;
    const std::size_t at = weights.param_at(output, segment);
    const VF scales = hn::LoadU(df, &weights.scales[at]);
    const VF offsets = weights.offsets.empty() ? hn::Zero(df) : hn::LoadU(df, &weights.offsets[at]);
    const VI zero_points = weights.zero_points.empty() ? hn::Set(di, weights.shift)
                                                       : hn::LoadU(di, &weights.zero_points[at]);
    const std::size_t stop = std::min(end, (segment + 1) * weights.segment_inputs);
    for (; input < stop; input += kStepInputs) {
      const VI quads = hn::BitCast(di, hn::Load(DB(), codes + input / kStepInputs * kStepBytes));
      unrolled<kStepInputs>([&](std::size_t i) BITLATHE_INLINE_LAMBDA {
        const int bit = static_cast<int>(i % 4 * 8 + (i & 4));
        const VI code = Nibbles ? hn::And(hn::ShiftRightSame(quads, bit), hn::Set(di, 15))
                                : hn::ShiftRight<24>(hn::ShiftLeftSame(quads, 24 - bit));
        hn::StoreU(hn::MulAdd(hn::ConvertTo(df, hn::Sub(code, zero_points)), scales, offsets), df,
                   out + (input - begin + i) * kStripOutputs);
      });
    }
  }
}

void decode_strip(const IntegerPanels& weights, std::size_t first_output, std::size_t first_input,
                  std::size_t count, float* block) {
  const auto decode = weights.nibbles ? decode_lanes<true> : decode_lanes<false>;
  for (std::size_t lane = 0; lane < kStripOutputs; lane += kLanes) {
    decode(weights, first_output + lane, first_input, first_input + count, block + lane);
  }
}

void scale_columns(const float* in, std::size_t rows, std::span<const float> scales, float* out) {
  const DF df;
  const std::size_t columns = scales.size();
  for (std::size_t row = 0; row < rows; ++row, in += columns, out += columns) {
    std::size_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      const VF scaled = hn::Mul(hn::LoadU(df, in + i), hn::LoadU(df, &scales[i]));
      hn::StoreU(scaled, df, out + i);
    }
    for (; i < columns; ++i) out[i] = in[i] * scales[i];
  }
}

void transpose(const float* in, std::size_t in_stride, std::size_t rows, std::size_t columns,
               float* out, std::size_t out_stride) {
  const hn::FixedTag<float, 4> d4;
  const auto square = [&](std::size_t row, std::size_t column) BITLATHE_INLINE_LAMBDA {
    const auto load = [&](std::size_t i) BITLATHE_INLINE_LAMBDA {
      return hn::LoadU(d4, in + (row + i) * in_stride + column);
    };
    const auto even_low = hn::InterleaveLower(d4, load(0), load(2));
    const auto even_high = hn::InterleaveUpper(d4, load(0), load(2));
    const auto odd_low = hn::InterleaveLower(d4, load(1), load(3));
    const auto odd_high = hn::InterleaveUpper(d4, load(1), load(3));
    float* to = out + column * out_stride + row;
    hn::StoreU(hn::InterleaveLower(d4, even_low, odd_low), d4, to);
    hn::StoreU(hn::InterleaveUpper(d4, even_low, odd_low), d4, to + out_stride);
    hn::StoreU(hn::InterleaveLower(d4, even_high, odd_high), d4, to + 2 * out_stride);
    hn::StoreU(hn::InterleaveUpper(d4, even_high, odd_high), d4, to + 3 * out_stride);
  };
  if (rows < 4 || columns < 4) {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t i = 0; i < columns; ++i) out[i * out_stride + row] = in[row * in_stride + i];
    }
    return;
  }
  // Bands of 16 rows fill whole cache lines of the result. The last squares overlap.
  for (std::size_t band = 0; band < rows; band += 16) {
    for (std::size_t column = 0; column < columns; column += 4) {
      for (std::size_t row = band; row < std::min(rows, band + 16); row += 4) {
        square(std::min(row, rows - 4), std::min(column, columns - 4));
      }
    }
  }
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(add_outer_products);
HWY_EXPORT(add_dot_products);
HWY_EXPORT(decode_strip);
HWY_EXPORT(scale_columns);
HWY_EXPORT(transpose);

void scale_columns(const float* in, std::size_t rows, std::span<const float> scales, float* out) {
  HWY_DYNAMIC_DISPATCH(scale_columns)(in, rows, scales, out);
}

void add_outer_products(const BlockProduct& product) {
  HWY_DYNAMIC_DISPATCH(add_outer_products)(product);
}

void add_dot_products(const BlockProduct& product) {
  HWY_DYNAMIC_DISPATCH(add_dot_products)(product);
}

void decode_strip(const IntegerPanels& weights, std::size_t first_output, std::size_t first_input,
                  std::size_t count, float* block) {
  HWY_DYNAMIC_DISPATCH(decode_strip)(weights, first_output, first_input, count, block);
}

void transpose(const float* in, std::size_t in_stride, std::size_t rows, std::size_t columns,
               float* out, std::size_t out_stride) {
  HWY_DYNAMIC_DISPATCH(transpose)(in, in_stride, rows, columns, out, out_stride);
}

}  // namespace bitlathe
#endif
