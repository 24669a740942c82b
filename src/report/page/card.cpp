#include "report/page/card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "bitlathe/version.h"
#include "core/text.h"
#include "report/page/html.h"
#include "report/page/size_chart.h"
#include "report/report_text.h"
#include "report/several_files.h"

namespace bitlathe {
namespace {

/// Whether it is an ASCII letter or digit, or one of `others`.
bool is_plain(char c, std::string_view others) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
         others.find(c) != std::string_view::npos;
}

bool is_plain(std::string_view text, std::string_view others) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) { return is_plain(c, others); });
}

/// Renderers disagree on pipes, backslashes and backticks in a table's code spans, so a name that
/// is not plain is spelled with character references.
std::string markdown_name(std::string_view name) {
  if (is_plain(name, "-_./:@+")) return fmt::format("`{}`", name);
  std::string text = "<code>";
  for (const char c : printable(name))
    text += is_plain(c, "") || (c & 0x80) != 0 ? std::string(1, c) : fmt::format("&#{};", int{c});
  return text + "</code>";
}

std::string shell_word(std::string_view word) {
  if (is_plain(word, "-_./:@+=,")) return std::string(word);
  return fmt::format("'{}'", replaced(printable(word), "'", R"('\'')"));
}

std::string link_to(std::string_view name) {
  std::string link;
  for (const char c : name) {
    link += is_plain(c, "-_.") ? std::string(1, c)
                               : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return link;
}

std::string card_cell(const Record& file, const Field& field) {
  const double value = page::number(field);
  if (field.key == "kl_divergence")
    return fmt::format("{:.3g} ± {:.2g}", value, page::number(file, "kl_standard_error"));
  if (field.key == "bits_per_weight" && value > 0) return fmt::format("{:.2f}", value);
  return display(field);
}

std::string card_table(const Table& files) {
  std::string head = "| file |";
  std::string rule = "|---|";
  std::vector<std::string> lines;
  for (const std::string& name : page::short_names(files))
    lines.push_back(fmt::format("| {} |", markdown_name(name)));
  for (std::size_t column = 1; column < files.rows.front().size(); ++column) {
    const Field& first = files.rows.front()[column];
    if (first.label.empty() || first.key == "kl_standard_error") continue;
    head += fmt::format(" {} |", first.label);
    rule += "--:|";
    for (std::size_t i = 0; i < lines.size(); ++i)
      lines[i] += fmt::format(" {} |", card_cell(files.rows[i], files.rows[i][column]));
  }
  return fmt::format("{}\n{}\n{}\n", head, rule, fmt::join(lines, "\n"));
}

std::string card_method(const Record& file) {
  const auto name_at = [&](std::string_view key) {
    const auto& path = std::get<std::string>(page::find(file, key)->value);
    return markdown_name(std::filesystem::path(path).filename().string());
  };
  if (page::find(file, "kl_divergence") == nullptr) {
    return page::find(file, "output_error") != nullptr
               ? ""
               : "\nWeight error is only a proxy for what a model loses.\n";
  }
  const bool is_held_out = page::find(file, "calibration") != nullptr;
  const std::string_view key = is_held_out ? "calibration" : "data";
  const bool is_own = std::get<std::string>(page::find(file, key)->value) == "auto";
  return fmt::format(
      "\nKL divergence is from the original model, in nats, with its standard error; lower is "
      "better. It was measured with llama.cpp's own kernels on {} tokens of {}{}.\n",
      page::number(file, "scored_tokens"), is_own ? "text that the original wrote" : name_at(key),
      is_held_out ? ", which calibration did not see" : "");
}

}  // namespace

Card render_card(const Report& report, const CommandLine& command, std::string_view chart_name) {
  const Table files = files_table(report);
  Card card = {card_table(files) + card_method(files.rows.front()), page::size_chart(files)};
  if (!card.chart.empty())
    card.markdown += fmt::format("\n![KL divergence against size]({})\n", link_to(chart_name));
  std::vector<std::string> lines;
  for (std::vector<std::string> words : command) {
    std::ranges::transform(words, words.begin(), shell_word);
    lines.push_back(fmt::to_string(fmt::join(words, " ")));
  }
  // No line can start with a backtick, which shell_word would have quoted.
  card.markdown += fmt::format("\n{} with bitlathe {}:\n\n```sh\nbitlathe {}\n```\n",
                               report.command == "quantize" ? "Made" : "Measured", version(),
                               fmt::join(lines, " \\\n  "));
  return card;
}

}  // namespace bitlathe
