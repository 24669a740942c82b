#include "files/io/paths.h"

#include <algorithm>
#include <system_error>

#include "core/text.h"

namespace bitlathe {

namespace fs = std::filesystem;

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool lies_within(const std::filesystem::path& path, const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto inner = std::filesystem::canonical(path, ignored);
  const auto outer = std::filesystem::canonical(folder, ignored);
  return !outer.empty() && std::ranges::mismatch(outer, inner).in1 == outer.end();
}

bool lies_with_model(const std::filesystem::path& path, const std::filesystem::path& folder) {
  std::error_code ignored;
  for (auto above = std::filesystem::canonical(folder / ".", ignored); above.has_relative_path();
       above = above.parent_path()) {
    // A repository has blobs of its own, and the whole cache may have more.
    if (above.filename() == "snapshots" &&
        (lies_within(path, above / "../blobs") || lies_within(path, above / "../../blobs")))
      return true;
  }
  return lies_within(path, folder / ".");
}

bool has_ending(const fs::path& path, std::string_view ending) {
  return lower_case(path.native()).ends_with(ending);
}

std::vector<fs::path> files_ending_in(const fs::path& folder, std::string_view ending) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    if (has_ending(path, ending) && !path.filename().native().starts_with('.')) {
      found.push_back(path);
    }
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace bitlathe
