#include <fmt/format.h>

#include "models/families/parts/rope.h"

namespace bitlathe::families::phi3 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "bos_token_id": 1,
    "eos_token_id": 32000})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  require_silu(c.config);
  require_heads_fill_width(c.config, d);
  warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  // Older releases of llama.cpp need the key.
  c.set_size("attention.sliding_window", c.config.size_or("sliding_window", 0));

  Rope rope = read_rope(c.config, d.head_size);
  // The first checkpoints gave it these names.
  if (rope.kind == "su" || rope.kind == "yarn") rope.kind = "longrope";
  describe_rope(c, rope, {.partial = true, .longrope = true});
  if (rope.kind == "longrope") {
    c.warn(fmt::format(
        "llama.cpp picks the longrope factors by the size of its context, not of the "
        "text, so texts of up to {0} tokens match transformers only with -c {0} or less",
        c.config.size_or("original_max_position_embeddings", d.positions)));
  }

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_norm(layer, d, "input_layernorm", "attn_norm");
    layer.copy("self_attn.qkv_proj.weight", "attn_qkv.weight",
               {d.width + 2 * d.key_width(), d.width});
    layer.copy("self_attn.o_proj.weight", "attn_output.weight", {d.width, d.width});
    add_norm(layer, d, "post_attention_layernorm", "ffn_norm");
    layer.copy("mlp.gate_up_proj.weight", "ffn_up.weight", {2 * d.feed_forward, d.width});
    layer.copy("mlp.down_proj.weight", "ffn_down.weight", {d.width, d.feed_forward});
  }
}

}  // namespace

Family family() { return {{"phi3"}, "phi3", kDefaults, convert}; }

}  // namespace bitlathe::families::phi3
