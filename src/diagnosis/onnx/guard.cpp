// A stretch of nodes does at least about as much harm as any node in it. So splitting the most
// harmful stretch again and again brings up the nodes in order of harm, and a few culprits among
// hundreds cost a few dozen trials.
#include "diagnosis/onnx/guard.h"

#include <algorithm>
#include <queue>

namespace bitlathe::onnx {
namespace {

struct Stretch {
  double error;
  std::size_t begin;
  std::size_t end;

  auto operator<=>(const Stretch&) const = default;
};

}  // namespace

std::vector<Culprit> find_culprits(std::span<const std::string> nodes, double limit,
                                   const ErrorWithout& error_without) {
  std::priority_queue<Stretch> stretches;
  const auto try_alone = [&](std::size_t begin, std::size_t end) {
    if (begin == end) return;
    std::set<std::string> others(nodes.begin(), nodes.end());
    for (std::size_t i = begin; i < end; ++i) others.erase(nodes[i]);
    stretches.push({error_without(others), begin, end});
  };
  try_alone(0, nodes.size());

  std::vector<Culprit> culprits;
  std::set<std::string> in_float;
  bool is_met = false;
  while (!is_met && !stretches.empty()) {
    const auto [error, begin, end] = stretches.top();
    stretches.pop();
    if (end - begin > 1) {
      try_alone(begin, (begin + end) / 2);
      try_alone((begin + end) / 2, end);
      continue;
    }
    culprits.push_back({nodes[begin], error});
    in_float.insert(nodes[begin]);
    is_met = error_without(in_float) <= limit;
  }

  // The last one may have left room for some before it.
  for (std::size_t i = culprits.size(); is_met && i-- > 1;) {
    const std::string& node = culprits[i - 1].node;
    in_float.erase(node);
    if (error_without(in_float) > limit) in_float.insert(node);
  }
  std::erase_if(culprits, [&](const Culprit& culprit) { return !in_float.contains(culprit.node); });
  return culprits;
}

}  // namespace bitlathe::onnx
