// Smoothing, as in SmoothQuant. llama.cpp rounds a matrix's inputs to 8 bits, in blocks that share
// a scale, so one huge channel leaves its neighbours few codes. That channel is divided where it is
// made, in a norm or in the rows of an earlier matrix, and the columns that read it are multiplied.
//
// Every factor is a power of two. So the tensors keep their types and lose nothing, and the model
// computes what it did before.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "bitlathe/context.h"
#include "files/gguf/gguf.h"

namespace bitlathe {

/// In the metadata of a smoothed file, be it GGUF or safetensors.
inline constexpr std::string_view kSmoothedKey = "quantize.smoothed";

/// For each channel that can be scaled, in the order of the tensors: it is divided by 2 to this.
using SmoothingExponents = std::vector<std::int8_t>;

bool can_smooth(const GgufModel& model);
void require_smoothable(const GgufModel& model);
/// Records it in the metadata. Throws if no channel can be scaled.
void mark_smoothed(GgufModel& model);
bool is_marked_smoothed(const GgufMetadata& metadata);

/// The mean square of each input of a weight, as Imatrix::for_tensor gives it.
using InputSquares = std::function<std::span<const float>(const StoredTensor& weight)>;

SmoothingExponents choose_smoothing(const GgufModel& model, const InputSquares& squares,
                                    const Context& context);

/// What was chosen for `written`, a smoothed and perhaps quantized form of the model.
SmoothingExponents find_smoothing(const GgufModel& model, const GgufModel& written,
                                  const Context& context);

/// The last two vectors are in the order of the model's tensors.
struct SmoothedTensors {
  SmoothedTensors(const GgufModel& model, SmoothingExponents chosen);

  SmoothingExponents exponents;
  std::vector<StoredTensor> tensors;
  /// What each column was multiplied by. Empty where none was.
  std::vector<std::vector<float>> column_factors;
  std::size_t scaled_channels = 0;
};

}  // namespace bitlathe
