#include "diagnosis/plan_report.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "codecs/codec.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

constexpr std::size_t kWorstShown = 5;

/// What a fallback costs, against the bits that were asked for.
std::int64_t extra_bytes(const PlannedTensor& tensor) {
  if (tensor.dtype == tensor.wanted) return 0;
  const double wanted = codec_of(tensor.wanted).bits_per_value() *
                        static_cast<double>(tensor.source->meta.numel()) / 8;
  return static_cast<std::int64_t>(tensor.bytes) - std::llround(wanted);
}

Record tensor_record(const PlannedTensor& tensor) {
  Record record = tensor_fields(tensor.source->name, tensor.source->meta.shape(),
                                tensor.source_type(), tensor.dtype, tensor.bytes);
  append(record,
         {type_field("wanted_type", "", tensor.wanted),
          text_field("scheme", "",
                     tensor.scales ? tensor.scales->rule.scheme.name() : dtype_name(tensor.dtype)),
          {"extra_bytes", "", extra_bytes(tensor), Unit::Bytes},
          text_field("reason", "why", tensor.reason)});
  return record;
}

Table fallback_table(const Plan& plan) {
  struct Total {
    std::size_t tensors = 0;
    std::int64_t extra_bytes = 0;
  };
  std::map<std::tuple<DType, DType, std::string_view>, Total> totals;
  for (const PlannedTensor& tensor : plan.tensors) {
    if (tensor.dtype == tensor.wanted) continue;
    Total& total = totals[{tensor.wanted, tensor.dtype, tensor.reason}];
    total.tensors += 1;
    total.extra_bytes += extra_bytes(tensor);
  }
  Table table{"fallbacks", "Fallbacks", {}};
  for (const auto& [key, total] : totals) {
    const auto& [wanted, dtype, reason] = key;
    table.rows.push_back({type_field("wanted_type", "wanted", wanted),
                          type_field("type", "written", dtype),
                          count_field("tensors", "tensors", total.tensors),
                          {"extra_bytes", "cost", total.extra_bytes, Unit::Bytes},
                          text_field("reason", "why", reason)});
  }
  return table;
}

Table worst_table(const Plan& plan, std::span<const ErrorMeasures> measures) {
  std::vector<std::size_t> lossy;
  for (std::size_t i = 0; i < measures.size(); ++i) {
    if (measures[i].max_error() > 0) lossy.push_back(i);
  }
  std::ranges::stable_sort(lossy, std::greater(),
                           [&](std::size_t i) { return measures[i].relative_rmse(); });
  lossy.resize(std::min(lossy.size(), kWorstShown));
  Table table{"worst", "Tensors that lost most", {}};
  for (const std::size_t i : lossy) {
    table.rows.push_back({text_field("name", "tensor", plan.tensors[i].source->name),
                          type_field("type", "type", plan.tensors[i].dtype)});
    append(table.rows.back(), error_fields(measures[i]));
  }
  return table;
}

}  // namespace

Report report_plan(std::string_view input, const std::filesystem::path& output, const Plan& plan,
                   std::size_t input_bytes,
                   std::optional<std::span<const ErrorMeasures>> measures) {
  const bool dry_run = !measures;
  TypeTotals totals;
  ErrorMeasures overall;
  Table tensors{"tensors", dry_run ? "Plan" : "", {}};
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    const PlannedTensor& tensor = plan.tensors[i];
    totals.add(tensor.dtype, tensor.source->meta.numel(), tensor.bytes);
    tensors.rows.push_back(tensor_record(tensor));
    if (dry_run) continue;
    append(tensors.rows.back(), error_fields((*measures)[i]));
    // Copied tensors, norms above all, are often large in value and would flatter the figure.
    if (!tensor.copied()) overall.merge((*measures)[i]);
  }

  Report report{.command = "quantize", .warnings = plan.warnings};
  report.summary = {text_field("input", "input", input),
                    text_field("output", dry_run ? "would write" : "output", output.string()),
                    text_field("scheme", "scheme", plan.scheme),
                    {"dry_run", "", dry_run},
                    count_field("weights", "weights", totals.weights())};
  append(report.summary, written_sizes(input_bytes, plan.file_size()));
  report.summary.push_back(bits_per_weight_field(totals.bytes(), totals.weights()));
  report.tables = list_tables(std::move(tensors), totals.table(), fallback_table(plan));
  if (!dry_run) {
    append(report.summary, error_fields(overall));
    report.tables.push_back(worst_table(plan, *measures));
  }
  return report;
}

std::vector<Outcome> outcomes_of(const Plan& plan, std::span<const ErrorMeasures> measures,
                                 std::span<const StoredTensor> written) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : written) by_name[tensor.name] = &tensor;
  std::vector<Outcome> outcomes;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    const PlannedTensor& tensor = plan.tensors[i];
    outcomes.push_back({*tensor.source, {}, tensor.dtype, tensor.bytes, measures[i]});
    if (const auto found = by_name.find(tensor.source->name); found != by_name.end())
      outcomes.back().written = *found->second;
  }
  return outcomes;
}

}  // namespace bitlathe
