#pragma once

#include <cstddef>

#include "compute/activation_codes.h"
#include "compute/integer_panels.h"

namespace bitlathe {

/// Whether the SIMD target in use multiplies full bytes exactly, four to a sum.
bool has_quad_products();

/// Some rows times one strip of the weights.
struct StripProduct {
  const ActivationCodes& activations;
  std::size_t first_row;
  std::size_t rows;
  const IntegerPanels& weights;
  std::size_t first_output;
  /// These two start at the first row and output, and are a whole strip wide.
  const float* bias;
  float* out;
  std::size_t out_stride;
};

void multiply_strip(const StripProduct& product);

}  // namespace bitlathe
