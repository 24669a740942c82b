#include "bitlathe/commands.h"
#include "models/open_model.h"
#include "pipeline/fields.h"

namespace bitlathe {

Report inspect_file(const std::string& input, const Context& context) {
  const GgufModel model = open_language_model(input, context);

  Table metadata{"metadata", "Metadata", {}};
  for (const GgufEntry& entry : model.metadata.entries()) {
    metadata.rows.push_back({text_field("key", "key", entry.key),
                             text_field("type", "type", entry.type_name()),
                             text_field("value", "value", entry.summary())});
  }
  TypeTotals totals;
  Table tensors{"tensors", "Tensors", {}};
  for (const StoredTensor& tensor : model.tensors) {
    const TensorMeta& meta = tensor.meta;
    totals.add(meta.dtype(), meta.numel(), meta.byte_size());
    tensors.rows.push_back({text_field("name", "tensor", tensor.name), shape_field(meta.shape()),
                            type_field("type", "type", meta.dtype()),
                            bytes_field("bytes", "size", meta.byte_size())});
  }
  return {.command = "inspect",
          .summary = {text_field("input", "input", input),
                      text_field("architecture", "architecture",
                                 model.metadata.text("general.architecture").value_or("")),
                      count_field("weights", "weights", totals.weights()),
                      bytes_field("input_bytes", "size", total_size(model.files)),
                      bits_per_weight_field(totals.bytes(), totals.weights())},
          .tables = {metadata, tensors, totals.table()},
          .warnings = model.warnings};
}

}  // namespace bitlathe
