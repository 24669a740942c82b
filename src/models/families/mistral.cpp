#include "models/families/parts/rope.h"

namespace bitlathe::families::mistral {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6, "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2})";

void convert(Conversion& c) {
  Decoder d = read_decoder(c.config);
  d.rotates_neighbours = true;
  require_silu(c.config);
  warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_rope(c, d, {.frequency_factors = true});

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) add_dense_layer(c.layer(i), d);
}

}  // namespace

Family family() { return {{"mistral"}, "llama", kDefaults, convert}; }

}  // namespace bitlathe::families::mistral
