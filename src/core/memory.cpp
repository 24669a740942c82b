#include "core/memory.h"

#include <fmt/format.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"

namespace bitlathe {
std::size_t physical_memory_bytes() {
  return std::min(static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE)),
                  control_group_limit("/"));
}

std::size_t control_group_limit(const std::filesystem::path& root) {
  std::size_t least = SIZE_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH. Version 2 names no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && !contains(controllers, "memory")) continue;
    // A container sees its own group at the top, whatever the path says.
    std::filesystem::path folder = root / "sys/fs/cgroup" / controllers;
    for (const std::string_view name : split(path, '/')) {
      folder /= name;
      for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
        // Where there is no limit, the file says "max".
        if (std::size_t limit = 0; std::ifstream(folder / file) >> limit)
          least = std::min(least, limit);
      }
    }
  }
  return least;
}

void release_freed_memory() { ::malloc_trim(0); }

std::shared_ptr<std::byte> allocate_aligned(std::size_t size) {
  // Touching fresh memory a small page at a time takes longer than any operation that fills it.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t alignment = size >= 2 * kHugePage ? kHugePage : 64;
  void* memory = nullptr;
  if (::posix_memalign(&memory, alignment, std::max<std::size_t>(size, 1)) != 0) return nullptr;
  if (alignment == kHugePage) ::madvise(memory, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

Quantity parse_quantity(std::string_view text, std::string_view what) {
  double number = 0;
  const char* start = text.data();
  const char* end = start + text.size();
  const char* unit = std::from_chars(start, end, number).ptr;
  if (!(number > 0 && std::isfinite(number))) {
    fail(ErrorCode::InvalidArgument,
         "{} \"{}\" should be a number above 0 and a unit, such as 900MB", what, text);
  }
  while (unit != end && *unit == ' ') ++unit;
  return {number, lower_case({unit, end})};
}

std::size_t parse_bytes(std::string_view text, std::string_view what) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const Quantity quantity = parse_quantity(text, what);
  for (const auto& [unit, bytes] : kUnits) {
    // The small addition keeps 90.1MB from becoming 90,099,999.
    if (unit == quantity.unit)
      return static_cast<std::size_t>(std::min(quantity.number * bytes + 1e-3, 0x1p60));
  }
  fail(ErrorCode::InvalidArgument,
       "{} \"{}\" should end in kB, MB, GB, KiB, MiB or GiB, with a point for decimals", what,
       text);
}

std::string megabytes(std::size_t bytes) {
  const std::size_t unit = bytes < 10'000'000 ? 1'000 : 100'000;
  return fmt::format("{:.10g}MB", static_cast<double>(round_up(bytes, unit)) / 1e6);
}

}  // namespace bitlathe
