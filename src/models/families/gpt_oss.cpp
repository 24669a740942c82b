#include <utility>

#include "models/families/parts/experts.h"
#include "models/families/parts/rope.h"

namespace bitlathe::families::gpt_oss {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 128,
    "num_experts_per_tok": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "sliding_window": 128, "attention_bias": true, "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                        "original_max_position_embeddings": 4096}})";

void describe_windows(const Conversion& c, const Decoder& d) {
  c.set_size("attention.sliding_window", c.config.size_or("sliding_window", d.positions));
  const std::vector<std::size_t> types =
      read_layer_types(c.config, d.layers, {"full_attention", "sliding_attention"});
  // Without the key, llama.cpp gives the window to even layers.
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i] != i % 2) continue;
    c.set_flags("attention.sliding_window_pattern", {types.begin(), types.end()});
    return;
  }
}

/// As floats, experts are stored inputs by outputs. As MXFP4 they have a row for each output.
StoredTensor take_experts(const Scope& experts, const Experts& e, const std::string& name,
                          std::size_t outputs, std::size_t inputs) {
  return experts.has(name + ".weight") ? experts.take(name + ".weight", {e.count, outputs, inputs})
                                       : transposed(experts.take(name, {e.count, inputs, outputs}));
}

void add_biased_experts(const Scope& experts, const Experts& e) {
  // The outputs of the gate and of the up projection take turns.
  const auto half = [&](StoredTensor both, std::size_t first) {
    return gathered(std::move(both), 1, e.feed_forward,
                    [=](std::size_t index) { return IndexRun{2 * index + first, 1}; });
  };
  const StoredTensor weights =
      take_experts(experts, e, "gate_up_proj", 2 * e.feed_forward, e.width);
  const StoredTensor biases = experts.take("gate_up_proj_bias", {e.count, 2 * e.feed_forward});
  experts.add("ffn_gate_exps.weight", half(weights, 0));
  experts.add_f32("ffn_gate_exps.bias", half(biases, 0));
  experts.add("ffn_up_exps.weight", half(weights, 1));
  experts.add_f32("ffn_up_exps.bias", half(biases, 1));
  experts.add("ffn_down_exps.weight",
              take_experts(experts, e, "down_proj", e.width, e.feed_forward));
  experts.add_f32("ffn_down_exps.bias", experts.take("down_proj_bias", {e.count, e.width}));
}

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  const Experts e = read_experts(c.config, d, {.feed_forward = "intermediate_size"});
  c.config.require_number("swiglu_alpha", 1.702);
  c.config.require_number("swiglu_limit", 7);
  describe_decoder(c, d);
  describe_experts(c, e);
  describe_windows(c, d);
  const Rope rope = read_rope(c.config, d.head_size);
  describe_rope(c, rope, {.untruncated_yarn = true});
  if (!rope.parameters["truncate"].flag_or(true)) c.set_flag("rope.scaling.yarn_truncate", false);

  add_embedding(c, d);
  add_norm(c, d, "norm", "output_norm");
  // llama.cpp needs a head here, even if it is tied.
  const bool is_tied = c.config.flag("tie_word_embeddings") && !c.has("lm_head.weight");
  c.copy(is_tied ? "embed_tokens.weight" : "lm_head.weight", "output.weight",
         {d.vocabulary, d.width});
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_norm(layer, d, "input_layernorm", "attn_norm");
    add_attention(layer, d);
    if (c.config.flag("attention_bias")) {
      add_attention_biases(layer, d);
    } else {
      layer.add("attn_output.bias", filled({d.width}, 0));
    }
    layer.copy("self_attn.sinks", "attn_sinks.weight", {d.heads});
    add_norm(layer, d, "post_attention_layernorm", "post_attention_norm");
    add_router(layer.in("mlp."), e, "router.weight");
    layer.copy("mlp.router.bias", "ffn_gate_inp.bias", {e.count});
    add_biased_experts(layer.in("mlp.experts."), e);
  }
}

}  // namespace

Family family() { return {{"gpt_oss"}, "gpt-oss", kDefaults, convert}; }

}  // namespace bitlathe::families::gpt_oss
