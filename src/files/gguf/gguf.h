// The GGUF container: metadata, a list of tensors, then their bytes. Versions 2 and 3 are read,
// and 3 is written.
//
//   "GGUF"  u32 version  u64 tensors  u64 keys
//   each key:     string key, u32 type, value (an array: u32 type, u64 length, items)
//   each tensor:  string name, u32 rank, u64 sizes (innermost first), u32 type, u64 offset
//   the data, which offsets count from. It and each tensor start on the alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/gguf/gguf_metadata.h"
#include "files/stored/layout.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr std::size_t kGgufDefaultAlignment = 32;

struct GgufModel {
  GgufMetadata metadata;
  /// Shapes are outermost first, the reverse of the file's order.
  std::vector<StoredTensor> tensors;
  /// Every file that was read to make this.
  std::vector<std::filesystem::path> files;
  /// How the model may differ from its source, for one made from a checkpoint.
  std::vector<std::string> warnings = {};
  /// The index of the first tensor of each part that it was split into.
  std::vector<std::size_t> part_starts = {0};
};

/// Checks the whole header. Any part of a split model brings the others, and the result has no
/// split keys.
GgufModel read_gguf(const std::filesystem::path& path);
/// The same for all the parts of a model, in order, whatever their names.
GgufModel read_gguf_parts(std::span<const std::filesystem::path> paths);

/// For "name-00002-of-00003.gguf", the names of all three parts in order. Empty for other names.
std::vector<std::string> gguf_part_names(std::string_view name);

/// "name-00002-of-00003.gguf" for "name.gguf" or "name", and part 1 of 3.
std::filesystem::path gguf_part_path(const std::filesystem::path& whole, std::size_t part,
                                     std::size_t parts);

// These use the tensors' names and metas alone.

FileLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const StoredTensor> tensors);

/// The first part has the metadata, and each has the split keys, unless there is only one.
std::vector<FileLayout> lay_out_gguf_parts(const GgufMetadata& metadata,
                                           std::span<const StoredTensor> tensors,
                                           std::span<const std::size_t> part_starts);

/// Fills each part as far as `part_bytes`. Only a tensor or metadata that is larger passes that.
std::vector<std::size_t> gguf_part_starts(const GgufMetadata& metadata,
                                          std::span<const StoredTensor> tensors,
                                          std::size_t part_bytes);

/// The most that a further part adds to a model's size: its header's own keys, and padding.
inline constexpr std::size_t kGgufPartOverhead = 160;

}  // namespace bitlathe
