#include "bitlathe/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace bitlathe {
namespace {

using OrderedJson = nlohmann::ordered_json;

void add_fields(const Record& record, OrderedJson& object) {
  for (const Field& field : record) {
    object[field.key] = std::visit(
        []<class Value>(const Value& value) {
          if constexpr (std::is_same_v<Value, std::monostate>) {
            return OrderedJson();
          } else {
            return OrderedJson(value);
          }
        },
        field.value);
  }
}

}  // namespace

const Field::Value& Report::at(std::string_view key) const {
  const auto field = std::ranges::find(summary, key, &Field::key);
  if (field == summary.end())
    fail(ErrorCode::InvalidArgument, "the report of {} has no \"{}\"", command, key);
  return field->value;
}

std::string Report::to_json() const {
  OrderedJson object = {{"command", command}};
  add_fields(summary, object);
  for (const Table& table : tables) {
    OrderedJson& rows = object[table.key] = OrderedJson::array();
    for (const Record& row : table.rows) add_fields(row, rows.emplace_back(OrderedJson::object()));
  }
  object["warnings"] = warnings;
  // Names from files need not be UTF-8. Escaping all but ASCII keeps control codes off terminals.
  return object.dump(2, ' ', true, OrderedJson::error_handler_t::replace) + '\n';
}

}  // namespace bitlathe
