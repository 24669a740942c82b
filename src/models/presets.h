// llama-quantize's presets: which type each tensor of a language model gets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/dtype.h"
#include "models/roles.h"

namespace bitlathe {

struct Preset {
  std::string_view name;
  /// The value of general.file_type.
  std::uint32_t file_type;
  /// The type of every tensor that no rule speaks of.
  DType base;
  std::string_view description;
  /// Without an imatrix the result is too poor to be worth writing.
  bool needs_importance = false;
};

/// Smallest first, without aliases.
std::span<const Preset> all_presets();
/// Ignores case, and knows q3_k, q4_k and q5_k as their _m presets. Null if there is none.
const Preset* find_preset(std::string_view name);

struct PresetChoice {
  /// Empty for a tensor that is never quantized, and is copied as it is.
  std::optional<DType> dtype;
  std::string_view reason;
};

struct PresetUse {
  bool has_importance = false;
  /// Every tensor that is quantized gets the preset's main type.
  bool pure = false;
  bool copies_mxfp4 = true;
  /// If it is set: the tensors that get their types elsewhere, and so take no place among those of
  /// their role.
  std::function<bool(const std::string& name)> is_uncounted = {};
};

/// One choice for each of the model's tensors, before any fallback for rows that do not fit.
std::vector<PresetChoice> apply_preset(const Preset& preset, const GgufModel& model,
                                       const PresetUse& use);

/// Whether presets may quantize it.
bool is_quantizable(const StoredTensor& tensor, const GgufRoles& roles);

/// A new architecture may have tensors that must stay floats, under names that no rule has.
void warn_of_unknown_architecture(const Preset& preset, const GgufModel& model,
                                  std::vector<std::string>& warnings);

/// `wanted` if rows of this length fit its blocks, else llama.cpp's substitute for it, else F16.
DType fitting_type(DType wanted, std::size_t row_length);

}  // namespace bitlathe
