#include "models/families/parts/vision.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "files/io/limits.h"
#include "files/io/paths.h"

namespace bitlathe::families {
namespace {

Json read_if_present(const Conversion& c, std::string_view name) {
  const std::filesystem::path path = c.config.folder() / name;
  if (!is_present(path)) return {};
  if (c.has_weights()) c.model().files.push_back(path);
  return Json::read(path);
}

/// One number for all channels, or one for each.
std::array<float, 3> per_channel(const Json& setting) {
  const std::vector<Json> items = setting.is_array() ? setting.items() : std::vector(3, setting);
  if (items.size() != 3) setting.refuse(ErrorCode::BadFile, "three numbers are needed");
  std::array<float, 3> values = {};
  std::ranges::transform(items, values.begin(),
                         [](const Json& item) { return item.number() == 0 ? 0 : positive(item); });
  return values;
}

}  // namespace

Settings read_image_processor(const Conversion& c, std::string_view defaults,
                              std::string_view usual) {
  Json values = read_if_present(c, "processor_config.json")["image_processor"];
  if (!values) values = read_if_present(c, "preprocessor_config.json");
  if (!values) {
    c.warn(
        "the checkpoint has no preprocessor_config.json, so images are prepared as is usual "
        "for its family");
    values = Json::parse(usual, "the usual preprocessor_config.json");
  }
  return {values, defaults};
}

void describe_vision(const Conversion& c, const VisionTower& tower, const Settings& processor) {
  c.set_flag("has_vision_encoder", true);
  c.set_text("projector_type", tower.projector_type);
  c.set_size("vision.projection_dim", tower.output_width);
  c.set_size("vision.image_size", tower.image_size);
  c.set_size("vision.patch_size", tower.patch_size);
  c.set_size("vision.embedding_length", tower.width);
  c.set_size("vision.feed_forward_length", tower.feed_forward);
  c.set_size("vision.block_count", tower.layers);
  c.set_size("vision.attention.head_count", tower.heads);
  c.set_number("vision.attention.layer_norm_epsilon", tower.epsilon);

  std::array<float, 3> mean = {0, 0, 0};
  std::array<float, 3> deviation = {1, 1, 1};
  if (processor["do_normalize"].flag_or(true)) {
    mean = per_channel(processor["image_mean"]);
    deviation = per_channel(processor["image_std"]);
    if (std::ranges::count(deviation, 0.0F) != 0) {
      processor["image_std"].refuse(ErrorCode::BadFile, "numbers above 0 are needed");
    }
  }
  // llama.cpp divides bytes by 255, so any other scale moves into the mean and deviation.
  const Json factor = processor["rescale_factor"];
  const double scale = !processor["do_rescale"].flag_or(true) ? 255
                       : factor                               ? 255.0 * positive(factor)
                                                              : 1;
  for (std::size_t channel = 0; channel < 3 && std::abs(scale - 1) > 1e-6; ++channel) {
    mean.at(channel) /= static_cast<float>(scale);
    deviation.at(channel) /= static_cast<float>(scale);
  }
  c.model().metadata.set_array("clip.vision.image_mean", mean);
  c.model().metadata.set_array("clip.vision.image_std", deviation);
}

VisionTower read_tower(const Conversion& c, const Settings& vision, std::string_view projector_type,
                       float epsilon) {
  vision.require_number("num_channels", 3);
  const std::size_t width = vision.size("hidden_size", limits::kWidth);
  const std::size_t image_size = vision.size("image_size", kLargestImage);
  return {.projector_type = projector_type,
          .layers = vision.size("num_hidden_layers", limits::kLayers),
          .width = width,
          .feed_forward = vision.size("intermediate_size", limits::kWidth),
          .heads = vision.size("num_attention_heads", width),
          .image_size = image_size,
          .patch_size = vision.size("patch_size", image_size),
          .output_width = c.config.size("hidden_size"),
          .epsilon = epsilon};
}

void require_axial_rope(const Settings& vision, double base) {
  const Settings rope(vision["rope_parameters"], "{}");
  rope.require_text("rope_type", {"axial", "default"});
  (rope["rope_theta"] ? rope : vision).require_number("rope_theta", base);
}

}  // namespace bitlathe::families
