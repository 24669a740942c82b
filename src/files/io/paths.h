// Questions about paths, which never throw: what cannot be seen is not there.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace bitlathe {

bool is_present(const std::filesystem::path& path);
bool is_folder(const std::filesystem::path& path);
/// Whether `path` is `folder` or is somewhere in it, once every link is followed.
bool lies_within(const std::filesystem::path& path, const std::filesystem::path& folder);
/// The same, or else among the blobs of the Hub's cache that `folder` is a snapshot in.
bool lies_with_model(const std::filesystem::path& path, const std::filesystem::path& folder);

/// Ignores the path's case. `ending` is lower-case, such as ".gguf".
bool has_ending(const std::filesystem::path& path, std::string_view ending);

/// Sorted, and without hidden files, such as the "._NAME" that macOS leaves beside each file.
std::vector<std::filesystem::path> files_ending_in(const std::filesystem::path& folder,
                                                   std::string_view ending);

}  // namespace bitlathe
