#include "models/families/parts/reranker.h"
#include "models/families/parts/rope.h"

namespace bitlathe::families::qwen3 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  if (c.config.flag("use_sliding_window")) warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_rope(c, d);

  add_embedding(c, d);
  add_norm(c, d, "norm", "output_norm");
  add_qwen_heads(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    add_dense_layer(c.layer(i), d);
    add_head_norms(c.layer(i), d);
  }
}

}  // namespace

Family family() { return {{"qwen3"}, "qwen3", kDefaults, convert}; }

}  // namespace bitlathe::families::qwen3
