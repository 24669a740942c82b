#include <algorithm>

#include "bitlathe/commands.h"
#include "commands/onnx/graph_commands.h"
#include "files/io/paths.h"
#include "files/tensor_file/tensor_file.h"
#include "models/open_tensors.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

Record metadata_record(std::string_view key, std::string_view type, std::string_view value) {
  return {text_field("key", "key", key), text_field("type", "type", type),
          text_field("value", "value", value)};
}

}  // namespace

Report inspect_file(const std::string& input, const Context& context) {
  if (has_ending(input, ".onnx")) return onnx::inspect_model(input, context);
  const std::filesystem::path path = resolve_input(input, context);
  TensorFile file = {container_of(path)};
  Table metadata{"metadata", "Metadata", {}};
  std::vector<std::string> warnings;
  Field architecture = {"architecture", "", {}};
  if (file.container == Container::Gguf) {
    GgufModel model = read_gguf(path);
    for (const GgufEntry& entry : model.metadata.entries()) {
      metadata.rows.push_back(metadata_record(entry.key, entry.type_name(), entry.summary()));
    }
    architecture = text_field("architecture", "architecture",
                              model.metadata.text("general.architecture").value_or(""));
    file.tensors = std::move(model.tensors);
    file.files = std::move(model.files);
  } else {
    file = read_tensor_file(path);
    try {
      unpack_checkpoint(file);
    } catch (const Error& error) {
      warnings.push_back(std::string("the arrays are listed as they are stored: ") + error.what());
    }
    for (const auto& [key, value] : file.metadata) {
      constexpr std::size_t kShown = 200;
      metadata.rows.push_back(metadata_record(
          key, "string", value.size() > kShown ? value.substr(0, kShown) + "..." : value));
    }
  }

  const bool has_scales = std::ranges::any_of(
      file.tensors, [](const StoredTensor& tensor) { return tensor.params != nullptr; });
  TypeTotals totals;
  Table tensors{"tensors", "Tensors", {}};
  for (const StoredTensor& tensor : file.tensors) {
    const TensorMeta& meta = tensor.meta;
    totals.add(stored_type(tensor), meta.numel(), stored_size(tensor));
    tensors.rows.push_back({text_field("name", "tensor", tensor.name), shape_field(meta.shape()),
                            type_field("type", "type", stored_type(tensor)),
                            bytes_field("bytes", "size", stored_size(tensor))});
    if (!has_scales) continue;
    Field& granularity = tensors.rows.back().emplace_back(Field{"granularity", "a scale per", {}});
    if (tensor.params) granularity.value = tensor.params->granularity.name();
  }
  return {.command = "inspect",
          .summary = {text_field("input", "input", input),
                      text_field("format", "format", container_name(file.container)), architecture,
                      count_field("weights", "weights", totals.weights()),
                      bytes_field("input_bytes", "size", total_size(file.files)),
                      bits_per_weight_field(totals.bytes(), totals.weights())},
          .tables = list_tables(std::move(metadata), std::move(tensors), totals.table()),
          .warnings = warnings};
}

}  // namespace bitlathe
