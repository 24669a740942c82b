// What will become of each tensor, settled before a byte is written.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "files/stored_tensor.h"

namespace bitlathe {

struct PlannedTensor {
  const StoredTensor* source;
  /// What the scheme or an override asked for.
  DType wanted;
  /// What is written: `wanted`, or a fallback. If it is the source's type, the bytes are copied.
  DType dtype;
  std::string reason;
  /// Empty, or a weight for each column: once, or for each of the tensor's stacked matrices.
  std::vector<float> importance = {};
  /// If it is set, a file that has the tensor in `dtype` already.
  std::filesystem::path encoded = {};
  /// Where it lies in the output, and its length there.
  std::size_t offset = 0;
  std::size_t bytes = 0;

  [[nodiscard]] bool copied() const { return dtype == source->meta.dtype(); }
};

struct Plan {
  std::string scheme;
  std::vector<PlannedTensor> tensors = {};
  /// The output's first bytes. Whatever neither they nor a tensor covers is zero.
  std::vector<std::byte> header = {};
  std::size_t file_size = 0;
  std::vector<std::string> warnings = {};
};

}  // namespace bitlathe
