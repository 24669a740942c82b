#include "models/families/parts/rope.h"

namespace bitlathe::families::qwen2 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6, "sliding_window": 4096})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  require_heads_fill_width(c.config, d);
  require_silu(c.config);
  if (c.config.flag("use_sliding_window")) warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_rope(c, d);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    add_dense_layer(c.layer(i), d);
    add_qkv_biases(c.layer(i), d);
  }
}

}  // namespace

Family family() { return {{"qwen2"}, "qwen2", kDefaults, convert}; }

}  // namespace bitlathe::families::qwen2
