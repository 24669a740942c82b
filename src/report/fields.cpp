#include "report/fields.h"

#include <utility>

#include "core/sizes.h"

namespace bitlathe {
namespace {

Field compression_field(std::size_t before, std::size_t after) {
  return {"compression", "times smaller", static_cast<double>(before) / static_cast<double>(after)};
}

}  // namespace

Field text_field(std::string key, std::string label, std::string_view text) {
  return {std::move(key), std::move(label), std::string(text)};
}

Field count_field(std::string key, std::string label, std::size_t count) {
  return {std::move(key), std::move(label), static_cast<std::int64_t>(count), Unit::Count};
}

Field bytes_field(std::string key, std::string label, std::size_t bytes) {
  return {std::move(key), std::move(label), static_cast<std::int64_t>(bytes), Unit::Bytes};
}

Field type_field(std::string key, std::string label, DType dtype) {
  return text_field(std::move(key), std::move(label), dtype_name(dtype));
}

Field shape_field(const Shape& shape) {
  return {"shape", "shape", std::vector<std::int64_t>(shape.begin(), shape.end())};
}

Field bits_per_weight_field(std::size_t bytes, std::size_t weights) {
  Field field{"bits_per_weight", "bits per weight", {}};
  if (weights != 0) field.value = 8 * static_cast<double>(bytes) / static_cast<double>(weights);
  return field;
}

Record written_sizes(std::size_t input, std::size_t output) {
  return {bytes_field("input_bytes", "input size", input),
          bytes_field("output_bytes", "output size", output), compression_field(input, output)};
}

Record compared_sizes(std::size_t original, std::size_t quantized) {
  return {bytes_field("original_bytes", "original size", original),
          bytes_field("quantized_bytes", "quantized size", quantized),
          compression_field(original, quantized)};
}

Record tensor_fields(std::string_view name, const Shape& shape, DType from, DType to,
                     std::size_t bytes) {
  Field bits = bits_per_weight_field(bytes, saturating_product(shape));
  bits.label = "bits";
  return {text_field("name", "tensor", name),      shape_field(shape),
          type_field("source_type", "from", from), type_field("type", "to", to),
          bytes_field("bytes", "size", bytes),     bits};
}

void append(Record& record, const Record& more) {
  record.reserve(record.size() + more.size());
  record.insert(record.end(), more.begin(), more.end());
}

Record error_fields(const ErrorMeasures& measures) {
  return {{"relative_rmse", "weight error", measures.relative_rmse(), Unit::Share},
          {"snr_db", "signal to noise", measures.snr_db(), Unit::Decibels},
          {"rmse", "", measures.rmse()},
          {"max_error", "", measures.max_error()},
          {"l1_loss", "", measures.l1_loss()},
          {"cosine", "", measures.cosine()},
          {"share_clipped", "", measures.share_clipped(), Unit::Share}};
}

void TypeTotals::add(DType dtype, std::size_t weights, std::size_t bytes) {
  for (Total* total : {&by_type_[dtype], &all_}) {
    total->tensors += 1;
    total->weights += weights;
    total->bytes += bytes;
  }
}

Table TypeTotals::table() const {
  Table table{"types", "Types", {}};
  for (const auto& [dtype, total] : by_type_) {
    table.rows.push_back({type_field("type", "type", dtype),
                          count_field("tensors", "tensors", total.tensors),
                          count_field("weights", "weights", total.weights),
                          bytes_field("bytes", "size", total.bytes),
                          bits_per_weight_field(total.bytes, total.weights)});
  }
  return table;
}

}  // namespace bitlathe
