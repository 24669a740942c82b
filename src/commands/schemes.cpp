#include "bitlathe/commands.h"
#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "models/compressed_tensors/folder_scheme.h"
#include "models/presets.h"
#include "outputs/gguf/gguf_plan.h"
#include "outputs/tensor_file/tensor_file_output.h"
#include "report/fields.h"
#include "tensor/default_granularity.h"

namespace bitlathe {
namespace {

Table tensor_scheme_table() {
  Table table{"tensor_schemes",
              "Schemes, for --scheme and --override with .safetensors or .npz output (the tensor "
              "types above work too)",
              {}};
  for (const Codec& codec : all_codecs()) {
    if (codec.scaled == nullptr) continue;
    const Scheme scheme = tensor_scheme(codec.name, {}, {4096, 4096});
    const std::string_view sign = codec.scaled->lowest < 0 ? "symmetric" : "affine";
    table.rows.push_back(
        {text_field("name", "name", codec.name),
         count_field("code_bits", "bits per code", codec.scaled->bits),
         text_field("mapping", "mapping", codec.scaled->is_integer() ? sign : "symmetric"),
         text_field("granularity", "a scale per", scheme.granularity.name()),
         {"takes_granularity", "takes --granularity", has_free_granularity(codec)}});
  }
  return table;
}

}  // namespace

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
  Table folders{
      "folder_schemes", "Schemes, for --scheme and --override with a folder as output", {}};
  for (const NamedFolderScheme& named : folder_schemes()) {
    folders.rows.push_back({text_field("name", "name", named.name),
                            text_field("description", "description", named.description)});
  }
  return {.command = "schemes", .tables = {presets, types, tensor_scheme_table(), onnx, folders}};
}

}  // namespace bitlathe
