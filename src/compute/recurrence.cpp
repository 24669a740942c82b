#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "bitlathe/layers.h"
#include "bitlathe/quantize.h"
#include "compute/multiply.h"
#include "compute/reused_memory.h"
#include "core/fail.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/recurrence.cpp"
#include <hwy/foreach_target.h>
// After the one above.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

HWY_INLINE VF sigmoid(VF x) {
  const DF df;
  const VF one = hn::Set(df, 1);
  const VF power = hn::Exp(df, hn::Clamp(hn::Neg(x), hn::Set(df, -80), hn::Set(df, 80)));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Div(one, hn::Add(one, power)));
}

HWY_INLINE VF hyperbolic_tangent(VF x) {
  return hn::MulSub(sigmoid(hn::Add(x, x)), hn::Set(DF(), 2), hn::Set(DF(), 1));
}

/// One sequence, one step on. `given` and `fed_back` are the shares of the input and of the hidden
/// state in each gate. A GRU has no `cells`.
void step_cell(const float* given, const float* fed_back, std::size_t width, float* hidden,
               float* cells) {
  for (std::size_t i = 0; i < width; i += kLanes) {
    const std::size_t count = std::min(kLanes, width - i);
    const auto load = [&](const float* from) HWY_ATTR {
      return count == kLanes ? hn::LoadU(DF(), from + i) : hn::LoadN(DF(), from + i, count);
    };
    const auto store = [&](VF values, float* to) HWY_ATTR {
      count == kLanes ? hn::StoreU(values, DF(), to + i) : hn::StoreN(values, DF(), to + i, count);
    };
    const auto gate = [&](std::size_t index) HWY_ATTR {
      return hn::Add(load(given + index * width), load(fed_back + index * width));
    };
    if (cells != nullptr) {
      const VF cell = hn::MulAdd(sigmoid(gate(0)), hyperbolic_tangent(gate(2)),
                                 hn::Mul(sigmoid(gate(1)), load(cells)));
      store(cell, cells);
      store(hn::Mul(sigmoid(gate(3)), hyperbolic_tangent(cell)), hidden);
    } else {
      const VF fresh = hyperbolic_tangent(
          hn::MulAdd(sigmoid(gate(0)), load(fed_back + 2 * width), load(given + 2 * width)));
      store(hn::MulAdd(sigmoid(gate(1)), hn::Sub(load(hidden), fresh), fresh), hidden);
    }
  }
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(step_cell);

TensorData Recurrence::forward(const TensorData& gates, const TensorData& state,
                               const Context& context) const {
  const std::size_t rows = std::reduce(batch_sizes.begin(), batch_sizes.end());
  const std::size_t sequences = state.shape().size() == 2 ? state.shape()[0] / 2 : 0;
  const std::size_t width = state.meta().row_length();
  const std::size_t gate_width = (cell == Cell::Lstm ? 4 : 3) * width;
  if (state.shape() != Shape{2 * sequences, width} || gates.shape() != Shape{rows, gate_width} ||
      !std::ranges::is_sorted(batch_sizes, std::greater()) ||
      (!batch_sizes.empty() && batch_sizes.front() > sequences)) {
    fail(ErrorCode::ShapeMismatch, "gates {} and a state {} do not suit {} steps of {} rows in all",
         gates.shape(), state.shape(), batch_sizes.size(), rows);
  }
  const TensorData floats =
      is_plain_f32(gates) ? gates.view(gates.meta()) : dequantize(gates, context);
  TensorData result = reused_tensor({rows + 2 * sequences, width}, DType::F32);
  const std::span<float> out = result.as_mut_slice<float>();
  const std::span<float> current = out.subspan(rows * width);
  dequantize_into(state, current, context);

  for (std::size_t step = 0, done = 0; step < batch_sizes.size(); ++step) {
    const std::size_t count = batch_sizes[backwards ? batch_sizes.size() - 1 - step : step];
    const std::size_t first = backwards ? rows - done - count : done;
    const std::span<const float> active = current.first(count * width);
    const TensorData fed_back = hidden.forward(TensorData::borrow(active, {count, width}), context);
    if (fed_back.shape()[1] != gate_width) {
      fail(ErrorCode::ShapeMismatch, "a state {} wide needs {} gates, and its layer gives {}",
           width, gate_width, fed_back.shape()[1]);
    }
    for (std::size_t i = 0; i < count; ++i) {
      float* cells = cell == Cell::Lstm ? current.data() + (sequences + i) * width : nullptr;
      HWY_DYNAMIC_DISPATCH(step_cell)
      (floats.as_slice<float>().data() + (first + i) * gate_width,
       fed_back.as_slice<float>().data() + i * gate_width, width, current.data() + i * width,
       cells);
    }
    std::ranges::copy(active, out.data() + first * width);
    done += count;
  }
  return result;
}

}  // namespace bitlathe
#endif
