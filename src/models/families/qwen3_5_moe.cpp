#include "models/families/parts/experts.h"
#include "models/families/parts/qwen.h"
#include "models/families/parts/qwen_vision.h"

namespace bitlathe::families::qwen3_5_moe {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32})";

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config, {.feed_forward = "shared_expert_intermediate_size"});
  const Experts e = read_experts(c.config, d);
  describe_experts(c, e);
  c.set_size("expert_shared_feed_forward_length", d.feed_forward);
  convert_qwen3_5(c, d, [&](const Scope& mlp) {
    add_router(mlp, e);
    add_experts(mlp.in("experts."), e);
    add_feed_forward(mlp.in("shared_expert."), d.width, d.feed_forward, "_shexp");
    mlp.add("ffn_gate_inp_shexp.weight",
            reshaped(mlp.take("shared_expert_gate.weight", {1, d.width}), {d.width}));
  });
}

}  // namespace

Family family() {
  return {.model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
          .architecture = "qwen35moe",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"visual."},
          .convert_projector = convert_qwen3_5_projector};
}

}  // namespace bitlathe::families::qwen3_5_moe
