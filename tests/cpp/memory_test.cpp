#include "core/memory.h"

#include <fstream>

#include "support.h"

namespace bitlathe::testing {
namespace {

std::size_t limit_with_files(std::initializer_list<std::pair<const char*, const char*>> files) {
  const ScratchFolder folder;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  }
  return control_group_limit(folder / "");
}

TEST(ControlGroups, TheLeastLimitOfAGroupAndItsParentsCounts) {
  EXPECT_EQ(limit_with_files({{"proc/self/cgroup", "0::/pods/job:1\n"},
                              {"sys/fs/cgroup/pods/memory.max", "3000\n"},
                              {"sys/fs/cgroup/pods/other/memory.max", "1000\n"},
                              {"sys/fs/cgroup/pods/job:1/memory.max", "max\n"},
                              {"sys/fs/cgroup/pods/job:1/memory.high", "4000\n"}}),
            3000);
}

TEST(ControlGroups, AContainerHasItsOwnAtTheTop) {
  EXPECT_EQ(
      limit_with_files({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "2000\n"}}),
      2000);
  EXPECT_EQ(limit_with_files({{"proc/self/cgroup", "5:cpu,cpuacct:/a\n4:memory:/docker/abc\n"},
                              {"sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"}}),
            5000);
}

TEST(ControlGroups, ThereMayBeNoLimit) {
  EXPECT_EQ(limit_with_files({}), SIZE_MAX);
  EXPECT_EQ(
      limit_with_files({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "max\n"}}),
      SIZE_MAX);
}

}  // namespace
}  // namespace bitlathe::testing
