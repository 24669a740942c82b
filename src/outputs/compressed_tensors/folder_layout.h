// The tensors that stand for a quantized weight [outputs, inputs], after its own name:
//
//   (nothing)      I8 or FP8 codes; or else
//   _packed        I32 words of 4- or 8-bit codes plus half their range, or bytes of two FP4 codes
//   _shape         with such words, I64 [2]
//   _scale         [outputs, groups] in the model's type; for NVFP4 in FP8, for MXFP4 as exponents
//   _zero_point    I32 [outputs / 8, groups]: like the codes, but packed down the outputs
//   _global_scale  F32 [1], which NVFP4's scales are divided by
//
// NVFP4 inputs have a divisor too, which is the module's input_global_scale.
#pragma once

#include <map>
#include <string>

#include "outputs/compressed_tensors/folder_plan.h"

namespace bitlathe {

/// Of all those.
std::size_t packed_bytes(const FolderJob& job, std::size_t tensor,
                         const std::optional<FolderScheme>& scheme);

/// Settles the shards, and where everything goes. `largest_inputs` is by tensor, for NVFP4 inputs.
/// Gives the text of the shards' index, or nothing if there is only one.
std::string lay_out_folder(const FolderJob& job, const std::map<std::size_t, float>& largest_inputs,
                           Plan& plan);

}  // namespace bitlathe
