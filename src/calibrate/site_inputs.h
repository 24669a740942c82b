// The Hessians of what each weight multiplies, gathered while a layer runs.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/hessian.h"
#include "bitlathe/report.h"
#include "calibrate/activation_rounding.h"
#include "calibrate/layer_runner.h"

namespace bitlathe {

/// How many of an input's columns feed their errors back together. Very wide ones are cut in bands.
std::size_t feedback_width(std::size_t columns);

/// What calibration did and did not see.
struct Coverage {
  std::size_t experts = 0;
  std::size_t experts_reached = 0;
  std::size_t experts_borrowing = 0;
  std::size_t skipped_inputs = 0;

  void add(const Coverage& other);
  void warn(std::vector<std::string>& warnings) const;
  [[nodiscard]] Record fields() const;
};

/// All that one site has seen. Where its experts' inputs are smaller than their Hessians, it keeps
/// the inputs, and makes one Hessian at a time.
class SiteInputs {
 public:
  /// In bytes: what is held in memory, and what may be in a scratch file instead.
  struct Needs {
    std::size_t sums;
    std::size_t rows;
  };
  static Needs needs(const InputSite& site, std::size_t runs, Hessian::Form form);

  SiteInputs(const RunnableModel& model, const InputSite& site, std::size_t runs,
             Hessian::Form form, const Resources& resources);

  /// Before the first run.
  void measure_activation_rounding() { activation_rounding_.emplace(site_.columns); }
  /// `sinks` is as for weigh_inputs.
  void add(const SiteRows& seen, const std::vector<bool>& sinks);
  /// After the last run.
  void finish();

  [[nodiscard]] const InputSite& site() const { return site_; }
  /// The one that most tokens met.
  [[nodiscard]] std::size_t busiest_matrix() const;
  /// Null if nothing reached the matrix, and it cannot borrow. Several threads may call this.
  [[nodiscard]] std::shared_ptr<const Hessian> hessian(std::size_t matrix) const;
  /// With nothing borrowed. They are there in the diagonal form.
  [[nodiscard]] std::span<const Hessian> own_hessians() const { return hessians_; }
  /// For one of the site's weights. Skipped inputs count for its first alone.
  [[nodiscard]] Coverage coverage(const std::string& weight) const;
  /// The largest magnitude of the sum of 32 neighbouring inputs.
  [[nodiscard]] float largest_block_sum() const { return largest_block_sum_; }
  /// The largest magnitude of any finite input.
  [[nodiscard]] float largest_input() const { return largest_input_; }
  /// Null unless it was measured.
  [[nodiscard]] const ActivationRounding* activation_rounding() const {
    return activation_rounding_ ? &*activation_rounding_ : nullptr;
  }

 private:
  [[nodiscard]] bool borrows(std::size_t matrix) const;
  /// A device is given rows in large batches, so they may wait in `waiting`.
  void sum(Hessian& hessian, std::span<const float> rows, std::vector<float>& waiting,
           const std::vector<bool>& sinks = {}) const;
  void flush(Hessian& hessian, std::vector<float>& waiting) const;

  const RunnableModel& model_;
  const InputSite& site_;
  Hessian::Form form_;
  /// One for each matrix, unless rows are kept.
  std::vector<Hessian> hessians_;
  /// Of all the rows that experts choose among.
  std::optional<Hessian> pooled_;
  std::vector<float> waiting_;
  std::optional<Stash> rows_;
  std::size_t row_count_ = 0;
  std::vector<std::vector<std::size_t>> rows_of_;
  std::vector<std::size_t> samples_;
  std::size_t skipped_ = 0;
  float largest_block_sum_ = 0;
  float largest_input_ = 0;
  std::optional<ActivationRounding> activation_rounding_;
  std::unique_ptr<LlamaWorker> device_;
  mutable std::mutex device_mutex_;
};

/// Runs the runner's next stage, and gives what the `watched` sites of it saw.
std::vector<std::unique_ptr<SiteInputs>> gather_inputs(LayerRunner& runner,
                                                       const StageWeights& weights,
                                                       std::span<const std::size_t> watched,
                                                       Hessian::Form form,
                                                       bool measures_activation_rounding = false);

}  // namespace bitlathe
