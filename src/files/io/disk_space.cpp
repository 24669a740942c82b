#include "files/io/disk_space.h"

#include <sys/stat.h>

#include <map>
#include <system_error>

#include "core/fail.h"
#include "core/memory.h"
#include "files/io/output_file.h"

namespace bitlathe {

void require_disk_space(std::span<const DiskNeed> needs) {
  std::map<dev_t, DiskNeed> by_disk;
  for (const auto& [named, bytes] : needs) {
    const std::filesystem::path file = end_of_links(named);
    struct stat folder = {};
    if (::stat((file.parent_path() / ".").c_str(), &folder) == 0)
      by_disk.try_emplace(folder.st_dev, DiskNeed{file, 0}).first->second.bytes += bytes;
  }
  for (const auto& [disk, need] : by_disk) {
    std::error_code error;
    const auto space = std::filesystem::space(need.file.parent_path() / ".", error);
    // Some file systems tell no size.
    if (error || space.capacity == 0 || need.bytes <= space.available) continue;
    fail(ErrorCode::Io,
         "cannot write {}: the run needs {} on that disk, and {} is free; make room, write "
         "elsewhere, or ask for fewer files at a time",
         need.file.string(), megabytes(need.bytes), megabytes(space.available));
  }
}

}  // namespace bitlathe
