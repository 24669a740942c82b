// The steps of Hessian::update, for callers that have the products summed elsewhere.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bitlathe/hessian.h"

namespace bitlathe {

struct HessianAccess {
  /// Counts a batch of inputs, and appends to `kept` the rows whose products are still to be added.
  static void admit(Hessian& hessian, std::span<const float> inputs, std::vector<float>& kept);
  static void add_products(Hessian& hessian, std::span<const float> kept, const Context& context);
  /// [columns, columns], of which the lower triangle is in use.
  static std::span<float> products(Hessian& hessian) { return hessian.products_; }

  /// Adds all that `other` has seen, weighted to count as that many samples.
  static void blend(Hessian& hessian, const Hessian& other, std::size_t samples);
};

}  // namespace bitlathe
