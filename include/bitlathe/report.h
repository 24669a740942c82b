#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace bitlathe {

/// How a number is shown to people. JSON always holds the bare number.
enum class Unit { None, Count, Bytes, Seconds, Share, Decibels };

/// One named figure of a report.
struct Field {
  /// Empty stands for "does not apply", which is null in JSON.
  using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string,
                             std::vector<std::int64_t>>;

  std::string key;
  /// What people see in place of the key. A field without one appears in JSON alone.
  std::string label;
  Value value;
  Unit unit = Unit::None;
};

using Record = std::vector<Field>;

/// Records that all have the same keys.
struct Table {
  std::string key;
  /// A table without a title appears in JSON alone.
  std::string title;
  std::vector<Record> rows;
};

/// What a command did or found.
struct Report {
  std::string command;
  Record summary = {};
  std::vector<Table> tables = {};
  std::vector<std::string> warnings = {};

  /// The summary's value for `key`; an error if it has none.
  [[nodiscard]] const Field::Value& at(std::string_view key) const;

  /// One object: "command", the summary's keys, an array for each table, and "warnings".
  [[nodiscard]] std::string to_json() const;
  /// The summary and tables for a terminal, without the warnings.
  [[nodiscard]] std::string to_text() const;
};

/// `text` with control codes and broken UTF-8 spelled out, so that it is safe on a terminal.
/// Warnings and error messages quote names from files as they are.
std::string printable(std::string_view text);

}  // namespace bitlathe
