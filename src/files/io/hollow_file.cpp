#include "files/io/hollow_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "files/io/temporary.h"

namespace bitlathe {

FileStream hollow_file(std::span<const std::byte> head, std::size_t size) {
  const int descriptor = ::memfd_create("bitlathe", MFD_CLOEXEC);
  FileStream file(descriptor < 0 ? nullptr : ::fdopen(descriptor, "w+b"), std::fclose);
  if (!file || ::ftruncate(descriptor, static_cast<off_t>(size)) != 0 ||
      std::fwrite(head.data(), 1, head.size(), file.get()) != head.size() ||
      std::fseek(file.get(), 0, SEEK_SET) != 0) {
    fail_to_write("a file in memory", errno);
  }
  return file;
}

}  // namespace bitlathe
