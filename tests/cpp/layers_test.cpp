#include "bitlathe/layers.h"

#include <cmath>

#include "bitlathe/culprits.h"
#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

TEST(LayerSteps, AreThePlainFormula) {
  constexpr std::size_t kInputs = 45;
  constexpr std::size_t kOutputs = 37;
  const Floats x = weight_like(7 * kInputs, 1, 1);
  LayerSteps steps = {.input_scales = weight_like(kInputs, 2, 1),
                      .output_scales = weight_like(kOutputs, 4, 1),
                      .bias = weight_like(kOutputs, 5),
                      .lowest = -0.1F,
                      .highest = 0.5F};
  const QuantizedLinear plain(weights({kOutputs, kInputs}, 6));
  const Floats w = dequantize(plain.weight()).to_vec<float>();
  on_every_target([&] {
    for (const Activations mode : {Activations::Exact, Activations::Int8}) {
      steps.activations = mode;
      const QuantizedLinear layer = plain.with_steps(steps);
      const Floats found = layer.forward({x, {7, kInputs}}).to_vec<float>();
      for (std::size_t i = 0; i < found.size(); ++i) {
        const std::size_t output = i % kOutputs;
        float sum = 0;
        for (std::size_t k = 0; k < kInputs; ++k) {
          sum += w[output * kInputs + k] * (x[i / kOutputs * kInputs + k] * steps.input_scales[k]);
        }
        const float gain = steps.output_scales[output];
        ASSERT_NEAR(found[i], std::clamp(sum * gain + steps.bias[output], -0.1F, 0.5F),
                    (mode == Activations::Exact ? 1e-5 : 0.05) * (0.1 + std::abs(gain)));
      }
      EXPECT_TRUE(std::isnan(layer.forward({Floats(kInputs, NAN), {kInputs}}).to_vec<float>()[0]));
    }
  });
  steps.bias.pop_back();
  EXPECT_THROW(static_cast<void>(plain.with_steps(steps)), Error);
}

TEST(LayerRows, AreThoseOfTheDequantizedWeight) {
  for (const char* scheme : {"int8,channel", "uint4,group:16", "uint8", "f16", "q4_0"}) {
    const QuantizedLinear layer(weights({40, 64}, 1), {}, {Scheme::parse(scheme)});
    const Floats all = dequantize(layer.weight()).to_vec<float>();
    const Floats row = layer.rows(std::vector<std::int64_t>{33}).to_vec<float>();
    for (std::size_t i = 0; i < 64; ++i)
      ASSERT_NEAR(row[i], all[std::size_t{33} * 64 + i], 1e-6) << scheme;
  }
}

TEST(Recurrence, IsThePlainCell) {
  constexpr std::size_t kWidth = 19;
  const auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };
  for (const Recurrence::Cell cell : {Recurrence::Cell::Lstm, Recurrence::Cell::Gru}) {
    const std::size_t gates = (cell == Recurrence::Cell::Lstm ? 4 : 3) * kWidth;
    const QuantizedLinear hidden(weights({gates, kWidth}, 1), {},
                                 {.activations = Activations::Exact});
    Floats given = weight_like(2 * gates, 2, 3);
    given[0] = 1000;
    const Floats first = weight_like(2 * kWidth, 3, 1);
    Floats state = first;
    for (std::size_t step = 0; step < 2; ++step) {
      const Floats h(state.begin(), state.begin() + kWidth);
      const Floats back = hidden.forward({h, {kWidth}}).to_vec<float>();
      for (std::size_t i = 0; i < kWidth; ++i) {
        const auto gate = [&](std::size_t k, float share = 1) {
          return given[step * gates + k * kWidth + i] + share * back[k * kWidth + i];
        };
        float& memory = state[kWidth + i];
        if (cell == Recurrence::Cell::Gru) {
          state[i] = std::lerp(std::tanh(gate(2, sigmoid(gate(0)))), h[i], sigmoid(gate(1)));
          continue;
        }
        memory = sigmoid(gate(1)) * memory + sigmoid(gate(0)) * std::tanh(gate(2));
        state[i] = sigmoid(gate(3)) * std::tanh(memory);
      }
    }
    on_every_target([&] {
      const Floats found = Recurrence{cell, hidden, {1, 1}}
                               .forward({given, {2, gates}}, {first, {2, kWidth}})
                               .to_vec<float>();
      for (std::size_t i = 0; i < state.size(); ++i)
        ASSERT_NEAR(found[2 * kWidth + i], state[i], 1e-5);
    });
  }
}

TEST(Culprits, AreFoundInABoundedNumberOfTrials) {
  for (const std::size_t layers : {5, 100, 10'000}) {
    for (const bool is_diffuse : {false, true}) {
      const auto squared = [&](const CulpritTrials::Layers& chosen) {
        double sum = 0;
        for (const std::size_t i : chosen) sum += i == 3 || i + 1 == layers ? 1e6 : 1;
        return sum;
      };
      const double others = static_cast<double>(layers) - 2;
      const double allowed = is_diffuse ? std::floor(others / 2) : others;
      std::size_t trials = 0;
      const std::vector<Culprit> found = find_culprits(
          {layers, [&](const auto& quantized) { return ++trials, std::sqrt(squared(quantized)); },
           [&](const auto& spared) {
             return ++trials, 2e6 + others - squared(spared) <= allowed;
           }});
      EXPECT_EQ(static_cast<double>(found.size()), 2 + others - allowed);
      EXPECT_NEAR(found[1].error, 1000, 1);
      EXPECT_LT(trials, 150);
    }
  }
}

}  // namespace
}  // namespace bitlathe::testing
