// A family of Hugging Face checkpoints that becomes GGUF. Each families/NAME.cpp defines
// `Family families::NAME::family()`, and the build lists them. See docs/families.md.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

class Conversion;

struct Family {
  /// Values of config.json's model_type.
  std::vector<std::string_view> model_types;
  /// general.architecture.
  std::string_view architecture;
  /// JSON: what transformers assumes for keys that the text model's config lacks.
  std::string_view defaults;
  /// Sets the keys and adds the tensors. It runs twice: see Conversion.
  void (*convert)(Conversion&);
  /// Before most names in a checkpoint. The usual "model." and "language_model." are dropped from
  /// all names, and so is this.
  std::string_view prefix = "model.";
  /// How the names of the vision tower's tensors start, without those prefixes.
  std::vector<std::string_view> tower = {};
  /// As `convert`, for the --mmproj file.
  void (*convert_projector)(Conversion&) = nullptr;
};

/// Null if there is none.
const Family* find_family(std::string_view model_type);
/// For messages: "gpt2, llama, ...".
std::string family_names();

}  // namespace bitlathe
