// The GGUF container, version 3: metadata, a list of tensors, then their bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/stored_tensor.h"

namespace bitlathe {

/// Keys and typed values, in file order. Values that are not set again are written back unchanged.
class GgufMetadata {
 public:
  /// Each is empty if the key is missing or of another kind. `integer` takes any width.
  [[nodiscard]] std::optional<std::string> text(std::string_view key) const;
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view key) const;

  void set(std::string_view key, std::string_view value);
  void set(std::string_view key, std::uint32_t value);
  void erase(std::string_view key);
};

struct GgufModel {
  GgufMetadata metadata;
  /// Shapes are outermost first, the reverse of the file's order.
  std::vector<StoredTensor> tensors;
  /// Every file that was read to make this.
  std::vector<std::filesystem::path> files;
};

/// Checks the whole header. The first part of a split model brings the others, and the result has
/// no split keys.
GgufModel read_gguf(const std::filesystem::path& path);

/// Where everything lies in a GGUF file. What is between the pieces is zero.
struct GgufLayout {
  std::vector<std::byte> header;
  /// From the start of the file, for each tensor.
  std::vector<std::size_t> offsets;
  std::size_t file_size = 0;
};

/// Uses the tensors' names and metas alone.
GgufLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const StoredTensor> tensors);

}  // namespace bitlathe
