#include "models/families/parts/gemma.h"

#include <fmt/format.h>

namespace bitlathe::families {

void require_tanh_gelu(const Settings& config, std::string_view key) {
  config.require_text(key, {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"});
}

void check_gemma(const Settings& config) {
  require_tanh_gelu(config, "hidden_activation");
  config.require_flag("attention_bias", false);
  config.require_flag("is_causal", true);
  // A flag in Gemma 3. Gemma 4 says "vision" where only an image's tokens look ahead.
  const Json ahead = config["use_bidirectional_attention"];
  if (ahead.is_text() ? ahead.text() != "vision" : ahead.flag_or(false)) {
    ahead.refuse(ErrorCode::Unsupported,
                 fmt::format("bitlathe converts only Gemma models that write text; for an "
                             "embedder, {}",
                             kConverterRoute));
  }
}

std::vector<bool> periodic_sliding_layers(std::size_t layers, std::size_t period) {
  std::vector<bool> slides(layers);
  for (std::size_t i = 0; i < layers; ++i) slides[i] = (i + 1) % period != 0;
  return slides;
}

std::vector<bool> read_sliding_layers(const Settings& config, std::size_t layers,
                                      std::size_t period) {
  const std::vector<std::size_t> types =
      read_layer_types(config, layers, {"full_attention", "sliding_attention"});
  if (types.empty()) return periodic_sliding_layers(layers, period);
  return {types.begin(), types.end()};
}

Rope read_full_rope(const Settings& config, std::size_t head_size) {
  // transformers passes over other keys, so nobody can tell what their author meant.
  for (const auto& [key, value] : config["rope_parameters"].members()) {
    if (value && key != "full_attention" && key != "sliding_attention") {
      value.refuse(ErrorCode::BadFile, "it belongs within full_attention or sliding_attention");
    }
  }
  Rope rope = read_rope(config, head_size, {.type = "full_attention"});
  // Here an older rope_scaling adds to rope_parameters, and does not replace them.
  if (const Json base = config["rope_parameters"]["full_attention"]["rope_theta"];
      base && !rope.parameters["rope_theta"]) {
    rope.base = positive(base);
  }
  return rope;
}

void describe_sliding_layers(const Conversion& c, const Settings& rope_config,
                             std::size_t head_size) {
  const Rope rope =
      read_rope(rope_config, head_size,
                {.type = "sliding_attention", .base_key = "rope_local_base_freq", .scaled = false});
  if (rope.kind != "default") refuse_setting(rope.parameters, "no scaling in sliding layers");
  if (rope.dimensions != head_size) refuse_setting(rope.share, "whole heads rotated");
  // llama.cpp would apply this factor to the sliding layers too.
  if (c.model().metadata.find(
          fmt::format("{}.rope.scaling.attn_factor", c.config.family().architecture)) != nullptr) {
    refuse_setting(read_full_rope(rope_config, head_size).parameters,
                   "yarn's usual attention_factor");
  }
  c.set_size("attention.sliding_window", c.config.size("sliding_window"));
  c.set_size("rope.dimension_count_swa", head_size);
  c.set_number("rope.freq_base_swa", rope.base);
}

void add_gemma_norms(const Scope& layer, const Decoder& d) {
  add_norm(layer, d, "input_layernorm", "attn_norm");
  add_norm(layer, d, "post_attention_layernorm", "post_attention_norm");
  add_norm(layer, d, "pre_feedforward_layernorm", "ffn_norm");
  add_norm(layer, d, "post_feedforward_layernorm", "post_ffw_norm");
}

}  // namespace bitlathe::families
