#include "models/families/parts/rope.h"

namespace bitlathe::families::granite {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
    "logits_scaling": 1, "bos_token_id": 1, "eos_token_id": 2})";

void convert(Conversion& c) {
  Decoder d = read_decoder(c.config);
  d.rotates_neighbours = true;
  require_silu(c.config);
  describe_decoder(c, d);
  describe_rope(c, d, {.frequency_factors = true});
  c.set_number("embedding_scale", positive(c.config["embedding_multiplier"]));
  c.set_number("attention.scale", positive(c.config["attention_multiplier"]));
  c.set_number("residual_scale", positive(c.config["residual_multiplier"]));
  c.set_number("logit_scale", positive(c.config["logits_scaling"]));

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_dense_layer(layer, d);
    if (c.config.flag("attention_bias")) add_attention_biases(layer, d);
    if (c.config.flag("mlp_bias")) add_feed_forward_biases(layer.in("mlp."), d);
  }
}

}  // namespace

Family family() { return {{"granite"}, "granite", kDefaults, convert}; }

}  // namespace bitlathe::families::granite
