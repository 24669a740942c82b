#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace bitlathe {

struct DiskNeed {
  /// A file that is yet to be written, in a folder that exists.
  std::filesystem::path file;
  std::size_t bytes;
};

/// Throws if a disk has less free than its files need together.
void require_disk_space(std::span<const DiskNeed> needs);

}  // namespace bitlathe
