#include "report/several_files.h"

#include <algorithm>
#include <map>
#include <set>

#include "report/fields.h"

namespace bitlathe {
namespace {

constexpr std::string_view kFilesKey = "files";

bool has_key(const Record& record, std::string_view key) {
  return std::ranges::count(record, key, &Field::key) != 0;
}

/// Whether it is about the run, and not about one file.
bool is_shared(const Field& field) {
  static const std::set<std::string_view> keys = {
      "input",       "original",           "dry_run",         "input_bytes",
      "data",        "original_bytes",     "scored_tokens",   "original_perplexity",
      "calibration", "calibration_tokens", "resumed_tensors", "smoothed_channels"};
  return keys.contains(field.key);
}

Record file_row(const Record& summary) {
  static const std::map<std::string_view, std::string_view> labels = {
      {"output", "file"},
      {"quantized", "file"},
      {"output_bytes", "size"},
      {"quantized_bytes", "size"},
      {"bits_per_weight", "bits per weight"},
      {"relative_rmse", "weight error"},
      {"output_error", "output error"},
      {"kl_divergence", "KL divergence"},
      {"kl_standard_error", "standard error"},
      {"top_token_agreement", "same top token"}};
  Record row;
  for (Field field : summary) {
    const auto label = labels.find(field.key);
    // Error feedback raises the weight error, which would mislead beside the true figure.
    const bool is_outdone = field.key == "relative_rmse" && has_key(summary, "kl_divergence");
    field.label = label == labels.end() || is_outdone ? "" : label->second;
    const bool is_name = field.label == "file";
    row.insert(is_name ? row.begin() : row.end(), std::move(field));
  }
  return row;
}

/// One that not every file has starts with its file's name.
std::vector<std::string> merge_warnings(std::span<const Report> reports, const Table& files) {
  std::map<std::string_view, std::size_t> counts;
  for (const Report& report : reports) {
    for (const std::string& warning : report.warnings) ++counts[warning];
  }
  std::vector<std::string> warnings;
  for (std::size_t i = 0; i < reports.size(); ++i) {
    for (const std::string& warning : reports[i].warnings) {
      if (counts[warning] < reports.size()) {
        warnings.push_back(std::get<std::string>(files.rows[i].front().value) + ": " + warning);
      } else if (i == 0) {
        warnings.push_back(warning);
      }
    }
  }
  return warnings;
}

}  // namespace

Report merge_reports(std::span<const Report> reports) {
  Report merged = {.command = reports.front().command};
  std::ranges::copy_if(reports.front().summary, std::back_inserter(merged.summary), is_shared);
  Table files = {std::string(kFilesKey), "Files", {}};
  for (const Report& report : reports) {
    const Field name = {"file", "",
                        files.rows.emplace_back(file_row(report.summary)).front().value};
    for (const Table& table : report.tables) {
      auto all = std::ranges::find(merged.tables, table.key, &Table::key);
      if (all == merged.tables.end()) all = merged.tables.insert(all, {table.key, "", {}});
      for (const Record& row : table.rows) append(all->rows.emplace_back(Record{name}), row);
    }
  }
  merged.warnings = merge_warnings(reports, files);
  merged.tables.insert(merged.tables.begin(), std::move(files));
  return merged;
}

bool is_merged(const Report& report) {
  return !report.tables.empty() && report.tables.front().key == kFilesKey;
}

Table files_table(const Report& report) {
  if (is_merged(report)) return report.tables.front();
  return {std::string(kFilesKey), "Files", {file_row(report.summary)}};
}

}  // namespace bitlathe
