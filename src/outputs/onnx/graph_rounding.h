// The ways to quantize an ONNX model that are tried: each range method for the activations, and
// the weights with and without error feedback.
#pragma once

#include <array>
#include <set>

#include "calibrate/onnx/observe.h"
#include "models/onnx/rewrite.h"

namespace bitlathe::onnx {

/// A signal-to-noise ratio of 20 dB.
inline constexpr double kUsualErrorLimit = 0.1;

struct GraphRecipe {
  std::string scheme;
  Form form = Form::Static;
  std::size_t block_size = 0;
  /// Those to choose from. The first serves if nothing can be measured.
  std::vector<RangeMethod> methods;
  double error_limit;
};

struct Variant {
  std::size_t method = 0;
  bool feedback = false;
  std::set<std::string> in_float = {};

  auto operator<=>(const Variant&) const = default;
};

struct Variants {
  /// For each of the recipe's methods.
  std::vector<ValueParams> params = {};
  /// Without error feedback, and with it.
  std::array<LayerWeights, 2> weights = {};
  bool can_feed_back = false;

  [[nodiscard]] Model build(const Model& model, const Placement& placement,
                            const Variant& variant) const {
    return rewrite(model, placement, weights[variant.feedback ? 1 : 0], params[variant.method],
                   variant.in_float);
  }
};

Variants make_variants(const Model& model, const Placement& placement, const GraphRecipe& recipe,
                       const Observations& observations, const Context& context);

}  // namespace bitlathe::onnx
