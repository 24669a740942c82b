// What the projectors of all families have in common. Their architecture is "clip".
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "models/conversion.h"

namespace bitlathe::families {

struct VisionTower {
  /// llama.cpp's name for the graph, such as "gemma3".
  std::string_view projector_type;
  std::size_t layers;
  std::size_t width;
  std::size_t feed_forward;
  std::size_t heads;
  /// In pixels.
  std::size_t image_size;
  std::size_t patch_size;
  /// The width of the text model.
  std::size_t output_width;
  float epsilon;
};

/// The image processor's settings, from processor_config.json or preprocessor_config.json.
/// `defaults` is JSON, and holds at least image_mean and image_std. `usual` stands in for a missing
/// file, where the family's published settings are not the defaults.
Settings read_image_processor(const Conversion& c, std::string_view defaults,
                              std::string_view usual = "{}");

/// The tower's sizes, and how pixels are normalized.
void describe_vision(const Conversion& c, const VisionTower& tower, const Settings& processor);

/// In pixels, as in llama.cpp.
inline constexpr std::size_t kLargestImage = 8192;

/// From a vision_config with the usual keys: num_hidden_layers, hidden_size and so on.
VisionTower read_tower(const Conversion& c, const Settings& vision, std::string_view projector_type,
                       float epsilon);
/// For a tower that rotates by row and column, where llama.cpp has the base built in.
void require_axial_rope(const Settings& vision, double base);

}  // namespace bitlathe::families
