#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "models/onnx/placement.h"
#include "models/onnx/weights.h"

namespace bitlathe::onnx {

/// By node. Layers that share their weights share the value.
using LayerWeights = std::map<std::string, std::shared_ptr<const RoundedWeights>>;
/// uint8 parameters, for each of a placement's ranged values.
using ValueParams = std::map<std::string, QuantizationParams>;

/// The quantized model. The steps of the nodes `in_float` are left out.
Model rewrite(const Model& model, const Placement& placement, const LayerWeights& weights,
              const ValueParams& params, const std::set<std::string>& in_float);

/// The least scale of each row at which a Static layer's bias fits int32, with room for the sums.
std::vector<float> least_weight_scales(std::span<const float> bias, float input_scale);

}  // namespace bitlathe::onnx
