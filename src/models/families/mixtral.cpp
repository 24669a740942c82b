#include "models/families/parts/experts.h"
#include "models/families/parts/rope.h"

namespace bitlathe::families::mixtral {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
    "bos_token_id": 1, "eos_token_id": 2})";

void convert(Conversion& c) {
  Decoder d = read_decoder(c.config);
  d.rotates_neighbours = true;
  const Experts e = read_experts(c.config, d, {.feed_forward = "intermediate_size"});
  require_silu(c.config);
  warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_experts(c, e);
  describe_rope(c, d, {.frequency_factors = true});

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_normed_attention(layer, d);
    const Scope mlp = layer.in(layer.has_any("mlp.") ? "mlp." : "block_sparse_moe.");
    add_router(mlp, e);
    add_experts(mlp.in("experts."), e,
                {.gate = "w1.weight", .up = "w3.weight", .down = "w2.weight"});
  }
}

}  // namespace

Family family() { return {{"mixtral"}, "llama", kDefaults, convert}; }

}  // namespace bitlathe::families::mixtral
