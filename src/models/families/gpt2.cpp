#include "files/io/limits.h"
#include "models/families/parts/decoder.h"

namespace bitlathe::families::gpt2 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
    "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "bos_token_id": 50256,
    "eos_token_id": 50256})";

/// GPT-2's Conv1D is stored inputs by outputs.
void add_conv1d(const Scope& conv, std::size_t inputs, std::size_t outputs) {
  conv.add("weight", transposed(conv.take("weight", {inputs, outputs})));
  conv.copy("bias", "bias", {outputs});
}

void convert(Conversion& c) {
  const ModelConfig& config = c.config;
  const std::size_t width = config.size("n_embd", limits::kWidth);
  const std::size_t heads = config.size("n_head", limits::kWidth);
  const Decoder d = {.layers = config.size("n_layer", limits::kLayers),
                     .positions = config.size("n_positions"),
                     .width = width,
                     .feed_forward = config.size_or("n_inner", 4 * width),
                     .vocabulary = config.vocabulary_size(),
                     .heads = heads,
                     .key_heads = heads,
                     .head_size = width / heads,
                     .epsilon = positive(config["layer_norm_epsilon"])};
  require_heads_fill_width(config, d, "n_head");
  config.require_text("activation_function", {"gelu_new", "gelu_fast", "gelu_pytorch_tanh"});
  config.require_flag("scale_attn_weights", true);
  config.require_flag("scale_attn_by_inverse_layer_idx", false);
  config.require_flag("add_cross_attention", false);
  describe_sizes(c, d);
  c.set_number("attention.layer_norm_epsilon", d.epsilon);

  add_embedding(c, d, "wte.weight");
  c.add_f32("position_embd.weight", c.take("wpe.weight", {d.positions, width}));
  c.copy_with_bias("ln_f", "output_norm", {width});
  add_head(c, d, "wte.weight");
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i, "h.");
    layer.copy_with_bias("ln_1", "attn_norm", {width});
    add_conv1d(layer.in("attn.c_attn.", "attn_qkv."), width, 3 * width);
    add_conv1d(layer.in("attn.c_proj.", "attn_output."), width, width);
    layer.copy_with_bias("ln_2", "ffn_norm", {width});
    add_conv1d(layer.in("mlp.c_fc.", "ffn_up."), width, d.feed_forward);
    add_conv1d(layer.in("mlp.c_proj.", "ffn_down."), d.feed_forward, width);
    // Causal masks, which older versions of transformers saved.
    layer.ignore("attn.bias");
    layer.ignore("attn.masked_bias");
  }
}

}  // namespace

Family family() { return {{"gpt2"}, "gpt2", kDefaults, convert, "transformer."}; }

}  // namespace bitlathe::families::gpt2
