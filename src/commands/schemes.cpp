#include "bitlathe/commands.h"
#include "codecs/codec.h"
#include "models/presets.h"
#include "outputs/gguf/gguf_plan.h"
#include "outputs/tensor_file/tensor_file_plan.h"
#include "report/fields.h"

namespace bitlathe {

Report list_schemes() {
  Table presets{"presets", "Presets, for --scheme with GGUF output", {}};
  for (const Preset& preset : all_presets()) {
    presets.rows.push_back({text_field("name", "name", preset.name),
                            type_field("base_type", "mostly", preset.base),
                            {"needs_imatrix", "", preset.needs_importance},
                            text_field("description", "description", preset.description)});
  }
  Table types{"gguf_types", "Tensor types, for --override with GGUF output", {}};
  for (const Codec& codec : all_codecs()) {
    if (!is_gguf_weight_type(codec)) continue;
    types.rows.push_back(
        {text_field("name", "name", codec.name),
         bits_per_weight_field(codec.block_bytes, codec.block_values),
         count_field("block_values", "rows are multiples of", codec.block_values)});
  }
  Table onnx{"onnx_schemes", "Schemes, for --scheme with ONNX output", {}};
  for (const auto& [name, description] :
       {std::pair("int8", "static with --calibration, otherwise dynamic"),
        std::pair("int4", "weights in blocks"), std::pair("f16", "weights and activations")}) {
    onnx.rows.push_back(
        {text_field("name", "name", name), text_field("description", "description", description)});
  }
  return {.command = "schemes", .tables = {presets, types, tensor_scheme_table(), onnx}};
}

}  // namespace bitlathe
