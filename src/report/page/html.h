// The only ways in which a report's text gets into its page.
#pragma once

#include <string>
#include <string_view>

#include "bitlathe/report.h"

namespace bitlathe::page {

/// Safe in an element and in a quoted attribute.
std::string escaped(std::string_view text);

/// Null if the record has no such field, or it has no value.
const Field* find(const Record& record, std::string_view key);
/// As people read it, and escaped. Empty if it is not found.
std::string shown(const Record& record, std::string_view key);
/// NaN unless it is found and is a number.
double number(const Record& record, std::string_view key);
double number(const Field& field);

/// Its labelled fields, which sort on a click.
std::string table_html(const Table& table);

}  // namespace bitlathe::page
