#include "bitlathe/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// Names from files need not be UTF-8. Escaping all but ASCII keeps control codes off terminals.
std::string dumped(const OrderedJson& value, std::string_view indent) {
  return replaced(value.dump(2, ' ', true, OrderedJson::error_handler_t::replace), "\n",
                  "\n" + std::string(indent));
}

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

/// A row at a time, as a tree of them all would take several times the text's memory.
void append_rows_as_json(const Table& table, std::string& text) {
  text += '[';
  for (const Record& row : table.rows) {
    OrderedJson object = OrderedJson::object();
    add_fields(row, object);
    text += (&row == table.rows.data() ? "\n    " : ",\n    ") + dumped(object, "    ");
  }
  text += table.rows.empty() ? "]" : "\n  ]";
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
  for (const Table& table : tables) object[table.key] = nullptr;
  object["warnings"] = warnings;
  std::string text;
  for (const auto& [key, value] : object.items()) {
    text += (text.empty() ? "{\n  " : ",\n  ") + dumped(key, "") + ": ";
    const auto table = std::ranges::find(tables.rbegin(), tables.rend(), key, &Table::key);
    if (table != tables.rend()) {
      append_rows_as_json(*table, text);
    } else {
      text += dumped(value, "  ");
    }
  }
  text += "\n}\n";
  return text;
}

}  // namespace bitlathe
