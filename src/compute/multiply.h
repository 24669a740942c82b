// The one product behind matrices and layers: it cuts the work up, and picks the kernels.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "bitlathe/layers.h"
#include "compute/integer_panels.h"

namespace bitlathe {

struct WeightStorage {
  static const WeightStorage& of(const PackedWeights& weights) { return *weights.storage_; }

  std::size_t inputs = 0;
  std::size_t outputs = 0;
  /// As given.
  TensorMeta meta;
  WeightLayout layout = WeightLayout::InputsByOutputs;
  /// Without panels, `matrix` is decoded a block at a time.
  std::optional<IntegerPanels> panels = {};
  TensorData matrix = {};
  WeightLayout matrix_layout = layout;
};

/// Gives rows [first, first + count) as contiguous floats: in place, or in `room`.
using RowReader = std::function<const float*(std::size_t first, std::size_t count, float* room)>;

/// Element (row, output) is at `row * stride + output`. With planes, it is at
/// `row / plane * stride + output * plane + row % plane`.
struct Destination {
  float* values;
  std::size_t stride;
  std::size_t plane = 0;
};

struct Product {
  std::size_t rows;
  const PackedWeights& weights;
  /// With an input scale for each column.
  const LayerSteps& steps;
  Destination destination;
};

void multiply(const RowReader& read, const Product& product, const Context& context);

/// [..., inputs] of any quantized or float type gives [..., outputs].
TensorData multiply(const TensorData& left, const PackedWeights& weights, const LayerSteps& steps,
                    const Context& context);

/// Whether as_slice<float>() would work.
bool is_plain_f32(const TensorData& tensor);

/// Throws TypeMismatch unless the tensor holds floats or quantized values.
void check_operand(const TensorData& tensor);

}  // namespace bitlathe
