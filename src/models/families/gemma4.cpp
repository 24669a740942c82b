#include <algorithm>

#include "core/text.h"
#include "files/io/limits.h"
#include "models/families/parts/experts.h"
#include "models/families/parts/gemma.h"
#include "models/families/parts/gemma4_vision.h"

namespace bitlathe::families::gemma4 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 512,
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": true, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
    "rope_parameters": {
      "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
      "full_attention": {
        "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

constexpr std::string_view kUnifiedDefaults = R"({
    "max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision"})";

/// The model's sizes, as one layer has them.
struct LayerSizes : Decoder {
  bool slides;
  /// The last layers may use those of an earlier one.
  bool has_keys;
  /// Otherwise its values are its keys, before their norm and rotation.
  bool has_values;
};

std::size_t count_or_zero(const Json& value, std::size_t most) {
  return value ? value.count(0, most) : 0;
}

/// Published configs give global_head_dim and the like. transformers now saves per_layer_config.
void read_head_sizes(const ModelConfig& config, std::vector<LayerSizes>& layers) {
  const Json by_layer = config["per_layer_config"];
  for (LayerSizes& layer : layers) {
    if (by_layer || layer.slides) continue;
    layer.head_size = config.size("global_head_dim", limits::kWidth);
    if (config.flag("attention_k_eq_v")) {
      layer.key_heads = config.size_or("num_global_key_value_heads", layer.key_heads);
    }
  }
  for (const auto& [number, settings] : by_layer.members()) {
    const std::size_t index = parse_number<std::size_t>(number).value_or(layers.size());
    if (index >= layers.size()) settings.refuse(ErrorCode::BadFile, "there is no such layer");
    for (const auto& [key, value] : settings.members()) {
      if (key != "head_dim" && key != "num_key_value_heads") {
        refuse_setting(value, "layers that differ in head_dim and num_key_value_heads alone");
      }
      LayerSizes& layer = layers[index];
      (key == "head_dim" ? layer.head_size : layer.key_heads) = value.count(1, limits::kWidth);
    }
  }
  for (const LayerSizes& layer : layers) {
    const LayerSizes& first = *std::ranges::find(layers, layer.slides, &LayerSizes::slides);
    const Json heads = by_layer ? by_layer : config["num_global_key_value_heads"];
    if (layer.head_size != first.head_size || layer.key_heads != first.key_heads) {
      refuse_setting(by_layer, "the same heads in all layers of a type");
    }
    if (layer.heads % layer.key_heads != 0)
      refuse_setting(heads, "key heads that divide the heads");
    if (layer.head_size % 2 != 0) {
      refuse_setting(by_layer ? by_layer : config["global_head_dim"], "heads of even size");
    }
  }
}

std::vector<LayerSizes> read_layers(const ModelConfig& config, const Decoder& d) {
  std::vector<bool> slides = read_sliding_layers(config, d.layers, 6);
  // As in transformers, whatever the config says.
  slides.back() = false;
  if (std::ranges::count(slides, true) == 0) {
    refuse_setting(config[config["layer_types"] ? "layer_types" : "num_hidden_layers"],
                   "a sliding layer before the last");
  }
  const Json shared = config["num_kv_shared_layers"];
  const std::size_t with_keys = d.layers - count_or_zero(shared, d.layers);

  std::vector<LayerSizes> layers;
  for (std::size_t i = 0; i < d.layers; ++i) {
    const bool has_keys = i < with_keys;
    const bool has_values = has_keys && (slides[i] || !config.flag("attention_k_eq_v"));
    layers.push_back({d, slides[i], has_keys, has_values});
    if (has_keys) continue;
    if (config.flag("use_double_wide_mlp")) layers[i].feed_forward *= 2;
    // transformers looks for the last layer of the same type. llama.cpp assumes where that is.
    if (with_keys < 2 || slides[with_keys - (slides[i] ? 2 : 1)] != slides[i]) {
      refuse_setting(shared, "a sliding layer and then a full one just before those that share");
    }
  }
  read_head_sizes(config, layers);
  return layers;
}

/// Sets the key to a list, if the layers differ.
void describe_by_layer(const Conversion& c, std::string_view key,
                       const std::vector<LayerSizes>& layers, std::size_t Decoder::* size) {
  std::vector<std::size_t> sizes;
  sizes.reserve(layers.size());
  for (const LayerSizes& layer : layers) sizes.push_back(layer.*size);
  if (std::ranges::min(sizes) != std::ranges::max(sizes)) c.set_sizes(key, sizes);
}

void describe_layers(const Conversion& c, const std::vector<LayerSizes>& layers) {
  const LayerSizes& full = layers.back();
  const LayerSizes& sliding = *std::ranges::find(layers, true, &LayerSizes::slides);
  describe_decoder(c, full);
  describe_by_layer(c, "feed_forward_length", layers, &Decoder::feed_forward);
  describe_by_layer(c, "attention.head_count_kv", layers, &Decoder::key_heads);
  c.set_size("attention.key_length_swa", sliding.head_size);
  c.set_size("attention.value_length_swa", sliding.head_size);
  c.set_size("attention.shared_kv_layers",
             std::ranges::count(layers, false, &LayerSizes::has_keys));
  std::vector<bool> slides(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) slides[i] = layers[i].slides;
  c.set_flags("attention.sliding_window_pattern", slides);

  const Settings usual({}, kDefaults);
  const Settings& rope_config = c.config["rope_parameters"] ? c.config : usual;
  const Rope rope = read_full_rope(rope_config, full.head_size);
  describe_rope(c, rope, {.frequency_factors = true});
  // llama.cpp does not load this architecture without factors.
  if (rope.kind != "proportional" && rope.kind != "llama3") {
    c.add("rope_freqs.weight", filled({full.head_size / 2}, 1));
  }
  describe_sliding_layers(c, rope_config, sliding.head_size);
}

void add_layer_attention(const Scope& scope, const LayerSizes& layer) {
  const Scope attention = scope.in("self_attn.", "attn_");
  attention.copy("q_proj.weight", "q.weight", {layer.query_width(), layer.width});
  attention.copy("q_norm.weight", "q_norm.weight", {layer.head_size});
  if (layer.has_keys) {
    attention.copy("k_proj.weight", "k.weight", {layer.key_width(), layer.width});
    attention.copy("k_norm.weight", "k_norm.weight", {layer.head_size});
  } else {
    // Published checkpoints hold these, though nothing reads them.
    for (const std::string_view unused : {"k_proj.", "k_norm.", "v_proj."})
      attention.ignore(unused);
  }
  if (layer.has_values) {
    attention.copy("v_proj.weight", "v.weight", {layer.key_width(), layer.width});
  }
  attention.copy("o_proj.weight", "output.weight", {layer.width, layer.query_width()});
}

/// Each layer has these beside its dense feed-forward.
void add_mixtures(const Conversion& c, const Decoder& d) {
  const bool is_older = !c.config["moe_intermediate_size"] && c.config["expert_intermediate_size"];
  const Experts e = read_experts(
      c.config, d,
      {.used = "top_k_experts",
       .feed_forward = is_older ? "expert_intermediate_size" : "moe_intermediate_size"});
  describe_experts(c, e);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_router(layer, e, "router.proj.weight");
    layer.copy("router.scale", "ffn_gate_inp.scale", {d.width});
    layer.copy("router.per_expert_scale", "ffn_down_exps.scale", {e.count});
    add_experts(layer.in("experts."), e);
    add_norm(layer, d, "pre_feedforward_layernorm_2", "pre_ffw_norm_2");
    add_norm(layer, d, "post_feedforward_layernorm_1", "post_ffw_norm_1");
    add_norm(layer, d, "post_feedforward_layernorm_2", "post_ffw_norm_2");
  }
}

/// A second table holds `size` values for each token and layer, which that layer gates and adds.
void add_per_layer_embeddings(const Conversion& c, const Decoder& d) {
  const std::size_t size = count_or_zero(c.config["hidden_size_per_layer_input"], limits::kWidth);
  c.set_size("embedding_length_per_layer_input", size);
  if (size == 0) return;
  const std::size_t rows = c.config.size("vocab_size_per_layer_input", limits::kVocabulary);
  if (rows < d.vocabulary) {
    refuse_setting(c.config["vocab_size_per_layer_input"], "a row for every token");
  }
  const StoredTensor table = c.take("embed_tokens_per_layer.weight", {rows, d.layers * size});
  c.add("per_layer_token_embd.weight", sliced(table, 0, 0, d.vocabulary));
  c.copy("per_layer_model_projection.weight", "per_layer_model_proj.weight",
         {d.layers * size, d.width});
  add_norm(c, d, "per_layer_projection_norm", "per_layer_proj_norm", size);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    layer.copy("per_layer_input_gate.weight", "inp_gate.weight", {size, d.width});
    layer.copy("per_layer_projection.weight", "proj.weight", {d.width, size});
    add_norm(layer, d, "post_per_layer_input_norm", "post_norm");
  }
}

void convert(Conversion& c) {
  if (c.config.model_type().starts_with("gemma4_unified")) c.config.add_defaults(kUnifiedDefaults);
  const Decoder d = read_decoder(c.config);
  check_gemma(c.config);
  const std::vector<LayerSizes> layers = read_layers(c.config, d);
  describe_layers(c, layers);
  // llama.cpp would assume 30.
  const Json cap = c.config["final_logit_softcapping"];
  c.set_number("final_logit_softcapping", cap ? positive(cap) : 0);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_gemma_norms(layer, d);
    add_layer_attention(layer, layers[i]);
    add_feed_forward(layer.in("mlp."), d.width, layers[i].feed_forward);
    layer.copy("layer_scalar", "layer_output_scale.weight", {1});
  }
  if (c.config.flag("enable_moe_block")) add_mixtures(c, d);
  add_per_layer_embeddings(c, d);

  for (const std::string_view audio : {"audio_tower.", "embed_audio."}) {
    if (c.has_any(audio)) c.warn("the audio tower was left out; bitlathe cannot convert it");
    c.ignore(audio);
  }
}

}  // namespace

Family family() {
  return {.model_types = {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"},
          .architecture = "gemma4",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"vision_tower.", "embed_vision.", "vision_embedder."},
          .convert_projector = convert_projector};
}

}  // namespace bitlathe::families::gemma4
