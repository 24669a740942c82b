#include "models/families/parts/qwen.h"
#include "models/families/parts/qwen_vision.h"

namespace bitlathe::families::qwen3_5 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  convert_qwen3_5(c, d, [&](const Scope& mlp) { add_feed_forward(mlp, d.width, d.feed_forward); });
}

}  // namespace

Family family() {
  return {.model_types = {"qwen3_5", "qwen3_5_text"},
          .architecture = "qwen35",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"visual."},
          .convert_projector = convert_qwen3_5_projector};
}

}  // namespace bitlathe::families::qwen3_5
