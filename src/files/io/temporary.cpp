#include "files/io/temporary.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "core/fail.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = ".bitlathe-partial-";

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

int open_to_lock(const fs::path& path) {
  return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
}

void remove_abandoned(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.path().filename().string().starts_with(kTemporaryPrefix)) continue;
    const int descriptor = open_to_lock(entry.path());
    if (descriptor < 0) continue;
    if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry.path(), ignored);
    ::close(descriptor);
  }
}

}  // namespace

Temporary::Temporary(const fs::path& destination, Kind kind) {
  const fs::path folder = folder_of(destination);
  remove_abandoned(folder);
  // Another writer may take it for abandoned between its creation and the lock.
  while (true) {
    std::random_device random;
    path_ = folder / fmt::format("{}{:08x}{:08x}", kTemporaryPrefix, random(), random());
    if (kind == Kind::Folder && ::mkdir(path_.c_str(), 0777) != 0)
      fail_to_write(destination, errno);
    descriptor_ = kind == Kind::Folder
                      ? open_to_lock(path_)
                      : ::open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && kind == Kind::Folder && errno == ENOENT) continue;
    if (descriptor_ < 0) fail_to_write(destination, errno);
    ::flock(descriptor_, LOCK_EX);
    if (::access(path_.c_str(), F_OK) == 0) return;
    ::close(descriptor_);
  }
}

Temporary::~Temporary() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  ::close(descriptor_);
}

CommitLock::CommitLock(const fs::path& destination)
    : descriptor_(open_to_lock(folder_of(destination) / ".")) {
  ::flock(descriptor_, LOCK_EX);
}

CommitLock::~CommitLock() { ::close(descriptor_); }

FolderLock::FolderLock(const fs::path& folder) : descriptor_(open_to_lock(folder)) {
  if (descriptor_ < 0) fail_to_write(folder, errno);
  // Some file systems have no locks.
  is_held_ = ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

FolderLock::~FolderLock() { ::close(descriptor_); }

void sync_to_disk(const fs::path& file) {
  const int descriptor = open_to_lock(file);
  // Some file systems cannot do it.
  const int error = descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL) ? errno : 0;
  ::close(descriptor);
  if (error != 0) fail_to_write(file, error);
}

void copy_mode(const fs::path& from, const fs::path& to, fs::perms more) {
  std::error_code error;
  const fs::perms mode = fs::status(from, error).permissions() & fs::perms::all;
  if (!error) fs::permissions(to, mode | more, error);
}

void fail_to_write(const fs::path& destination, int error) {
  fs::path shown;
  for (const fs::path& part : destination) {
    if (!part.string().starts_with(kTemporaryPrefix)) shown /= part;
  }
  fail(ErrorCode::Io, "cannot write {}: {}", shown.string(),
       error == ENOENT ? "its folder does not exist" : std::generic_category().message(error));
}

}  // namespace bitlathe
