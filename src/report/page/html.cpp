#include "report/page/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "report/report_text.h"

namespace bitlathe::page {
namespace {

bool is_numeric(const Table& table, std::size_t column) {
  return std::ranges::any_of(table.rows,
                             [&](const Record& row) { return !std::isnan(number(row[column])); });
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string html = replaced(printable(text), "&", "&amp;");
  for (const char sign : {'<', '>', '"', '\''})
    html = replaced(html, {&sign, 1}, fmt::format("&#{};", int{sign}));
  return html;
}

const Field* find(const Record& record, std::string_view key) {
  const auto field = std::ranges::find(record, key, &Field::key);
  const bool found = field != record.end() && !std::holds_alternative<std::monostate>(field->value);
  return found ? &*field : nullptr;
}

std::string shown(const Record& record, std::string_view key) {
  const Field* field = find(record, key);
  return field != nullptr ? escaped(display(*field)) : "";
}

double number(const Field& field) {
  if (const auto* whole = std::get_if<std::int64_t>(&field.value))
    return static_cast<double>(*whole);
  const auto* real = std::get_if<double>(&field.value);
  return real != nullptr ? *real : NAN;
}

double number(const Record& record, std::string_view key) {
  const Field* field = find(record, key);
  return field != nullptr ? number(*field) : NAN;
}

std::string table_html(const Table& table) {
  std::string html =
      fmt::format(R"(<div class="scroll"><table id="{}"><thead><tr>)", escaped(table.key));
  std::vector<std::pair<std::size_t, bool>> columns;
  for (std::size_t i = 0; i < table.rows.front().size(); ++i) {
    const std::string& label = table.rows.front()[i].label;
    if (label.empty()) continue;
    columns.emplace_back(i, is_numeric(table, i));
    html += fmt::format("<th{}><button>{}</button></th>",
                        columns.back().second ? R"( class="number")" : "", escaped(label));
  }
  html += "</tr></thead><tbody>\n";
  for (const Record& row : table.rows) {
    html += "<tr>";
    for (const auto& [i, numeric] : columns) {
      const double value = number(row[i]);
      // JavaScript spells infinity otherwise.
      html += numeric ? fmt::format(R"(<td data-number="{:.9g}">)",
                                    std::isnan(value) ? -1e300 : std::clamp(value, -1e300, 1e300))
                      : "<td>";
      html += escaped(display(row[i])) + "</td>";
    }
    html += "</tr>\n";
  }
  return html + "</tbody></table></div>\n";
}

}  // namespace bitlathe::page
