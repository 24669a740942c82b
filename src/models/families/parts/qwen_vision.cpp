#include "models/families/parts/qwen_vision.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "files/io/limits.h"
#include "models/families/parts/vision.h"

namespace bitlathe::families {
namespace {

constexpr std::string_view kQwenTowerDefaults = R"({
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
    "out_hidden_size": 3584, "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24]})";

/// The image processor is Qwen2-VL's, and so are its defaults.
constexpr std::string_view kQwenProcessorDefaults = R"({
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "size": {"shortest_edge": 3136, "longest_edge": 1003520}})";

constexpr std::string_view kQwenPublishedProcessor = R"({
    "image_mean": 0.5, "image_std": 0.5,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216}})";

/// From a layer of the tower to the number of its merger.
using Deepstack = std::map<std::size_t, std::size_t>;

Settings qwen_tower_settings(const ModelConfig& config) {
  return {config.top()["vision_config"], kQwenTowerDefaults};
}

/// As in transformers, a merger for a layer that the tower lacks is never run. One that would
/// feed the last text layer reaches no text token, and makes llama.cpp abort.
Deepstack read_deepstack(const ModelConfig& config) {
  const Settings vision = qwen_tower_settings(config);
  Deepstack deepstack;
  const std::vector<Json> layers = vision["deepstack_visual_indexes"].items();
  for (std::size_t merger = 0; merger < layers.size(); ++merger) {
    const std::size_t layer = layers[merger].count();
    if (layer < vision.size("depth")) deepstack.emplace(layer, merger);
  }
  while (deepstack.size() >= config.size("num_hidden_layers")) {
    deepstack.erase(deepstack.rbegin()->first);
  }
  return deepstack;
}

VisionTower read_qwen_tower(const ModelConfig& config, const Settings& vision) {
  vision.require_text("hidden_act", {"gelu_pytorch_tanh", "gelu_new", "gelu"});
  vision.require_number("in_channels", 3);
  vision.require_number("spatial_merge_size", 2);
  vision.require_number("temporal_patch_size", 2);
  Settings(vision["rope_parameters"], "{}").require_number("rope_theta", 10000);
  vision.require_number("rope_theta", 10000);

  const std::size_t positions = vision.size("num_position_embeddings", limits::kWidth);
  const auto side = static_cast<std::size_t>(std::sqrt(static_cast<double>(positions)));
  if (side * side != positions) refuse_setting(vision["num_position_embeddings"], "a square");
  const std::size_t patch_size = vision.size("patch_size", limits::kWidth);
  const VisionTower tower = {.projector_type = "qwen3vl_merger",
                             .layers = vision.size("depth", limits::kLayers),
                             .width = vision.size("hidden_size", limits::kWidth),
                             .feed_forward = vision.size("intermediate_size", limits::kWidth),
                             .heads = vision.size("num_heads", limits::kWidth),
                             .image_size = side * patch_size,
                             .patch_size = patch_size,
                             .output_width = config.size("hidden_size"),
                             .epsilon = 1e-6F};
  if (tower.width % (4 * tower.heads) != 0) {
    refuse_setting(vision["num_heads"], "heads whose size is a multiple of 4");
  }
  if (vision.size("out_hidden_size") != tower.output_width) {
    vision["out_hidden_size"].refuse(
        ErrorCode::BadFile,
        fmt::format("the text model's hidden_size, {}, is needed", tower.output_width));
  }
  return tower;
}

/// An image keeps its shape, and is scaled to an area between two limits. The config calls them
/// edges, but they count pixels.
void describe_qwen_resizing(const Conversion& c, const Settings& processor) {
  const auto limit = [&](std::string_view older_key, std::string_view key) {
    if (processor[older_key]) return processor[older_key];
    const Json size = processor["size"];
    return size[older_key] ? size[older_key] : size[key];
  };
  const std::size_t least = limit("min_pixels", "shortest_edge").count(0, kLargestSize);
  const std::size_t most = limit("max_pixels", "longest_edge").count(least);
  c.set_size("vision.image_min_pixels", std::max<std::size_t>(least, 1));
  c.set_size("vision.image_max_pixels", std::clamp<std::size_t>(most, 1, kLargestSize));
  constexpr double kBicubic = 3;
  if (!processor["do_resize"].flag_or(true) ||
      processor["resample"].number_or(kBicubic) != kBicubic) {
    c.warn("llama.cpp ignores do_resize and resample, and resizes images with a bicubic filter");
  }
}

/// Makes one token of four patches.
void add_qwen_merger(const Scope& merger, const VisionTower& tower, std::string_view first,
                     std::string_view second) {
  const std::size_t merged = 4 * tower.width;
  merger.copy_with_bias("linear_fc1", first, {merged, merged});
  merger.copy_with_bias("linear_fc2", second, {tower.output_width, merged});
}

void convert_qwen_tower(const Conversion& c, const Deepstack& deepstack) {
  const Settings vision = qwen_tower_settings(c.config);
  const VisionTower tower = read_qwen_tower(c.config, vision);
  const Settings processor =
      read_image_processor(c, kQwenProcessorDefaults, kQwenPublishedProcessor);
  describe_vision(c, tower, processor);
  describe_qwen_resizing(c, processor);
  c.set_flag("use_gelu", true);
  c.set_size("vision.spatial_merge_size", 2);

  const std::size_t width = tower.width;
  const Scope visual = c.in("visual.", "v.");
  // llama.cpp has a convolution for each of a patch's two frames.
  const StoredTensor patches =
      visual.take("patch_embed.proj.weight", {width, 3, 2, tower.patch_size, tower.patch_size});
  visual.add_f32("patch_embd.weight", selected(patches, 2, 0));
  visual.add_f32("patch_embd.weight.1", selected(patches, 2, 1));
  visual.copy("patch_embed.proj.bias", "patch_embd.bias", {width});
  visual.add_f32("position_embd.weight",
                 visual.take("pos_embed.weight", {vision.size("num_position_embeddings"), width}));
  std::vector<bool> has_merger(tower.layers);
  for (std::size_t i = 0; i < tower.layers; ++i) {
    const Scope layer = visual.layer(i, "blocks.");
    layer.copy_with_bias("norm1", "ln1", {width});
    layer.copy_with_bias("attn.qkv", "attn_qkv", {3 * width, width});
    layer.copy_with_bias("attn.proj", "attn_out", {width, width});
    layer.copy_with_bias("norm2", "ln2", {width});
    layer.copy_with_bias("mlp.linear_fc1", "ffn_up", {tower.feed_forward, width});
    layer.copy_with_bias("mlp.linear_fc2", "ffn_down", {width, tower.feed_forward});
    if (!deepstack.contains(i)) continue;
    has_merger[i] = true;
    const Scope merger = visual.in(fmt::format("deepstack_merger_list.{}.", deepstack.at(i)),
                                   fmt::format("deepstack.{}.", i));
    merger.copy_with_bias("norm", "norm", {4 * width});
    add_qwen_merger(merger, tower, "fc1", "fc2");
  }
  c.set_flags("vision.is_deepstack_layers", has_merger);
  visual.copy_with_bias("merger.norm", "post_ln", {width});
  add_qwen_merger(c.in("visual.merger."), tower, "mm.0", "mm.2");
}

}  // namespace

std::size_t count_deepstack_layers(const ModelConfig& config) {
  return config.top()["vision_config"] ? read_deepstack(config).size() : 0;
}

void convert_qwen3_vl_projector(Conversion& c) { convert_qwen_tower(c, read_deepstack(c.config)); }

void convert_qwen3_5_projector(Conversion& c) { convert_qwen_tower(c, {}); }

}  // namespace bitlathe::families
