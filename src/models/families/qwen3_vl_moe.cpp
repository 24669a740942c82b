#include "models/families/parts/qwen.h"
#include "models/families/parts/qwen_vision.h"

namespace bitlathe::families::qwen3_vl_moe {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
    "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6, "rope_theta": 500000, "moe_intermediate_size": 1408, "num_experts": 60,
    "num_experts_per_tok": 4})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  describe_qwen3_vl(c, d);

  add_outer_tensors(c, d);
  add_qwen3_expert_layers(c, d);
}

}  // namespace

Family family() {
  return {.model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"},
          .architecture = "qwen3vlmoe",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"visual."},
          .convert_projector = convert_qwen3_vl_projector};
}

}  // namespace bitlathe::families::qwen3_vl_moe
