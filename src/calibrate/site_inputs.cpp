#include "calibrate/site_inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "calibrate/sinks.h"
#include "codecs/ranges.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "models/roles.h"
#include "report/fields.h"
#include "rounding/hessian_access.h"

namespace bitlathe {
namespace {

// An expert with fewer inputs than this for each column borrows.
constexpr std::size_t kEnoughPerColumn = 2;
// Kept rows are read back this many at a time.
constexpr std::size_t kRowsPerBatch = 512;
// Each batch on a device ends with a copy of all its sums.
constexpr std::size_t kRowsPerDeviceBatch = 2048;
constexpr std::size_t kActivationBlock = 32;
// The cost of a Hessian grows as the square of this, and that of its factor as the cube.
constexpr std::size_t kWidestBand = 4096;

Hessian make_hessian(const InputSite& site, Hessian::Form form = Hessian::Form::Full) {
  if (form == Hessian::Form::Diagonal) return Hessian(site.columns, form);
  return HessianAccess::banded(site.columns, feedback_width(site.columns));
}

bool keeps_rows(const InputSite& site, std::size_t runs, Hessian::Form form) {
  return form == Hessian::Form::Full && site.matrices > 1 &&
         site.rows * runs < site.matrices * feedback_width(site.columns);
}

}  // namespace

std::size_t feedback_width(std::size_t columns) { return band_width(columns, kWidestBand); }

SiteInputs::Needs SiteInputs::needs(const InputSite& site, std::size_t runs, Hessian::Form form) {
  const std::size_t row = site.columns * sizeof(float);
  if (form == Hessian::Form::Diagonal) return {site.matrices * 2 * row, 0};
  const std::size_t hessian = feedback_width(site.columns) * row;
  const std::size_t pooled = site.shares_rows ? hessian : 0;
  if (keeps_rows(site, runs, form)) return {pooled, site.rows * runs * row};
  return {pooled + site.matrices * hessian, 0};
}

SiteInputs::SiteInputs(const RunnableModel& model, const InputSite& site, std::size_t runs,
                       Hessian::Form form, const Resources& resources)
    : model_(model), site_(site), form_(form), rows_of_(site.matrices), samples_(site.matrices) {
  if (keeps_rows(site, runs, form)) {
    rows_.emplace(needs(site, runs, form).rows, resources.row_folder);
  } else {
    for (std::size_t i = 0; i < site.matrices; ++i) hessians_.push_back(make_hessian(site, form));
  }
  if (form == Hessian::Form::Diagonal) return;
  if (site.shares_rows) pooled_ = make_hessian(site);
  if (!model.llama().is_on_cpu()) device_ = model.llama().make_worker(model.context().threads());
}

void SiteInputs::sum(Hessian& hessian, std::span<const float> rows, std::vector<float>& waiting,
                     const std::vector<bool>& sinks) const {
  const std::size_t columns = site_.columns;
  HessianAccess::admit(hessian, rows, waiting);
  if (form_ == Hessian::Form::Diagonal) return;
  const std::vector<InputWeight> weights = weigh_inputs(rows, columns, sinks);
  for (std::size_t row = 0; row < weights.size(); ++row) {
    if (const float extra = weights[row].extra; extra > 0)
      HessianAccess::emphasize(hessian, rows.subspan(row * columns, columns), extra, waiting);
  }
  if (!device_ || waiting.size() >= kRowsPerDeviceBatch * site_.columns) flush(hessian, waiting);
}

void SiteInputs::flush(Hessian& hessian, std::vector<float>& waiting) const {
  if (device_ && !waiting.empty()) {
    const std::scoped_lock lock(device_mutex_);
    for (const Band band : HessianAccess::bands(hessian)) {
      device_->add_products({&waiting[band.first], site_.columns}, waiting.size() / site_.columns,
                            band.size, HessianAccess::products(hessian, band));
    }
  } else {
    HessianAccess::add_products(hessian, waiting, model_.context());
  }
  waiting.clear();
}

void SiteInputs::add(const SiteRows& seen, const std::vector<bool>& sinks) {
  const std::size_t columns = site_.columns;
  std::vector<bool> is_finite(seen.values.size() / columns, true);
  for (std::size_t row = 0; row < is_finite.size(); ++row) {
    for (std::size_t first = 0; first < columns; first += kActivationBlock) {
      const float* block = &seen.values[row * columns + first];
      const float total = std::reduce(block, block + std::min(kActivationBlock, columns - first));
      if (!std::isfinite(total)) {
        is_finite[row] = false;
      } else {
        largest_block_sum_ = std::max(largest_block_sum_, std::abs(total));
      }
    }
    if (!is_finite[row]) continue;
    const Range range = range_of(std::span(seen.values).subspan(row * columns, columns));
    largest_input_ = std::max(largest_input_, largest_magnitude(range));
  }
  for (std::size_t matrix = 0; matrix < site_.matrices; ++matrix) {
    for (const std::uint32_t row : seen.rows_of[matrix]) {
      ++(is_finite[row] ? samples_[matrix] : skipped_);
      if (rows_) rows_of_[matrix].push_back(row_count_ + row);
    }
  }

  if (activation_rounding_) {
    const std::vector<InputWeight> weights = weigh_inputs(seen.values, columns, sinks);
    for (std::size_t row = 0; row < weights.size(); ++row) {
      activation_rounding_->add(std::span(seen.values).subspan(row * columns, columns),
                                weights[row].ordinary + weights[row].extra);
    }
  }

  if (pooled_) sum(*pooled_, seen.values, waiting_);
  if (rows_) {
    rows_->write(row_count_ * columns * sizeof(float), std::as_bytes(std::span(seen.values)));
    row_count_ += is_finite.size();
  } else if (site_.matrices == 1 && !pooled_) {
    sum(hessians_.front(), seen.values, waiting_, sinks);
  } else {
    parallel_for(model_.context(), site_.matrices, 1, [&](std::size_t matrix, std::size_t) {
      std::vector<float> rows;
      std::vector<float> waiting;
      for (const std::uint32_t row : seen.rows_of[matrix])
        rows.insert(rows.end(), &seen.values[row * columns], &seen.values[row * columns] + columns);
      sum(hessians_[matrix], rows, waiting);
      flush(hessians_[matrix], waiting);
    });
  }
}

void SiteInputs::finish() {
  if (!waiting_.empty()) flush(pooled_ ? *pooled_ : hessians_.front(), waiting_);
  waiting_.shrink_to_fit();
  if (skipped_ == 0 || samples_[busiest_matrix()] != 0) return;
  fail(ErrorCode::NonFinite,
       "every input of \"{}\" holds NaN or infinity; the model overflows before it, so start from "
       "its bf16 or f32 form",
       site_.weights.front());
}

std::size_t SiteInputs::busiest_matrix() const {
  return static_cast<std::size_t>(std::ranges::max_element(samples_) - samples_.begin());
}

bool SiteInputs::borrows(std::size_t matrix) const {
  return pooled_ && pooled_->num_samples() != 0 &&
         samples_[matrix] < kEnoughPerColumn * site_.columns;
}

std::shared_ptr<const Hessian> SiteInputs::hessian(std::size_t matrix) const {
  std::shared_ptr<const Hessian> result;
  if (!rows_ && !borrows(matrix)) {
    result = {result, &hessians_[matrix]};
  } else {
    Hessian made = rows_ ? make_hessian(site_) : hessians_[matrix];
    const std::vector<std::size_t>& own = rows_of_[matrix];
    const std::size_t row_bytes = site_.columns * sizeof(float);
    std::vector<float> batch;
    std::vector<float> waiting;
    for (std::size_t first = 0; rows_ && first < own.size(); first += kRowsPerBatch) {
      const std::size_t count = std::min(kRowsPerBatch, own.size() - first);
      batch.resize(count * site_.columns);
      const std::span<std::byte> bytes = std::as_writable_bytes(std::span(batch));
      for (std::size_t i = 0; i < count; ++i)
        rows_->read(own[first + i] * row_bytes, bytes.subspan(i * row_bytes, row_bytes));
      sum(made, batch, waiting);
    }
    flush(made, waiting);
    // What is borrowed counts as one input for each column.
    if (pooled_ && borrows(matrix)) HessianAccess::blend(made, *pooled_, site_.columns);
    result = std::make_shared<Hessian>(std::move(made));
  }
  return result->num_samples() != 0 ? result : nullptr;
}

Coverage SiteInputs::coverage(const std::string& weight) const {
  Coverage coverage = {.skipped_inputs = weight == site_.weights.front() ? skipped_ : 0};
  for (std::size_t matrix = 0; site_.matrices > 1 && matrix < site_.matrices; ++matrix) {
    ++coverage.experts;
    coverage.experts_reached += samples_[matrix] != 0;
    coverage.experts_borrowing += borrows(matrix);
  }
  return coverage;
}

std::vector<std::unique_ptr<SiteInputs>> gather_inputs(LayerRunner& runner,
                                                       const StageWeights& weights,
                                                       std::span<const std::size_t> watched,
                                                       Hessian::Form form,
                                                       bool measures_activation_rounding) {
  const Stage& stage = runner.graph().stages()[runner.stage()];
  std::vector<std::unique_ptr<SiteInputs>> inputs;
  for (const std::size_t site : watched) {
    inputs.push_back(std::make_unique<SiteInputs>(runner.model(), stage.sites[site], runner.runs(),
                                                  form, runner.resources()));
    if (measures_activation_rounding) inputs.back()->measure_activation_rounding();
  }
  // For each site and run. They are found first, as running replaces the states.
  std::vector<std::vector<std::vector<bool>>> sinks(inputs.size());
  const GgufRoles roles(runner.model().stored());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const InputSite& site = inputs[i]->site();
    const bool makes_values = std::ranges::any_of(
        site.weights, [&](const std::string& name) { return roles.role(name) == Role::Value; });
    for (std::size_t run = 0; run < runner.runs(); ++run)
      sinks[i].push_back(makes_values ? find_sinks(runner, run, site.rows) : std::vector<bool>());
  }
  std::size_t run = 0;
  runner.advance(weights, Kernels::Fast, watched, [&](std::span<const SiteRows> seen) {
    for_each_on_workers(
        runner.model().context(), {}, seen.size(), seen.size(),
        [&](std::size_t site, std::size_t) { inputs[site]->add(seen[site], sinks[site][run]); });
    ++run;
  });
  for (const auto& site : inputs) site->finish();
  return inputs;
}

void Coverage::add(const Coverage& other) {
  experts += other.experts;
  experts_reached += other.experts_reached;
  experts_borrowing += other.experts_borrowing;
  skipped_inputs += other.skipped_inputs;
}

Record Coverage::fields() const {
  return {
      count_field("expert_matrices", experts != 0 ? "expert matrices" : "", experts),
      count_field("expert_matrices_reached", experts != 0 ? "  reached" : "", experts_reached),
      count_field("expert_matrices_borrowing",
                  experts_borrowing != 0 ? "  borrowing from their layer" : "", experts_borrowing),
      count_field("skipped_inputs", "", skipped_inputs)};
}

void Coverage::warn(std::vector<std::string>& warnings) const {
  if (experts_reached < experts) {
    warnings.push_back(fmt::format(
        "calibration reached {} of {} expert matrices; more varied text would help the others",
        experts_reached, experts));
  }
  if (skipped_inputs != 0) {
    warnings.push_back(
        fmt::format("{} inputs held NaN or infinity, and were skipped", skipped_inputs));
  }
}

}  // namespace bitlathe
