// A tile of a few rows by a few vectors of outputs keeps its sums in registers. Each step
// multiplies four activations of a row, repeated in every lane, by four weights of each output.
//
// With VNNI or Arm's dot product that is one instruction. Other x86 CPUs multiply bytes only in
// pairs, into saturating 16-bit sums. There activations have at most 7 bits, so a pair always fits,
// and the sums stay in 16 bits for as long as the weights prove that they can
// (IntegerPanels::runs). That takes little over half the multiplications of widening every pair.
// Activations of 8 bits go through as two rows of 4 bits, for which the runs are far longer.
#include "compute/integer_kernel.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/integer_kernel.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "compute/unrolled-inl.h"
#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

using DSigned = hn::ScalableTag<std::int8_t>;

// SSE2 has neither instruction, and emulating the quads lets any x86 CPU test that path.
constexpr bool kQuads = HWY_TARGET != HWY_AVX2 && HWY_TARGET != HWY_AVX3;
// Runs differ between panels, so a tile of pairs is one panel wide.
constexpr std::size_t kTileOutputs = kQuads && kLanes == 16 ? kStripOutputs : kPanelOutputs;
constexpr std::size_t kVectors = kTileOutputs / kLanes;
template <bool Nibbles>
constexpr std::size_t kTileRows = HWY_TARGET == HWY_SSE2 ? 2 : (Nibbles && kLanes < 16 ? 4 : 6);

/// Given hn::Add, GCC moves each of a full tile's sums to another register and back in every step.
[[maybe_unused]] HWY_INLINE VS add_in_place(VS sum, VS more) {
#if HWY_TARGET == HWY_AVX2
  asm("vpaddw %1, %0, %0" : "+x"(sum.raw) : "x"(more.raw));
  return sum;
#else
  return hn::Add(sum, more);
#endif
}

/// Where a tile has got to.
struct Cursor {
  const std::uint8_t* activations;
  std::size_t stride;
  const std::uint8_t* weights;
  std::size_t panel_bytes;
  const std::uint8_t* runs;
  /// What to fetch for the next panel meanwhile.
  const std::uint8_t* ahead;
  const std::uint8_t* ahead_end;
};

template <bool Nibbles>
HWY_INLINE VB weights_at(const Cursor& at, std::size_t vector, std::size_t half) {
  const std::size_t output = vector * kLanes;
  const VB bytes = hn::Load(
      DB(), at.weights + output / kPanelOutputs * at.panel_bytes + output % kPanelOutputs * 4);
  if constexpr (!Nibbles) return bytes;
  const VB shifted = hn::BitCast(DB(), hn::ShiftRight<4>(hn::BitCast(DS(), bytes)));
  return hn::And(half == 0 ? bytes : shifted, hn::Set(DB(), 15));
}

/// Calls `multiply(sum, unsigned bytes, signed bytes, half)` for the whole tile, and moves on.
template <bool Nibbles, std::size_t Rows, class Sum, class Multiply>
HWY_INLINE void step(Cursor& at, Sum (&sums)[Rows][kVectors], Multiply multiply) {
  unrolled<Nibbles ? 2 : 1>([&](std::size_t half) BITLATHE_INLINE_LAMBDA {
    VB weights[kVectors];
    unrolled<kVectors>([&](std::size_t v) BITLATHE_INLINE_LAMBDA {
      weights[v] = weights_at<Nibbles>(at, v, half);
    });
    unrolled<Rows>([&](std::size_t row) BITLATHE_INLINE_LAMBDA {
      std::int32_t four = 0;
      std::memcpy(&four, at.activations + row * at.stride + 4 * half, 4);
      const VB quad = hn::BitCast(DB(), hn::Set(DI(), four));
      unrolled<kVectors>([&](std::size_t v) BITLATHE_INLINE_LAMBDA {
        sums[row][v] = multiply(sums[row][v], Nibbles ? weights[v] : quad,
                                hn::BitCast(DSigned(), Nibbles ? quad : weights[v]), half);
      });
    });
  });
  at.activations += Nibbles ? 8 : 4;
  at.weights += kStepBytes;
}

template <std::size_t Rows, class Visit>
HWY_INLINE void for_each_sum(Visit visit) {
  unrolled<Rows * kVectors>([&](std::size_t i)
                                BITLATHE_INLINE_LAMBDA { visit(i / kVectors, i % kVectors); });
}

/// Adds the products of `steps` steps to `totals`.
template <bool Nibbles, std::size_t Rows>
HWY_INLINE void add_run(Cursor& at, std::size_t steps, VI (&totals)[Rows][kVectors]) {
  if constexpr (kQuads) {
    for (; steps != 0; --steps) {
      step<Nibbles>(at, totals, [](VI sum, VB u, auto s, std::size_t) BITLATHE_INLINE_LAMBDA {
        return hn::SumOfMulQuadAccumulate(DI(), u, s, sum);
      });
    }
  } else {
    const auto add = [](VS sum, VB u, auto s, std::size_t) BITLATHE_INLINE_LAMBDA {
      return add_in_place(sum, hn::SatWidenMulPairwiseAdd(DS(), u, s));
    };
    VS sums[Rows][kVectors] = {};
    step<Nibbles>(at, sums, [&](VS sum, VB u, auto s, std::size_t half) BITLATHE_INLINE_LAMBDA {
      return half == 0 ? hn::SatWidenMulPairwiseAdd(DS(), u, s) : add(sum, u, s, half);
    });
    while (--steps != 0) step<Nibbles>(at, sums, add);
    for_each_sum<Rows>([&](std::size_t row, std::size_t v) BITLATHE_INLINE_LAMBDA {
      const VI wide = hn::WidenMulPairwiseAdd(DI(), sums[row][v], hn::Set(DS(), 1));
      totals[row][v] = hn::Add(totals[row][v], wide);
    });
  }
}

/// Not inlined, so that `totals` stays in memory and leaves the registers to the 16-bit sums.
template <std::size_t Rows>
HWY_NOINLINE void add_runs(Cursor& cursor, std::size_t steps, VI (&totals)[Rows][kVectors]) {
  Cursor at = cursor;
  while (steps != 0) {
    const std::size_t length = *at.runs++;
    steps -= length;
    if (at.ahead < at.ahead_end) {
      hwy::Prefetch(at.ahead);
      hwy::Prefetch(at.ahead + kStepBytes);
      at.ahead += 2 * kStepBytes;
    }
    add_run<false>(at, length, totals);
  }
  cursor = at;
}

template <bool Nibbles, std::size_t Rows>
HWY_INLINE void sum_segment(Cursor& at, std::size_t steps, VI (&totals)[Rows][kVectors]) {
  for_each_sum<Rows>([&](std::size_t row, std::size_t v)
                         BITLATHE_INLINE_LAMBDA { totals[row][v] = hn::Zero(DI()); });
  if constexpr (kQuads) {
    add_run<Nibbles>(at, steps, totals);
  } else if constexpr (Nibbles) {
    // 4 steps of 4 products of 15 * 128 fit 16 bits.
    for (; steps >= 4; steps -= 4) add_run<true>(at, 4, totals);
    if (steps != 0) add_run<true>(at, steps, totals);
  } else {
    add_runs<Rows>(at, steps, totals);
  }
}

/// Adds a segment's share to a row's results. The zero points come off in integers, which is exact:
/// sum (a - za)(w - zw) = sum a w - za sum (w - zw) - zw sum a.
HWY_INLINE void add_scaled(const IntegerPanels& weights, std::size_t at, const SegmentParams& row,
                           VI (&sums)[kVectors], VF (&results)[kVectors]) {
  const DF df;
  const DI di;
  const auto each = [&](auto visit) BITLATHE_INLINE_LAMBDA {
    unrolled<kVectors>([&](std::size_t v) BITLATHE_INLINE_LAMBDA { visit(v, at + v * kLanes); });
  };
  if (!weights.zero_points.empty()) {
    each([&](std::size_t v, std::size_t i) BITLATHE_INLINE_LAMBDA {
      const VI zero_points = hn::LoadU(di, &weights.zero_points[i]);
      sums[v] = hn::Sub(sums[v], hn::Mul(zero_points, hn::Set(di, row.code_sum)));
    });
  } else if (weights.shift != 0) {
    each([&](std::size_t v, std::size_t) BITLATHE_INLINE_LAMBDA {
      sums[v] = hn::Sub(sums[v], hn::Set(di, weights.shift * row.code_sum));
    });
  }
  if (row.zero_point != 0) {
    each([&](std::size_t v, std::size_t i) BITLATHE_INLINE_LAMBDA {
      const VI weight_sums = hn::LoadU(di, &weights.sums[i]);
      sums[v] = hn::Sub(sums[v], hn::Mul(weight_sums, hn::Set(di, row.zero_point)));
    });
  }
  each([&](std::size_t v, std::size_t i) BITLATHE_INLINE_LAMBDA {
    const VF scaled = hn::Mul(hn::ConvertTo(df, sums[v]), hn::LoadU(df, &weights.scales[i]));
    results[v] = hn::MulAdd(scaled, hn::Set(df, row.scale), results[v]);
  });
  if (row.offset != 0) {
    each([&](std::size_t v, std::size_t i) BITLATHE_INLINE_LAMBDA {
      const VF weight_sums = hn::Mul(hn::ConvertTo(df, hn::LoadU(di, &weights.sums[i])),
                                     hn::LoadU(df, &weights.scales[i]));
      results[v] = hn::MulAdd(weight_sums, hn::Set(df, row.offset), results[v]);
    });
  }
  if (!weights.offsets.empty()) {
    each([&](std::size_t v, std::size_t i) BITLATHE_INLINE_LAMBDA {
      const VF offsets = hn::LoadU(df, &weights.offsets[i]);
      results[v] = hn::MulAdd(offsets, hn::Set(df, row.value_sum), results[v]);
    });
  }
}

/// `row` and `output` count from the product's first. Gives how far the fetching has come.
template <bool Nibbles, std::size_t Rows, std::size_t Parts>
HWY_NOINLINE const std::uint8_t* multiply_tile(const StripProduct& product, std::size_t row,
                                               std::size_t output, Cursor at) {
  const IntegerPanels& weights = product.weights;
  const std::size_t segments = weights.segments;
  const std::size_t segment_steps = weights.segment_inputs / (Nibbles ? 8 : 4);
  const SegmentParams* params = product.activations.params(product.first_row + row);
  const std::size_t first_param = weights.param_at(product.first_output + output, 0);
  at.activations = product.activations.codes(product.first_row + row);

  const StripEnding& ending = product.ending;
  VF results[Rows][kVectors];
  for_each_sum<Rows>([&](std::size_t r, std::size_t v) BITLATHE_INLINE_LAMBDA {
    results[r][v] =
        ending.is_plain ? hn::LoadU(DF(), &ending.bias[output + v * kLanes]) : hn::Zero(DF());
  });
  for (std::size_t segment = 0; segment < segments; ++segment) {
    VI totals[Rows * Parts][kVectors];
    const std::size_t steps = std::min(segment_steps, weights.steps - segment * segment_steps);
    sum_segment<Nibbles, Rows * Parts>(at, steps, totals);
    unrolled<Rows>([&](std::size_t r) BITLATHE_INLINE_LAMBDA {
      VI sums[kVectors];
      unrolled<kVectors>([&](std::size_t v) BITLATHE_INLINE_LAMBDA {
        sums[v] = totals[r * Parts][v];
        if constexpr (Parts == 2)
          sums[v] = hn::Add(hn::ShiftLeft<4>(sums[v]), totals[2 * r + 1][v]);
      });
      add_scaled(weights, first_param + segment * kStripOutputs, params[r * segments + segment],
                 sums, results[r]);
    });
  }
  if (!ending.is_plain) {
    const VF lowest = hn::Set(DF(), ending.lowest);
    const VF highest = hn::Set(DF(), ending.highest);
    for_each_sum<Rows>([&](std::size_t r, std::size_t v) BITLATHE_INLINE_LAMBDA {
      const VF value =
          hn::MulAdd(results[r][v], hn::LoadU(DF(), &ending.scales[output + v * kLanes]),
                     hn::LoadU(DF(), &ending.bias[output + v * kLanes]));
      // NaN has every bit of the comparison set, and so stays NaN.
      results[r][v] =
          hn::Or(hn::Min(hn::Max(value, lowest), highest), hn::VecFromMask(DF(), hn::IsNaN(value)));
    });
  }
  float* const out = product.out + row * product.out_stride + output;
  const std::size_t stride = product.out_stride;
  for_each_sum<Rows>([&](std::size_t r, std::size_t v) BITLATHE_INLINE_LAMBDA {
    hn::StoreU(results[r][v], DF(), out + r * stride + v * kLanes);
  });
  return at.ahead;
}

template <bool Nibbles, std::size_t Parts>
void multiply_panels(const StripProduct& product) {
  constexpr auto kRuns =
      Parts == 2 ? &IntegerPanels::Runs::four_bits : &IntegerPanels::Runs::seven_bits;
  const IntegerPanels& weights = product.weights;
  const std::size_t panel_bytes = weights.panel_bytes();
  for (std::size_t output = 0; output < kStripOutputs; output += kTileOutputs) {
    if (product.first_output + output >= weights.outputs) break;
    const std::size_t panel = (product.first_output + output) / kPanelOutputs;
    const std::uint8_t* const codes = weights.panel(panel);
    const bool is_last = (panel + 1) * kPanelOutputs >= weights.outputs;
    Cursor at{
        .activations = nullptr,
        .stride = product.activations.stride(),
        .weights = codes,
        .panel_bytes = panel_bytes,
        .runs = Nibbles ? nullptr : (weights.runs[panel].*kRuns).data(),
        .ahead = codes + panel_bytes,
        .ahead_end = is_last || product.rows == 1 ? codes : codes + 2 * panel_bytes - kStepBytes};
    for_each_row_tile<kTileRows<Nibbles> / Parts>(
        product.rows, [&]<std::size_t Rows>(std::size_t row) HWY_ATTR {
          at.ahead = multiply_tile<Nibbles, Rows, Parts>(product, row, output, at);
        });
  }
}

void multiply_strip(const StripProduct& product) {
  if (product.weights.nibbles) {
    multiply_panels<true, 1>(product);
  } else if (product.activations.parts() == 1) {
    multiply_panels<false, 1>(product);
  } else if constexpr (!kQuads) {
    multiply_panels<false, 2>(product);
  }
}

bool has_quad_products() { return kQuads; }

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(multiply_strip);
HWY_EXPORT(has_quad_products);

StripEnding::StripEnding(const LayerSteps& steps, std::size_t first_output, std::size_t outputs)
    : is_plain(steps.output_scales.empty() && steps.lowest == -INFINITY &&
               steps.highest == INFINITY),
      lowest(steps.lowest),
      highest(steps.highest) {
  scales.fill(1);
  if (!steps.bias.empty()) std::copy_n(&steps.bias[first_output], outputs, bias.begin());
  if (!steps.output_scales.empty())
    std::copy_n(&steps.output_scales[first_output], outputs, scales.begin());
}

void multiply_strip(const StripProduct& product) { HWY_DYNAMIC_DISPATCH(multiply_strip)(product); }
bool has_quad_products() { return HWY_DYNAMIC_DISPATCH(has_quad_products)(); }

}  // namespace bitlathe
#endif
