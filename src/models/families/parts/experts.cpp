#include "models/families/parts/experts.h"

#include <fmt/format.h>

#include <string>
#include <utility>
#include <vector>

#include "files/io/limits.h"

namespace bitlathe::families {

Experts read_experts(const Settings& config, const Decoder& d, const ExpertKeys& keys) {
  const std::string_view count_key = config["num_local_experts"] ? "num_local_experts" : keys.count;
  const std::size_t count = config.size(count_key, limits::kExperts);
  return {.count = count,
          .used = config.size(keys.used, count),
          .width = d.width,
          .feed_forward = config.size(keys.feed_forward, limits::kWidth)};
}

void describe_experts(const Conversion& c, const Experts& e) {
  c.set_size("expert_count", e.count);
  c.set_size("expert_used_count", e.used);
  c.set_size("expert_feed_forward_length", e.feed_forward);
}

void add_router(const Scope& mlp, const Experts& e, std::string_view source) {
  mlp.add_f32("ffn_gate_inp.weight", mlp.take(source, {e.count, e.width}));
}

StoredTensor take_stacked(const Scope& experts, const Experts& e, std::string_view source,
                          const Shape& shape) {
  std::vector<StoredTensor> parts;
  parts.reserve(e.count);
  for (std::size_t expert = 0; expert < e.count; ++expert) {
    parts.push_back(experts.take(fmt::format("{}.{}", expert, source), shape));
  }
  return stacked(std::move(parts));
}

void add_experts(const Scope& experts, const Experts& e, const ExpertNames& names) {
  const std::size_t inner = e.feed_forward;
  if (experts.has_any("0.")) {
    experts.add("ffn_gate_exps.weight", take_stacked(experts, e, names.gate, {inner, e.width}));
    experts.add("ffn_up_exps.weight", take_stacked(experts, e, names.up, {inner, e.width}));
    experts.add("ffn_down_exps.weight", take_stacked(experts, e, names.down, {e.width, inner}));
    return;
  }
  const std::string ending = experts.has("down_proj.weight") ? ".weight" : "";
  const std::string gate_up_name = "gate_up_proj" + ending;
  const std::string down_name = "down_proj" + ending;
  // One of the two may be square, but never both.
  const bool is_transposed = experts.has(gate_up_name, {e.count, e.width, 2 * inner}) &&
                             experts.has(down_name, {e.count, inner, e.width});
  const auto take = [&](const std::string& name, std::size_t rows, std::size_t columns) {
    return is_transposed ? transposed(experts.take(name, {e.count, columns, rows}))
                         : experts.take(name, {e.count, rows, columns});
  };
  const StoredTensor gate_up = take(gate_up_name, 2 * inner, e.width);
  experts.add("ffn_gate_exps.weight", sliced(gate_up, 1, 0, inner));
  experts.add("ffn_up_exps.weight", sliced(gate_up, 1, inner, inner));
  experts.add("ffn_down_exps.weight", take(down_name, e.width, inner));
}

}  // namespace bitlathe::families
