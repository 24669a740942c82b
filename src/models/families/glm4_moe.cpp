#include "files/io/limits.h"
#include "models/families/parts/rope.h"
#include "models/families/parts/sigmoid_experts.h"

namespace bitlathe::families::glm4_moe {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
    "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408,
    "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "topk_group": 1,
    "first_k_dense_replace": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": true})";

/// Without an embedding or head of its own, the layer uses the model's.
void add_prediction_tensors(const Scope& layer, const Decoder& d) {
  add_prediction_inputs(layer, d);
  const auto copy_if_present = [&](std::string_view source, std::string_view target,
                                   const Shape& shape) {
    if (layer.has(source)) layer.copy(source, target, shape);
  };
  const Shape table = {d.vocabulary, d.width};
  copy_if_present("embed_tokens.weight", "nextn.embed_tokens.weight", table);
  copy_if_present("shared_head.norm.weight", "nextn.shared_head_norm.weight", {d.width});
  copy_if_present("shared_head.head.weight", "nextn.shared_head_head.weight", table);
}

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  const SparseLayers sparse = read_sparse_layers(c.config, d);
  require_silu(c.config);
  describe_decoder(c, d);
  describe_sparse_layers(c, sparse);
  describe_rope(c, d, {.partial = true});

  // Multi-token-prediction layers follow the others. The config is no guide to them: transformers
  // saves their number, and drops their tensors.
  std::size_t blocks = d.layers;
  while (blocks < limits::kLayers && c.layer(blocks).has("eh_proj.weight")) ++blocks;
  c.set_size("block_count", blocks);
  if (blocks > d.layers) c.set_size("nextn_predict_layers", blocks - d.layers);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < blocks; ++i) {
    const Scope layer = c.layer(i);
    add_norm(layer, d, "input_layernorm", "attn_norm");
    add_attention(layer, d);
    if (c.config.flag("attention_bias")) add_qkv_biases(layer, d);
    if (c.config.flag("use_qk_norm")) add_head_norms(layer, d);
    add_norm(layer, d, "post_attention_layernorm", "post_attention_norm");
    add_dense_or_sparse(c, d, sparse, i);
    if (i >= d.layers) add_prediction_tensors(layer, d);
  }
}

}  // namespace

Family family() { return {{"glm4_moe"}, "glm4moe", kDefaults, convert}; }

}  // namespace bitlathe::families::glm4_moe
