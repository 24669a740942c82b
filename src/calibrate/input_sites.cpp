#include "calibrate/input_sites.h"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "core/fail.h"
#include "core/parallel.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// Keeps each chunk at least one step behind the one before it, so that sums are made in one order.
class Procession {
 public:
  explicit Procession(std::size_t chunks) : steps_done_(chunks) {}

  void wait_for_turn(std::size_t chunk) {
    std::unique_lock lock(mutex_);
    moved_.wait(lock, [&] { return chunk == 0 || steps_done_[chunk - 1] > steps_done_[chunk]; });
  }

  void finish_step(std::size_t chunk) { move(chunk, steps_done_[chunk] + 1); }
  void leave(std::size_t chunk) { move(chunk, SIZE_MAX); }

 private:
  void move(std::size_t chunk, std::size_t steps) {
    const std::scoped_lock lock(mutex_);
    steps_done_[chunk] = steps;
    moved_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable moved_;
  std::vector<std::size_t> steps_done_;
};

void require_finite_inputs(const InputSite& site) {
  const bool seen = std::ranges::any_of(site.hessians, &Hessian::num_samples);
  if (seen || std::ranges::none_of(site.hessians, &Hessian::num_skipped)) return;
  fail(ErrorCode::NonFinite,
       "every input of \"{}\" holds NaN or infinity; the model overflows before it, so start from "
       "its bf16 or f32 form",
       site.weights.front());
}

}  // namespace

std::vector<InputSite> find_input_sites(const LlamaModel& model) {
  std::vector<InputSite> sites;
  std::map<std::string, std::size_t> site_of;
  for (const WeightProduct& product : model.products()) {
    const auto [site, is_new] = site_of.try_emplace(product.first_weight, sites.size());
    if (is_new) sites.push_back({{}, product.columns, product.matrices});
    sites[site->second].weights.push_back(product.weight);
  }
  return sites;
}

void gather_hessians(const ModelPool& pool, const TextChunks& text,
                     std::span<InputSite* const> sites, Hessian::Form form, std::string_view stage,
                     const Context& context) {
  std::set<std::string> weights;
  std::map<std::string, InputSite*> site_of;
  for (InputSite* site : sites) {
    for (std::size_t i = 0; i < site->matrices; ++i)
      site->hessians.emplace_back(site->columns, form);
    weights.insert(site->weights.front());
    site_of[site->weights.front()] = site;
  }
  // Each copy has a thread of its own already.
  const Context one_thread({.threads = 1});
  Procession procession(text.size());
  // After a failure the later chunks are out of step, and must not touch the sums.
  std::atomic<bool> failed = false;
  for_each_on_workers(
      context, stage, text.size(), pool.size(), [&](std::size_t chunk, std::size_t copy) {
        try {
          pool[copy].observe(
              text[chunk], weights,
              [&](const std::string& weight, std::size_t matrix, std::span<float> inputs) {
                procession.wait_for_turn(chunk);
                if (!failed) site_of.at(weight)->hessians[matrix].update(inputs, one_thread);
                procession.finish_step(chunk);
              });
        } catch (...) {
          failed = true;
          procession.leave(chunk);
          throw;
        }
        procession.leave(chunk);
      });
  for (const InputSite* site : sites) require_finite_inputs(*site);
}

void Coverage::add(const InputSite& site) {
  if (!added_.insert(site.weights.front()).second) return;
  for (const Hessian& hessian : site.hessians) {
    skipped_ += hessian.num_skipped();
    if (site.matrices == 1) continue;
    experts_ += site.weights.size();
    experts_reached_ += hessian.num_samples() != 0 ? site.weights.size() : 0;
  }
}

Record Coverage::fields() const {
  return {
      count_field("expert_matrices", experts_ != 0 ? "expert matrices" : "", experts_),
      count_field("expert_matrices_reached", experts_ != 0 ? "  reached" : "", experts_reached_),
      count_field("skipped_inputs", "", skipped_)};
}

void Coverage::warn(std::vector<std::string>& warnings) const {
  if (experts_reached_ < experts_) {
    warnings.push_back(
        fmt::format("calibration reached {} of {} expert matrices; the others are rounded without "
                    "it, and more varied text would help",
                    experts_reached_, experts_));
  }
  if (skipped_ != 0)
    warnings.push_back(fmt::format("{} inputs held NaN or infinity, and were skipped", skipped_));
}

}  // namespace bitlathe
