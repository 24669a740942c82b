#include "report/report_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace bitlathe {
namespace {

std::string display_number(double number, Unit unit) {
  const auto scaled = [&](std::span<const std::string_view> suffixes) {
    std::size_t power = 0;
    for (; std::abs(number) >= 999.95 && power + 1 < suffixes.size(); ++power) number /= 1000;
    return fmt::format("{:.{}f}{}", number, power == 0 ? 0 : 1, suffixes[power]);
  };
  constexpr std::string_view kCounts[] = {"", "k", "M", "B", "T"};
  constexpr std::string_view kBytes[] = {" B", " kB", " MB", " GB", " TB"};
  switch (unit) {
    case Unit::Count:
      return std::abs(number) < 1e5 ? fmt::format("{:.0f}", number) : scaled(kCounts);
    case Unit::Bytes:
      return scaled(kBytes);
    case Unit::Seconds:
      return number < 0.1 ? fmt::format("{:.3g} ms", 1000 * number)
                          : fmt::format("{:.2f} s", number);
    case Unit::Share:
      if (!std::isfinite(number)) return std::isnan(number) ? "not a number" : "infinite";
      return fmt::format("{:.2f}%", 100 * number);
    case Unit::Decibels:
      return std::isinf(number) && number > 0 ? "exact" : fmt::format("{:.1f} dB", number);
    case Unit::None:
      break;
  }
  return fmt::format("{:.4g}", number);
}

bool is_number(const Field& field) {
  return std::holds_alternative<double>(field.value) ||
         std::holds_alternative<std::int64_t>(field.value);
}

/// Lines of cells, padded into columns. Numbers go to the right.
void append_grid(const std::vector<std::vector<std::string>>& lines,
                 const std::vector<bool>& to_the_right, std::string& text) {
  std::vector<std::size_t> widths(to_the_right.size());
  for (const auto& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  for (const auto& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) {
      text += to_the_right[i] ? fmt::format("  {:>{}}", line[i], widths[i])
                              : fmt::format("  {:<{}}", line[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
}

void append_table(const Table& table, std::string& text) {
  std::vector<std::vector<std::string>> lines(table.rows.size() + 1);
  std::vector<bool> to_the_right;
  for (std::size_t column = 0; column < table.rows.front().size(); ++column) {
    const Field& first = table.rows.front()[column];
    if (first.label.empty()) continue;
    lines[0].push_back(first.label);
    to_the_right.push_back(is_number(first));
    for (std::size_t row = 0; row < table.rows.size(); ++row)
      lines[row + 1].push_back(display(table.rows[row].at(column)));
  }
  text += table.title + '\n';
  append_grid(lines, to_the_right, text);
  text += '\n';
}

}  // namespace

std::string printable(std::string_view text) {
  // The debug format escapes control codes and broken UTF-8, but also what needs no escape here.
  const std::string quoted = fmt::format("{:?}", text);
  std::string plain;
  for (std::size_t i = 1; i + 1 < quoted.size(); ++i) {
    if (quoted[i] == '\\' && (quoted[i + 1] == '"' || quoted[i + 1] == '\\')) ++i;
    plain += quoted[i];
  }
  return plain;
}

std::string display(const Field& field) {
  if (const auto* text = std::get_if<std::string>(&field.value)) return printable(*text);
  if (const auto* real = std::get_if<double>(&field.value))
    return display_number(*real, field.unit);
  if (const auto* whole = std::get_if<std::int64_t>(&field.value)) {
    return field.unit == Unit::None ? std::to_string(*whole)
                                    : display_number(static_cast<double>(*whole), field.unit);
  }
  if (const auto* truth = std::get_if<bool>(&field.value)) return *truth ? "yes" : "no";
  if (const auto* sizes = std::get_if<std::vector<std::int64_t>>(&field.value))
    return fmt::format("{}", *sizes);
  return "-";
}

// The summary comes last, where it stays in view below a long table.
std::string Report::to_text() const {
  std::string text;
  for (const Table& table : tables) {
    if (!table.title.empty() && !table.rows.empty()) append_table(table, text);
  }
  std::vector<std::vector<std::string>> lines;
  for (const Field& field : summary) {
    if (!field.label.empty()) lines.push_back({field.label, display(field)});
  }
  if (lines.empty()) return text.substr(0, text.size() - 1);
  text += "Summary\n";
  append_grid(lines, {false, false}, text);
  return text;
}

}  // namespace bitlathe
