#include <fmt/format.h>

#include "models/families/parts/rope.h"
#include "models/families/parts/sigmoid_experts.h"

namespace bitlathe::families::minimax_m2 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62,
    "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "num_experts": 256,
    "num_experts_per_tok": 8, "bos_token_id": 200034, "eos_token_id": 200020})";

/// These are in published configs, for code other than transformers'.
void require_published_design(const Settings& config) {
  config.require_flag("use_qk_norm", true);
  config.require_text("qk_norm_type", {"per_layer"});
  config.require_flag("use_routing_bias", true);
  config.require_number("shared_intermediate_size", 0);
  for (const Json& type : config["attn_type_list"].items()) {
    if (type.count() != 1) refuse_setting(type, "1, which is full attention");
  }
}

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  const Experts e = read_experts(c.config, d, {.feed_forward = "intermediate_size"});
  require_silu(c.config);
  require_published_design(c.config);
  warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_sigmoid_experts(c, e);
  if (c.config["rotary_dim"]) {
    const auto rotated = static_cast<double>(c.config.size("rotary_dim", d.head_size));
    c.config.add_defaults(fmt::format(R"({{"partial_rotary_factor": {}}})",
                                      rotated / static_cast<double>(d.head_size)));
  }
  describe_rope(c, d, {.partial = true});

  add_embedding(c, d);
  const StoredTensor embedding = c.model().tensors.back();
  add_norm(c, d, "norm", "output_norm");
  add_head(c, d);
  // llama.cpp does not tie the two in this architecture.
  if (c.model().tensors.back().name != "output.weight") c.add("output.weight", embedding);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_normed_attention(layer, d);
    add_norm(layer, d, "self_attn.q_norm", "attn_q_norm", d.query_width());
    add_norm(layer, d, "self_attn.k_norm", "attn_k_norm", d.key_width());
    const Scope mlp = layer.in(layer.has_any("mlp.") ? "mlp." : "block_sparse_moe.");
    add_biased_router(mlp, e, "e_score_correction_bias");
    add_experts(mlp.in("experts."), e,
                {.gate = "w1.weight", .up = "w3.weight", .down = "w2.weight"});
  }
}

}  // namespace

Family family() { return {{"minimax_m2"}, "minimax-m2", kDefaults, convert}; }

}  // namespace bitlathe::families::minimax_m2
