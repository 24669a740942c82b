#include "models/families/parts/gemma4_vision.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <utility>

#include "files/io/limits.h"
#include "models/families/parts/gemma.h"
#include "models/families/parts/vision.h"

namespace bitlathe::families::gemma4 {
namespace {

/// Images keep their shape, so nothing uses image_size, but llama.cpp needs one.
constexpr std::string_view kVisionDefaults = R"({
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
    "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "rms_norm_eps": 1e-6,
    "patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240,
    "mm_embed_dim": 3840, "mm_posemb_size": 1120, "image_size": 224})";

constexpr std::string_view kProcessorDefaults = R"({
    "do_normalize": false, "image_mean": 0, "image_std": 1, "max_soft_tokens": 280})";

/// The checkpoint has a patch pixel by pixel along `axis`, and llama.cpp colour by colour.
StoredTensor by_colour(StoredTensor source, std::size_t axis, std::size_t patch) {
  return interleaved(std::move(source), axis, {.rows = patch * patch, .columns = 3});
}

/// Its inputs and outputs may each be clamped.
void add_linear(const Scope& linear, const Settings& vision, const Shape& shape) {
  linear.copy("linear.weight", "weight", shape);
  if (!vision.flag("use_clipped_linears")) return;
  for (const std::string_view bound : {"input_min", "input_max", "output_min", "output_max"}) {
    // No bound is saved as infinity, and a model's tensors must be finite.
    linear.add(bound, mapped(reshaped(linear.take(bound, {}), {1}), [](std::span<float> values) {
                 for (float& value : values) value = std::clamp(value, -FLT_MAX, FLT_MAX);
               }));
  }
}

void add_tower_layer(const Scope& layer, const Settings& vision, const VisionTower& tower) {
  const std::size_t width = tower.width;
  const std::size_t head_size = vision.size("head_dim", limits::kWidth);
  const std::size_t queries = tower.heads * head_size;
  const std::size_t keys = vision.size("num_key_value_heads", tower.heads) * head_size;
  layer.copy("input_layernorm.weight", "ln1.weight", {width});
  add_linear(layer.in("self_attn.q_proj.", "attn_q."), vision, {queries, width});
  add_linear(layer.in("self_attn.k_proj.", "attn_k."), vision, {keys, width});
  add_linear(layer.in("self_attn.v_proj.", "attn_v."), vision, {keys, width});
  add_linear(layer.in("self_attn.o_proj.", "attn_out."), vision, {width, queries});
  layer.copy("self_attn.q_norm.weight", "attn_q_norm.weight", {head_size});
  layer.copy("self_attn.k_norm.weight", "attn_k_norm.weight", {head_size});
  layer.copy("post_attention_layernorm.weight", "attn_post_norm.weight", {width});
  layer.copy("pre_feedforward_layernorm.weight", "ln2.weight", {width});
  add_linear(layer.in("mlp.gate_proj.", "ffn_gate."), vision, {tower.feed_forward, width});
  add_linear(layer.in("mlp.up_proj.", "ffn_up."), vision, {tower.feed_forward, width});
  add_linear(layer.in("mlp.down_proj.", "ffn_down."), vision, {width, tower.feed_forward});
  layer.copy("post_feedforward_layernorm.weight", "ffn_post_norm.weight", {width});
}

void convert_tower(const Conversion& c, const Settings& vision, const Settings& processor) {
  require_tanh_gelu(vision, "hidden_activation");
  require_axial_rope(vision, 100);
  const VisionTower tower = read_tower(c, vision, "gemma4v", positive(vision["rms_norm_eps"]));
  const std::size_t key_heads = vision.size("num_key_value_heads", tower.heads);
  if (tower.heads % key_heads != 0) {
    refuse_setting(vision["num_key_value_heads"], "key heads that divide the heads");
  }
  if (vision.size("head_dim") % 4 != 0) refuse_setting(vision["head_dim"], "a multiple of 4");
  describe_vision(c, tower, processor);
  c.set_flag("use_gelu", true);
  c.set_size("vision.attention.head_count_kv", key_heads);
  c.set_size("vision.attention.head_dim", vision.size("head_dim"));

  const std::size_t width = tower.width;
  const std::size_t patch = tower.patch_size;
  const Scope v = c.in("vision_tower.", "v.");
  const StoredTensor kernel =
      v.take("patch_embedder.input_proj.weight", {width, 3 * patch * patch});
  v.add_f32("patch_embd.weight", reshaped(by_colour(kernel, 1, patch), {width, 3, patch, patch}));
  v.add_f32("position_embd.weight", v.take("patch_embedder.position_embedding_table",
                                           {2, vision.size("position_embedding_size"), width}));
  for (std::size_t i = 0; i < tower.layers; ++i) {
    add_tower_layer(v.layer(i, "encoder.layers."), vision, tower);
  }
  if (vision.flag("standardize")) {
    v.copy("std_bias", "std_bias", {width});
    v.copy("std_scale", "std_scale", {width});
  }
  c.copy("embed_vision.embedding_projection.weight", "mm.input_projection.weight",
         {tower.output_width, width});
}

void convert_unified(const Conversion& c, const Settings& vision, const Settings& processor) {
  const std::size_t width = vision.size("mm_embed_dim", limits::kWidth);
  const VisionTower tower = {.projector_type = "gemma4uv",
                             .layers = 0,
                             .width = width,
                             .feed_forward = 0,
                             .heads = 0,
                             .image_size = vision.size("image_size"),
                             .patch_size = vision.size("patch_size", kLargestImage),
                             .output_width = c.config.size("hidden_size"),
                             .epsilon = positive(vision["rms_norm_eps"])};
  describe_vision(c, tower, processor);

  // The published names, or else those that transformers gives them as it loads.
  const bool is_published = c.has_any("vision_embedder.");
  const Scope v = c.in(is_published ? "vision_embedder." : "embed_vision.", "v.");
  const std::size_t patch = tower.patch_size * vision.size("pooling_kernel_size", kLargestImage);
  const std::size_t inputs = 3 * patch * patch;
  for (const std::string_view part : {"weight", "bias"}) {
    const Scope norm = v.in("patch_ln1.", "patch_norm.1.");
    norm.add(part, by_colour(norm.take(part, {inputs}), 0, patch));
  }
  v.add("patch_embd.weight", by_colour(v.take("patch_dense.weight", {width, inputs}), 1, patch));
  v.copy("patch_dense.bias", "patch_embd.bias", {width});
  v.copy_with_bias("patch_ln2", "patch_norm.2", {width});
  const std::size_t positions = vision.size("mm_posemb_size");
  const StoredTensor table = v.take("pos_embedding", {positions, 2, width});
  v.add_f32("position_embd.weight", stacked({selected(table, 1, 0), selected(table, 1, 1)}));
  v.copy_with_bias("pos_norm", "patch_norm.3", {width});
  c.in(is_published ? "embed_vision." : "embed_vision.multimodal_embedder.")
      .copy("embedding_projection.weight", "mm.input_projection.weight",
            {tower.output_width, width});
}

/// llama.cpp reads none of these settings.
void warn_of_differences(const Conversion& c, const Settings& processor, bool is_unified) {
  c.warn(fmt::format(
      "llama.cpp gives an image 70 to 1120 tokens, by its size, and ignores max_soft_tokens; run "
      "it with --image-min-tokens {0} --image-max-tokens {0} for about as many as transformers "
      "gives",
      processor.size("max_soft_tokens")));
  // It tells E2B and E4B, where an image's tokens do not look ahead, by their width.
  const std::size_t width = c.config.size("hidden_size");
  const bool looks_ahead = is_unified || (width != 1536 && width != 2560);
  if (looks_ahead != c.config["use_bidirectional_attention"].is_text()) {
    c.warn(fmt::format(
        "llama.cpp ignores use_bidirectional_attention, and runs an image's tokens {} it, so "
        "answers about images will differ",
        looks_ahead ? "with" : "without"));
  }
  if (c.config["hidden_size_per_layer_input"].number_or(0) != 0 &&
      c.config["pad_token_id"].number_or(0) != 0) {
    c.warn(
        "llama.cpp gives an image the per-layer embeddings of token 0, not of pad_token_id, so "
        "answers about images will differ");
  }
}

}  // namespace

void convert_projector(Conversion& c) {
  const Settings vision(c.config.top()["vision_config"], kVisionDefaults);
  const Settings processor = read_image_processor(c, kProcessorDefaults);
  const bool is_unified = c.config.model_type() == "gemma4_unified";
  (is_unified ? convert_unified : convert_tower)(c, vision, processor);
  c.set_size("vision.projector.scale_factor", vision.size("pooling_kernel_size", kLargestImage));
  warn_of_differences(c, processor, is_unified);
}

}  // namespace bitlathe::families::gemma4
