#include <algorithm>
#include <cmath>
#include <utility>

#include "models/families/parts/gemma.h"
#include "models/families/parts/vision.h"

namespace bitlathe::families::gemma3 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true, "pad_token_id": 0,
    "eos_token_id": 1, "bos_token_id": 2})";

constexpr std::string_view kVisionDefaults = R"({
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6})";

/// transformers and llama.cpp both assume it.
constexpr std::size_t kUsualPeriod = 6;

/// llama.cpp reads no query_pre_attn_scalar. It takes the size of a head, except in a model with
/// as many layers as Gemma 3 27B. The queries' norm makes up any difference.
float query_gain(const ModelConfig& config, const Decoder& d) {
  const std::size_t assumed = d.layers == 62 ? d.width / d.heads : d.head_size;
  return std::sqrt(static_cast<float>(assumed) / positive(config["query_pre_attn_scalar"]));
}

void convert(Conversion& c) {
  const ModelConfig& config = c.config;
  Decoder d = read_decoder(config);
  d.norm_offset = 1;
  check_gemma(config);
  describe_decoder(c, d);
  describe_rope(c, read_full_rope(config, d.head_size));
  const std::vector<bool> slides =
      read_sliding_layers(config, d.layers, config.size_or("sliding_window_pattern", kUsualPeriod));
  if (std::ranges::count(slides, true) != 0) {
    describe_sliding_layers(c, config, d.head_size);
    if (slides != periodic_sliding_layers(d.layers, kUsualPeriod)) {
      c.set_flags("attention.sliding_window_pattern", slides);
    }
  }
  // transformers caps no logits in the multimodal model, and attention scores in neither.
  if (config["final_logit_softcapping"] && config.model_type() == "gemma3_text") {
    c.set_number("final_logit_softcapping", positive(config["final_logit_softcapping"]));
  }

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_gemma_norms(layer, d);
    add_attention(layer, d);
    const StoredTensor query_norm = layer.take("self_attn.q_norm.weight", {d.head_size});
    layer.add("attn_q_norm.weight", times(plus(query_norm, 1), query_gain(config, d)));
    add_norm(layer, d, "self_attn.k_norm", "attn_k_norm", d.head_size);
    add_feed_forward(layer.in("mlp."), d.width, d.feed_forward);
  }
}

/// The side of the square of patches whose mean is one token.
std::size_t pooled_side(const ModelConfig& config, const VisionTower& tower) {
  const Settings outer(config.top(), R"({"mm_tokens_per_image": 256})");
  const std::size_t tokens = outer.size("mm_tokens_per_image");
  const std::size_t patches = tower.image_size / tower.patch_size;
  const auto side = static_cast<std::size_t>(std::sqrt(tokens));
  if (side * side != tokens || side > patches || patches % side != 0) {
    refuse_setting(outer["mm_tokens_per_image"], "a square of tokens that divides the patches");
  }
  return patches / side;
}

void add_siglip_layer(const Scope& layer, const VisionTower& tower) {
  const std::size_t width = tower.width;
  layer.copy_with_bias("layer_norm1", "ln1", {width});
  layer.copy_with_bias("self_attn.q_proj", "attn_q", {width, width});
  layer.copy_with_bias("self_attn.k_proj", "attn_k", {width, width});
  layer.copy_with_bias("self_attn.v_proj", "attn_v", {width, width});
  layer.copy_with_bias("self_attn.out_proj", "attn_out", {width, width});
  layer.copy_with_bias("layer_norm2", "ln2", {width});
  // Old files have these two names the wrong way round, and llama.cpp takes a square for that.
  const bool swapped = tower.feed_forward == width;
  layer.copy_with_bias("mlp.fc1", swapped ? "ffn_down" : "ffn_up", {tower.feed_forward, width});
  layer.copy_with_bias("mlp.fc2", swapped ? "ffn_up" : "ffn_down", {width, tower.feed_forward});
}

void convert_projector(Conversion& c) {
  const Settings vision(c.config.top()["vision_config"], kVisionDefaults);
  vision.require_text("model_type", {"siglip_vision_model"});
  require_tanh_gelu(vision, "hidden_act");
  const VisionTower tower = read_tower(c, vision, "gemma3", positive(vision["layer_norm_eps"]));
  if (tower.width % tower.heads != 0) {
    refuse_setting(vision["num_attention_heads"], "heads that divide the width");
  }
  const Settings processor = read_image_processor(c, R"({"image_mean": 0.5, "image_std": 0.5})");
  if (processor.flag("do_pan_and_scan")) {
    c.warn("llama.cpp ignores do_pan_and_scan, so it sees each image whole and in no crops");
  }
  describe_vision(c, tower, processor);
  c.set_flag("use_gelu", true);
  c.set_size("vision.projector.scale_factor", pooled_side(c.config, tower));

  const std::size_t width = tower.width;
  const std::size_t patch = tower.patch_size;
  const std::size_t patches = tower.image_size / patch;
  const bool is_nested = c.has_any("vision_tower.vision_model.");
  const Scope v = c.in(is_nested ? "vision_tower.vision_model." : "vision_tower.", "v.");
  v.add_f32("patch_embd.weight",
            v.take("embeddings.patch_embedding.weight", {width, 3, patch, patch}));
  v.copy("embeddings.patch_embedding.bias", "patch_embd.bias", {width});
  v.add_f32("position_embd.weight",
            v.take("embeddings.position_embedding.weight", {patches * patches, width}));
  for (std::size_t i = 0; i < tower.layers; ++i) {
    add_siglip_layer(v.layer(i, "encoder.layers."), tower);
  }
  v.copy_with_bias("post_layernorm", "post_ln", {width});
  // SigLIP's own pooling, which Gemma does not use.
  v.ignore("head.");

  const Scope mm = c.in("multi_modal_projector.", "mm.");
  mm.add("soft_emb_norm.weight", plus(mm.take("mm_soft_emb_norm.weight", {width}), 1));
  // llama.cpp transposes this as it runs, which not every back end can do with BF16.
  StoredTensor projection = mm.take("mm_input_projection_weight", {width, tower.output_width});
  mm.add("input_projection.weight", rounded_to(std::move(projection), DType::F16));
}

}  // namespace

Family family() {
  return {.model_types = {"gemma3", "gemma3_text"},
          .architecture = "gemma3",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"vision_tower.", "multi_modal_projector."},
          .convert_projector = convert_projector};
}

}  // namespace bitlathe::families::gemma3
