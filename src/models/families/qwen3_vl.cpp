#include "models/families/parts/qwen.h"
#include "models/families/parts/qwen_vision.h"

namespace bitlathe::families::qwen3_vl {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
    "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 500000})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  describe_qwen3_vl(c, d);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    add_dense_layer(c.layer(i), d);
    add_head_norms(c.layer(i), d);
  }
}

}  // namespace

Family family() {
  return {.model_types = {"qwen3_vl", "qwen3_vl_text"},
          .architecture = "qwen3vl",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"visual."},
          .convert_projector = convert_qwen3_vl_projector};
}

}  // namespace bitlathe::families::qwen3_vl
