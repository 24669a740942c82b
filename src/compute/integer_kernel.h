#pragma once

#include <array>
#include <cstddef>

#include "bitlathe/layers.h"
#include "compute/activation_codes.h"
#include "compute/integer_panels.h"

namespace bitlathe {

/// Whether the SIMD target in use multiplies full bytes exactly, four to a sum.
bool has_quad_products();

/// What becomes of a strip's sums while they are in registers.
struct StripEnding {
  StripEnding(const LayerSteps& steps, std::size_t first_output, std::size_t outputs);

  std::array<float, kStripOutputs> bias = {};
  /// Without scales or a clamp, the sums start from the bias and nothing follows.
  bool is_plain;
  std::array<float, kStripOutputs> scales = {};
  float lowest;
  float highest;
};

/// Some rows times one strip of the weights.
struct StripProduct {
  const ActivationCodes& activations;
  std::size_t first_row;
  std::size_t rows;
  const IntegerPanels& weights;
  std::size_t first_output;
  const StripEnding& ending;
  /// It starts at the first row and output, and is a whole strip wide.
  float* out;
  std::size_t out_stride;
};

void multiply_strip(const StripProduct& product);

}  // namespace bitlathe
