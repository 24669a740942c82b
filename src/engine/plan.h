// What will become of each tensor, settled before a byte is written.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "files/stored/stored_params.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// How a tensor of a scaled type is quantized, and where its parameters go.
struct PlannedScales {
  ScaleRule rule;
  /// Is given those of whole rows, or of a part of one, from scale `first` on.
  std::function<void(const QuantizationParams&, std::size_t first, const ByteSink&)> write = {};
  /// It needs a multiple of this many rows at a time.
  std::size_t rows_together = 1;
  /// Signed codes are stored with half their range added, so that the lowest is 0.
  bool excess_codes = false;
};

struct PlannedTensor {
  const StoredTensor* source;
  /// What the scheme or an override asked for.
  DType wanted;
  /// What is written: `wanted`, or a fallback. If it is the source's type, the bytes are copied.
  DType dtype;
  std::string reason;
  /// Empty, or a weight for each column: once, or for each of the tensor's stacked matrices.
  std::vector<float> importance = {};
  /// If it is set, a file that has the tensor in `dtype` already. Any separate scales
  /// follow the codes as floats, and then any zero points as 32-bit integers.
  std::filesystem::path encoded = {};
  /// Its values were trained on levels that `dtype` has, and are to be given those.
  bool on_levels = false;
  /// Where it lies in its part of the output, and its length there.
  std::size_t offset = 0;
  std::size_t bytes = 0;
  std::optional<PlannedScales> scales = {};
  /// The type in the input, where `source` is that tensor decoded.
  std::optional<DType> decoded_from = {};
  /// A copy that is not looked at, and so may hold NaN and infinity.
  bool unchecked = false;

  [[nodiscard]] bool copied() const { return dtype == source->meta.dtype(); }
  [[nodiscard]] DType source_type() const { return decoded_from.value_or(source->meta.dtype()); }
};

/// One file of an output. A split GGUF model or a sharded checkpoint has several.
struct PlannedPart {
  /// The first bytes. Whatever neither they nor a tensor covers is zero.
  std::vector<std::byte> header;
  std::size_t size;
  /// It has the plan's tensors from this one up to the next part's.
  std::size_t first_tensor = 0;
};

struct Plan {
  std::string scheme;
  std::vector<PlannedTensor> tensors = {};
  std::vector<PlannedPart> parts = {};
  std::vector<std::string> warnings = {};
  /// Where calibration may still change a type: works out the parts and the offsets anew.
  std::function<void(Plan&)> lay_out_again = {};

  /// Of all the parts.
  [[nodiscard]] std::size_t file_size() const;
};

/// Adds a warning if a part is larger than `part_bytes`, unless that is 0.
void warn_of_large_parts(std::size_t part_bytes, Plan& plan);

/// Adds a warning if tensors that are already quantized are to be quantized again.
void warn_of_requantizing(Plan& plan);

}  // namespace bitlathe
