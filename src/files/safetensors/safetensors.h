// The safetensors container: a u64 length, that many bytes of JSON, then the tensors' bytes with
// nothing between them. Shards are such files, and an index that gives each tensor's file.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/stored/layout.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

inline constexpr std::string_view kSafetensorsName = "model.safetensors";
inline constexpr std::string_view kSafetensorsIndexName = "model.safetensors.index.json";

using SafetensorsMetadata = std::map<std::string, std::string>;

struct SafetensorsModel {
  /// The `__metadata__` of every file; of equal keys, the first shard's.
  SafetensorsMetadata metadata;
  /// In the order of their bytes, shard by shard.
  std::vector<StoredTensor> tensors;
  /// Every file that was read to make this.
  std::vector<std::filesystem::path> files;
  /// What later shards have under a key of `metadata`, where that differs.
  std::multimap<std::string, std::string> later_metadata = {};
};

/// Takes one file, an index (`.json`), or a folder that holds either. Checks every header whole.
SafetensorsModel read_safetensors(const std::filesystem::path& path);
/// One file's bytes, which must outlive the result.
SafetensorsModel read_safetensors(std::span<const std::byte> bytes);

/// The files that an index names, sorted. None is absolute or leads out of the index's folder.
std::vector<std::string> safetensors_shard_names(const std::filesystem::path& index);

/// "model-00002-of-00003.safetensors" for shard 1 of 3.
std::filesystem::path safetensors_shard_path(std::size_t shard, std::size_t shards);

/// Uses the tensors' names and metas alone. Wider types lie first, so that all are aligned.
FileLayout lay_out_safetensors(const SafetensorsMetadata& metadata,
                               std::span<const StoredTensor> tensors);

}  // namespace bitlathe
