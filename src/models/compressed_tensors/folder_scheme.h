// The schemes of the compressed-tensors format, under the names that its users know.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "rounding/scale_rule.h"

namespace bitlathe {

struct FolderScheme {
  /// What the runtime rounds a layer's inputs to. All but the last find their scales as they run.
  enum class Inputs { Float, Int8, Fp8, Fp8Groups, Nvfp4 };
  /// With Fp8Groups, this many rows and columns of weights share a scale.
  static constexpr std::size_t kBlock = 128;

  Scheme weights;
  Inputs inputs = Inputs::Float;

  /// Empty for "keep". `granularity` serves where the text names none.
  static std::optional<FolderScheme> parse(std::string_view text,
                                           const std::optional<Granularity>& granularity);
  /// What parse() reads back.
  [[nodiscard]] std::string name() const;

  /// The format's name for the layout of its tensors.
  [[nodiscard]] std::string_view layout() const;
  [[nodiscard]] bool packs_words() const { return layout() == "pack-quantized"; }
  /// Its codes are `weight_packed`, and the loaded module has no `weight`.
  [[nodiscard]] bool is_packed() const { return layout().ends_with("pack-quantized"); }
  [[nodiscard]] bool has_zero_points() const { return weights.mapping == Mapping::Affine; }
  /// `model_type` is that of the loaded model's floats.
  [[nodiscard]] ScaleRule rule(DType model_type) const;

  bool operator==(const FolderScheme&) const = default;
};

struct NamedFolderScheme {
  std::string_view name;
  FolderScheme scheme;
  std::string_view description;
};

std::span<const NamedFolderScheme> folder_schemes();
/// Null unless the text starts with one of those names.
const NamedFolderScheme* find_folder_scheme(std::string_view text);

/// Whether vLLM's kernels take integers in such groups.
bool suits_kernels(const Granularity& granularity);

}  // namespace bitlathe
