#pragma once

#include <span>

#include "bitlathe/hessian.h"

namespace bitlathe {

/// As `quantize` with a Hessian, where each equal share of the rows has inputs of its own. Without
/// any Hessian, it rounds plainly.
TensorData quantize_by_groups(const TensorData& matrix, const Scheme& scheme,
                              std::span<const Hessian> hessians, const Context& context);

}  // namespace bitlathe
