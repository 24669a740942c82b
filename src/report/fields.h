// The fields that several commands report, so that each has one key, label and unit everywhere.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "bitlathe/error_measures.h"
#include "bitlathe/report.h"
#include "bitlathe/tensor_meta.h"

namespace bitlathe {

Field text_field(std::string key, std::string label, std::string_view text);
Field count_field(std::string key, std::string label, std::size_t count);
Field bytes_field(std::string key, std::string label, std::size_t bytes);
Field type_field(std::string key, std::string label, DType dtype);
Field shape_field(const Shape& shape);
Field bits_per_weight_field(std::size_t bytes, std::size_t weights);

/// Two sizes and their ratio: for `quantize`, and for `compare`.
Record written_sizes(std::size_t input, std::size_t output);
Record compared_sizes(std::size_t original, std::size_t quantized);

/// What the `tensors` table starts with, whatever the command and the kind of model.
Record tensor_fields(std::string_view name, const Shape& shape, DType from, DType to,
                     std::size_t bytes);

void append(Record& record, const Record& more);

/// A list in braces would copy each table twice, and one may have a row for each of many tensors.
template <class... Tables>
std::vector<Table> list_tables(Tables... tables) {
  std::vector<Table> list;
  (list.push_back(std::move(tables)), ...);
  return list;
}

/// The relative error and the signal-to-noise ratio are shown; the others are for JSON alone.
Record error_fields(const ErrorMeasures& measures);

/// Adds up tensors by type.
class TypeTotals {
 public:
  void add(DType dtype, std::size_t weights, std::size_t bytes);

  [[nodiscard]] std::size_t weights() const { return all_.weights; }
  [[nodiscard]] std::size_t bytes() const { return all_.bytes; }
  [[nodiscard]] Table table() const;

 private:
  struct Total {
    std::size_t tensors = 0;
    std::size_t weights = 0;
    std::size_t bytes = 0;
  };

  std::map<DType, Total> by_type_;
  Total all_;
};

}  // namespace bitlathe
