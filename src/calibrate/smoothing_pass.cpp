#include "calibrate/smoothing_pass.h"

#include <algorithm>
#include <map>

#include "calibrate/importance_pass.h"

namespace bitlathe {

std::size_t smoothing_chunks(std::size_t chunks) { return std::min<std::size_t>(chunks, 4); }

SmoothingExponents measure_smoothing(const Calibration& calibration) {
  const WorkFolder& work = *calibration.work;
  if (auto saved = work.load<std::int8_t>("smoothing")) return std::move(*saved);

  const RunnableModel& model = *calibration.model;
  const std::span text(calibration.text.chunks);
  const Importances found = gather_importances(model, text.first(smoothing_chunks(text.size())),
                                               calibration.memory_limit, work.path());
  // Only their ratios matter, so sums serve as means. Those of experts are added together.
  std::map<std::string_view, std::vector<float>> sums_of;
  for (const auto& [weight, hessians] : found.entries) {
    std::vector<float>& sums = sums_of[weight] = std::vector<float>(hessians.front().columns());
    for (const Hessian& hessian : hessians) {
      for (std::size_t i = 0; i < sums.size(); ++i)
        sums[i] += static_cast<float>(hessian.squares()[i]);
    }
  }
  const auto squares = [&](const StoredTensor& weight) {
    const auto sums = sums_of.find(weight.name);
    return sums != sums_of.end() ? std::span<const float>(sums->second) : std::span<const float>();
  };
  SmoothingExponents exponents = choose_smoothing(model.stored(), squares, model.context());
  work.save("smoothing", exponents);
  return exponents;
}

Plan smoothed_plan(Plan plan, const SmoothedTensors* smoothed) {
  for (std::size_t i = 0; smoothed != nullptr && i < plan.tensors.size(); ++i) {
    PlannedTensor& tensor = plan.tensors[i];
    tensor.source = &smoothed->tensors[i];
    const std::vector<float>& factors = smoothed->column_factors[i];
    for (std::size_t j = 0; !factors.empty() && j < tensor.importance.size(); ++j)
      tensor.importance[j] /= factors[j % factors.size()] * factors[j % factors.size()];
  }
  return plan;
}

}  // namespace bitlathe
