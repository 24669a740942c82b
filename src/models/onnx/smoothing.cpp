#include "models/onnx/smoothing.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/parallel.h"
#include "rounding/rounding_noise.h"

namespace bitlathe::onnx {
namespace {

/// A channel that calibration saw little of may be larger on other inputs, so none counts as
/// smaller than this share of the median channel.
constexpr float kLeastReach = 0.5F;
/// A Mul costs time, and a small gain may be chance. It must leave at most this share of the
/// squared error.
constexpr double kWorthANode = 0.35;
/// Which channels of a convolution are large depends on the picture, so a range that fits them
/// closely clips on pictures of another kind. Only a gain as large as this is worth that risk.
constexpr double kWorthTheRisk = 0.125;

/// Whether scaling a channel of its inputs by a positive factor scales that of its output alike.
bool carries_factors(const Node& node) {
  return node.is("Relu LeakyRelu AveragePool GlobalAveragePool Add") ||
         (node.op == "MaxPool" && node.outputs.size() == 1) ||
         (node.op == "Flatten" && node.integer("axis", 1) == 1);
}

/// With one range for all the inputs.
double static_noise(const Layer& layer, std::span<const float> weights,
                    const ChannelStatistics& input, std::span<const float> factors) {
  Range whole;
  std::vector<double> energies(factors.size());
  for (std::size_t c = 0; c < factors.size(); ++c) {
    whole.min = std::min(whole.min, input.ranges[c].min / factors[c]);
    whole.max = std::max(whole.max, input.ranges[c].max / factors[c]);
    energies[c] = input.squares[c] / static_cast<double>(input.count);
  }
  return expected_noise(layer, weights, 127,
                        {factors, energies, (double{whole.max} - whole.min) / 255});
}

}  // namespace

void ChannelStatistics::add(const TensorData& tensor) {
  if (tensor.num_elements() == 0) return;
  const std::span<const float> values = tensor.as_slice<float>();
  const Shape& shape = tensor.shape();
  const std::size_t channels = channels_last ? shape.back() : shape[1];
  const std::size_t run = channels_last ? 1 : values.size() / shape[0] / channels;
  ranges.resize(channels);
  squares.resize(channels);
  for (std::size_t first = 0, c = 0; first < values.size(); first += run) {
    Range range = ranges[c];
    double sum = 0;
    for (const float value : values.subspan(first, run)) {
      const float finite = std::abs(value) <= FLT_MAX ? value : 0;
      range = {std::min(range.min, finite), std::max(range.max, finite)};
      sum += double{finite} * finite;
    }
    ranges[c] = range;
    squares[c] += sum;
    if (++c == channels) c = 0;
  }
  count += values.size() / channels;
}

Smoothing::Smoothing(const Model& model, const Placement& placement) {
  const Links links(model);
  std::map<std::string, const Layer*> layers;
  for (const Step& step : placement.steps) {
    if (step.form == Form::Static && step.layer && !step.layer->shares_weights) {
      layers[step.node] = &*step.layer;
    }
  }
  const auto layer_at = [&](const Node* node) {
    return node != nullptr && layers.contains(node->name) ? layers.at(node->name) : nullptr;
  };
  // Spreads from a value through the nodes that carry factors. False if it meets any other than a
  // layer that can take them.
  std::set<std::string> seen;
  const auto gather = [&](const std::string& start, Group& group) {
    bool is_closed = true;
    const auto reach = [&](const Node* node) {
      if (node == nullptr || !carries_factors(*node)) return false;
      for (const Names* names : {&node->inputs, &node->outputs}) {
        for (const std::string& name : *names) {
          if (seen.insert(name).second) group.values.push_back(name);
        }
      }
      return true;
    };
    group.values = {start};
    for (std::size_t i = 0; i < group.values.size(); ++i) {
      const std::string value = group.values[i];
      const Node* producer = links.producer(value);
      if (const Layer* layer = layer_at(producer);
          layer && layer->kind == Layer::Kind::Convolution) {
        group.writers.push_back(*layer);
      } else {
        is_closed &= reach(producer);
      }
      const bool is_flat = producer != nullptr && producer->op == "Flatten";
      for (const Node* reader : links.readers(value)) {
        if (const Layer* layer = layer_at(reader)) {
          is_closed &= is_flat == (layer->kind == Layer::Kind::Product);
          group.readers.push_back(*layer);
        } else {
          is_closed &= reach(reader) && !is_flat;
        }
      }
    }
    if (!is_closed || group.writers.empty()) return false;
    const Layer& first = group.writers[0];
    const auto rank = [&](const Layer& layer) {
      return model.floats(layer.weight)->shape().size();
    };
    return std::ranges::all_of(group.writers,
                               [&](const Layer& layer) {
                                 return layer.rows == first.rows && rank(layer) == rank(first);
                               }) &&
           std::ranges::all_of(group.readers, [&](const Layer& layer) {
             return layer.input_channels() == first.rows;
           });
  };

  std::map<std::string, Group> by_input;
  for (const auto& [name, layer] : layers) {
    if (Group group; seen.insert(layer->input).second && gather(layer->input, group)) {
      std::erase_if(group.values,
                    [&](const auto& value) { return !placement.range_sources.contains(value); });
      for (const std::string& value : group.values) statistics_[value];
      groups_.push_back(std::move(group));
    }
    // A value that arrives as codes would have to leave them for the Mul.
    if (layer->kind == Layer::Kind::Product && !statistics_.contains(layer->input) &&
        placement.range_sources.at(layer->input) == layer->input) {
      by_input[layer->input].readers.push_back(*layer);
    }
  }
  for (auto& [input, group] : by_input) {
    group.values = {input};
    statistics_[input].channels_last = true;
    groups_.push_back(std::move(group));
  }
}

std::vector<float> Smoothing::choose_factors(const Model& model, const Group& group) const {
  // Each channel's greatest share of the reach of any of the values.
  std::vector<float> reaches(group.readers[0].input_channels());
  const auto reach_of = [](Range range) { return std::max(-range.min, range.max); };
  for (const std::string& value : group.values) {
    const std::vector<Range>& ranges = statistics_.at(value).ranges;
    if (ranges.size() != reaches.size()) return {};
    const float whole = std::max(reach_of(std::ranges::max(ranges, {}, reach_of)), FLT_MIN);
    for (std::size_t c = 0; c < reaches.size(); ++c) {
      reaches[c] = std::max(reaches[c], reach_of(ranges[c]) / whole);
    }
  }
  std::vector<float> sorted = reaches;
  std::ranges::sort(sorted);
  const float least = std::max(kLeastReach * sorted[sorted.size() / 2], 1e-3F);
  const auto factors_for = [&](float power) {
    std::vector<float> factors = reaches;
    for (float& factor : factors) factor = std::pow(std::max(factor, least), power);
    return factors;
  };

  std::array<double, kSmoothingPowers.size()> shares = {};
  for (const Layer& layer : group.readers) {
    const TensorData weights = matrix_of(model, layer);
    double unchanged = 0;
    for (std::size_t i = 0; i < kSmoothingPowers.size(); ++i) {
      const double noise =
          DBL_MIN + static_noise(layer, weights.as_slice<float>(), statistics_.at(layer.input),
                                 factors_for(kSmoothingPowers[i]));
      if (i == 0) unchanged = noise;
      shares[i] += noise / unchanged;
    }
  }
  const auto best = std::ranges::min_element(shares);
  const bool helps = *best < shares[0] * (group.writers.empty() ? kWorthANode : kWorthTheRisk);
  return helps ? factors_for(kSmoothingPowers[best - shares.begin()]) : std::vector<float>();
}

void Smoothing::apply(Model& model, const Context& context) const {
  std::vector<std::vector<float>> factors(groups_.size());
  parallel_for(context, groups_.size(), 1,
               [&](std::size_t i, std::size_t) { factors[i] = choose_factors(model, groups_[i]); });
  // By the name of the node that they are for.
  std::map<std::string, std::string> biases;
  std::map<std::string, Node> multiplications;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    if (factors[i].empty()) continue;
    const Group& group = groups_[i];
    std::vector<float> inverses = factors[i];
    for (float& factor : inverses) factor = 1 / factor;
    for (const Layer& layer : group.readers) scale_weights(model, layer, {}, factors[i]);
    for (const Layer& layer : group.writers) {
      scale_weights(model, layer, inverses, {});
      if (layer.bias.empty()) continue;
      std::vector<float> bias = bias_of(model, layer);
      std::ranges::transform(bias, inverses, bias.begin(), std::multiplies());
      biases[layer.node] = model.add_constant(layer.bias, TensorData(bias, {bias.size()}));
    }
    if (!group.writers.empty()) continue;
    const std::string& input = group.values[0];
    const Node multiply = {
        .op = "Mul",
        .inputs = {input,
                   model.add_constant(input + "_factors", TensorData(inverses, {inverses.size()}))},
        .outputs = {model.new_name(input + "_balanced")},
        .name = model.new_name(input + "_balance")};
    for (const Layer& layer : group.readers) multiplications.emplace(layer.node, multiply);
  }
  std::set<std::string> added;
  for (Node& node : std::exchange(model.graph.nodes, {})) {
    if (biases.contains(node.name)) node.inputs[2] = biases.at(node.name);
    if (const auto found = multiplications.find(node.name); found != multiplications.end()) {
      if (added.insert(found->second.name).second) model.graph.nodes.push_back(found->second);
      node.inputs[0] = found->second.outputs[0];
    }
    model.graph.nodes.push_back(std::move(node));
  }
  remove_unused(model);
}

}  // namespace bitlathe::onnx
