#include "calibrate/onnx/observe.h"

#include <algorithm>

#include "calibrate/onnx/sessions.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe::onnx {
namespace {

/// Over all samples, for each layer. More take time and change the Hessian little.
constexpr std::size_t kInputVectors = 8192;

struct Task {
  std::string value;
  std::function<void(const TensorData&, std::size_t sample)> add;
};

std::vector<Task> tasks_for(const Model& model, Observations& observations, std::size_t samples,
                            const Context& context) {
  std::vector<Task> tasks;
  const Links links(model);
  const std::size_t most = divide_up(kInputVectors, samples);
  for (const Node& node : model.graph.nodes) {
    const auto found = observations.inputs.find(node.name);
    if (found == observations.inputs.end()) continue;
    const Layer layer = *layer_of(node, model, links);
    const Shape& shape = model.floats(layer.weight)->shape();
    tasks.push_back(
        {layer.input, [=, &node, &context](const TensorData& input, std::size_t sample) {
           found->second.add(input_vectors(node, layer, shape, input, most, sample), context);
         }});
  }
  for (auto& entry : observations.histograms) {
    tasks.push_back({entry.first, [&](const TensorData& value, std::size_t) {
                       entry.second.update(value, context);
                     }});
  }
  if (observations.channels == nullptr) return tasks;
  for (auto& entry : *observations.channels) {
    tasks.push_back(
        {entry.first, [&](const TensorData& value, std::size_t) { entry.second.add(value); }});
  }
  return tasks;
}

}  // namespace

void Observations::add_histograms(const Names& values, std::size_t bins) {
  for (const std::string& value : values) {
    histograms.try_emplace(value, CalibrationOptions{bins, NonFinite::Skip});
  }
}

void observe(const Model& model, const Samples& samples, std::span<const std::size_t> indexes,
             Observations& observations, const Context& context) {
  const std::vector<Task> tasks = tasks_for(model, observations, indexes.size(), context);
  if (tasks.empty()) return;
  std::set<std::string> unique;
  for (const Task& task : tasks) unique.insert(task.value);
  for (const Value& input : model.graph.inputs) unique.erase(input.name);
  const Names inner(unique.begin(), unique.end());
  std::optional<Session> session;
  if (!inner.empty()) session = seeded_session(with_outputs(model, inner), context);

  samples.for_each(indexes, "calibrating", context, [&](const Sample& sample, std::size_t index) {
    const auto values = session ? session->run(sample, inner) : std::vector<TensorData>();
    parallel_for(context, tasks.size(), 1, [&](std::size_t i, std::size_t) {
      const std::string& name = tasks[i].value;
      tasks[i].add(sample.contains(name)
                       ? sample.at(name)
                       : values[std::ranges::lower_bound(inner, name) - inner.begin()],
                   index);
    });
  });
  for (auto& [name, histogram] : observations.histograms) {
    if (histogram.num_samples() != 0) continue;
    if (histogram.num_skipped() != 0) {
      fail(ErrorCode::NonFinite,
           "\"{}\" is NaN or infinite on every sample, so it has no range; check the samples",
           name);
    }
    // It was empty each time.
    histogram.update(TensorData::zeros({1}), context);
  }
}

}  // namespace bitlathe::onnx
