#pragma once

#include "files/tensor_file/tensor_file.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// .safetensors, .npz or .npy. commands/driver.h says what each step is for.
class TensorFileOutput {
 public:
  explicit TensorFileOutput(const Recipe& recipe);

  [[nodiscard]] TensorFile open(const Context& context) const;
  [[nodiscard]] PlannedFiles plan(const TensorFile& file) const;

 private:
  const Recipe& recipe_;
  std::string scheme_;
};

/// Every quantized tensor as f32. The output may be GGUF too.
PlannedFiles plan_dequantized(const TensorFile& file, const std::filesystem::path& output);

/// What the text means for a tensor of this shape.
Scheme tensor_scheme(std::string_view text, const std::optional<Granularity>& granularity,
                     const Shape& shape);

}  // namespace bitlathe
