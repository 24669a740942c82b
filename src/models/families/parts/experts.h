// Mixtures of experts. GGUF stacks a layer's experts in one tensor for each projection.
#pragma once

#include <cstddef>
#include <string_view>

#include "models/families/parts/decoder.h"

namespace bitlathe::families {

struct Experts {
  std::size_t count;
  /// For each token.
  std::size_t used;
  std::size_t width;
  std::size_t feed_forward;
};

struct ExpertKeys {
  /// num_local_experts goes before it, as transformers saves either.
  std::string_view count = "num_experts";
  std::string_view used = "num_experts_per_tok";
  std::string_view feed_forward = "moe_intermediate_size";
};

Experts read_experts(const Settings& config, const Decoder& d, const ExpertKeys& keys = {});
/// expert_count, expert_used_count and expert_feed_forward_length.
void describe_experts(const Conversion& c, const Experts& e);

/// Adds ffn_gate_inp.weight.
void add_router(const Scope& mlp, const Experts& e, std::string_view source = "gate.weight");

/// "0.`source`", "1.`source`"... of `experts`, each of that shape, as one tensor.
StoredTensor take_stacked(const Scope& experts, const Experts& e, std::string_view source,
                          const Shape& shape);

/// For experts that are stored one by one.
struct ExpertNames {
  std::string_view gate = "gate_proj.weight";
  std::string_view up = "up_proj.weight";
  std::string_view down = "down_proj.weight";
};

/// Adds ffn_gate_exps, ffn_up_exps and ffn_down_exps from `experts`, such as "mlp.experts.". They
/// may be stored one by one, or as gate_up_proj (gate, then up) and down_proj, with the last two
/// axes in either order.
void add_experts(const Scope& experts, const Experts& e, const ExpertNames& names = {});

}  // namespace bitlathe::families
