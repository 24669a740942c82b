#include "files/io/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/fail.h"

namespace bitlathe {

namespace fs = std::filesystem;

fs::path end_of_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int count = 0; fs::is_symlink(path, ignored); ++count) {
    if (count == kMostLinks) fail_to_write(path, ELOOP);
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return path;
}

void refuse_to_replace(std::span<const fs::path> inputs, const fs::path& destination) {
  for (const fs::path& input : inputs) {
    if (std::error_code ignored; fs::equivalent(input, destination, ignored)) {
      fail(ErrorCode::InvalidArgument, "the output {} is also an input; choose another name",
           destination.string());
    }
  }
}

OutputFile::OutputFile(const fs::path& destination, Use use)
    : use_(use),
      destination_(use == Use::Result ? end_of_links(destination) : destination),
      temporary_(destination_, Temporary::Kind::File) {
  std::error_code ignored;
  if (use == Use::Private)
    fs::permissions(temporary_.path(), fs::perms::owner_read | fs::perms::owner_write, ignored);
  if (use != Use::Result) return;
  if (const auto status = fs::status(destination_, ignored);
      fs::exists(status) && !fs::is_regular_file(status)) {
    fail(ErrorCode::Io, "cannot write {}: it exists and is not a regular file; choose another name",
         destination_.string());
  }
  // Already now, so that what was private is never open to others. We may have to read it back.
  copy_mode(destination_, temporary_.path(), fs::perms::owner_read);
}

void OutputFile::reserve(std::size_t size) {
  if (size == 0) return;
  const int error = ::posix_fallocate(temporary_.descriptor(), 0, static_cast<off_t>(size));
  if (error != 0) fail_to_write(destination_, error);
}

void OutputFile::write(std::size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(temporary_.descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(destination_, errno);
    // The disk then works meanwhile, and the commit has little to wait for.
    if (constexpr ssize_t kWorthStarting = 1 << 18; use_ == Use::Result && count >= kWorthStarting)
      ::sync_file_range(temporary_.descriptor(), off_t(offset), count, SYNC_FILE_RANGE_WRITE);
    offset += static_cast<std::size_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void OutputFile::read(std::size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count =
        ::pread(temporary_.descriptor(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_write(destination_, count < 0 ? errno : EIO);
    offset += static_cast<std::size_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
}

void OutputFile::commit() {
  if (use_ == Use::Result) {
    sync_to_disk(temporary_.path());
    copy_mode(destination_, temporary_.path());
  }
  // Network file systems report a failed write on close; a duplicate keeps the lock meanwhile.
  if (const int duplicate = ::dup(temporary_.descriptor());
      duplicate < 0 || ::close(duplicate) != 0) {
    fail_to_write(destination_, errno);
  }
  if (::rename(temporary_.path().c_str(), destination_.c_str()) != 0)
    fail_to_write(destination_, errno);
}

}  // namespace bitlathe
