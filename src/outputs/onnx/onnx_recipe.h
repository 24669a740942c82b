#pragma once

#include <string>
#include <vector>

#include "bitlathe/calibration.h"
#include "bitlathe/commands.h"
#include "engine/overrides.h"
#include "models/onnx/placement.h"

namespace bitlathe::onnx {

/// What the options of `quantize` ask of an ONNX model.
struct Recipe {
  /// Throws for options that make no sense, before anything is read.
  explicit Recipe(const QuantizeFileOptions& options);

  std::string scheme;
  Form form = Form::Static;
  std::size_t block_size = 32;
  /// Those to choose from. The first serves if nothing can be measured.
  std::vector<RangeMethod> methods;
  double error_limit;
  Overrides overrides;
};

}  // namespace bitlathe::onnx
