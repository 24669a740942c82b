// What shares a scale when the user does not say.
#pragma once

#include <string_view>

#include "bitlathe/tensor_meta.h"
#include "codecs/codec.h"

namespace bitlathe {

enum class WeightUse { TensorFile, Checkpoint, OnnxNode, LinearLayer, ConvolutionLayer };

/// Only a tensor file's choice depends on the shape.
Granularity default_granularity(DType dtype, WeightUse use, const Shape& shape = {});

/// Whether the type takes any granularity.
bool has_free_granularity(const Codec& codec);
/// Whether a scheme's text says what shares a scale.
bool names_granularity(std::string_view scheme);

}  // namespace bitlathe
