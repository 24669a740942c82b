#include "models/families/parts/qwen.h"

namespace bitlathe::families::qwen3_moe {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6, "sliding_window": 4096, "moe_intermediate_size": 768, "num_experts": 128,
    "num_experts_per_tok": 8, "norm_topk_prob": false})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  c.config.require_flag("norm_topk_prob", true);
  if (c.config.flag("use_sliding_window")) warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_rope(c, d);

  add_outer_tensors(c, d);
  add_qwen3_expert_layers(c, d);
}

}  // namespace

Family family() { return {{"qwen3_moe"}, "qwen3moe", kDefaults, convert}; }

}  // namespace bitlathe::families::qwen3_moe
