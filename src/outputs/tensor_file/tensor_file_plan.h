// Plans for .safetensors, .npz and .npy output, and for undoing quantization.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bitlathe/commands.h"
#include "engine/overrides.h"
#include "engine/plan.h"
#include "files/tensor_file/tensor_file.h"

namespace bitlathe {

/// Whether a scheme's text says what shares a scale.
bool names_granularity(std::string_view scheme);

/// What the user asks of a tensor file, checked before any input is opened.
struct TensorRecipe {
  explicit TensorRecipe(const QuantizeFileOptions& options);

  std::string scheme;
  std::optional<Granularity> granularity;
  Overrides overrides;
};

struct TensorFilePlan {
  /// What `plan` points to: the input's tensors, or those decoded.
  std::vector<StoredTensor> sources;
  Plan plan;
  TensorFileLayout layout = {};
};

TensorFilePlan plan_quantized_tensors(const TensorFile& file, const TensorRecipe& recipe,
                                      Container container);
TensorFilePlan plan_dequantized_tensors(const TensorFile& file, Container container);

/// For `bitlathe schemes`.
Table tensor_scheme_table();

}  // namespace bitlathe
