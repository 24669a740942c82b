#include "files/output_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "core/fail.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = ".bitlathe-partial-";

// A writer holds a lock on its temporary file for as long as it lives.
void remove_abandoned_files(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.path().filename().string().starts_with(kTemporaryPrefix)) continue;
    const int descriptor =
        ::open(entry.path().c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0) continue;
    if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0) ::unlink(entry.path().c_str());
    ::close(descriptor);
  }
}

}  // namespace

void refuse_to_replace(std::span<const fs::path> inputs, const fs::path& destination) {
  for (const fs::path& input : inputs) {
    if (std::error_code ignored; fs::equivalent(input, destination, ignored)) {
      fail(ErrorCode::InvalidArgument, "the output {} is also an input; choose another name",
           destination.string());
    }
  }
}

OutputFile::OutputFile(fs::path destination) : destination_(std::move(destination)) {
  std::error_code ignored;
  if (const auto status = fs::status(destination_, ignored);
      fs::exists(status) && !fs::is_regular_file(status)) {
    fail(ErrorCode::Io, "cannot write {}: it exists and is not a regular file; choose another name",
         destination_.string());
  }
  const fs::path folder = destination_.has_parent_path() ? destination_.parent_path() : ".";
  remove_abandoned_files(folder);

  // Another writer may take the file for abandoned between its creation and the lock.
  for (struct stat status = {}; status.st_nlink == 0;) {
    if (descriptor_ >= 0) ::close(descriptor_);
    std::random_device random;
    temporary_ = folder / fmt::format("{}{:08x}{:08x}", kTemporaryPrefix, random(), random());
    descriptor_ = ::open(temporary_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail_to_write(errno);
    ::flock(descriptor_, LOCK_EX);
    if (::fstat(descriptor_, &status) != 0) break;
  }
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
  ::close(descriptor_);
}

void OutputFile::reserve(std::size_t size) {
  if (size == 0) return;
  const int error = ::posix_fallocate(descriptor_, 0, static_cast<off_t>(size));
  if (error != 0) fail_to_write(error);
}

void OutputFile::write(std::size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_write(errno);
    offset += static_cast<std::size_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void OutputFile::commit() {
  // Network file systems report a failed write on close; a duplicate keeps the lock meanwhile.
  if (const int duplicate = ::dup(descriptor_); duplicate < 0 || ::close(duplicate) != 0) {
    fail_to_write(errno);
  }
  if (::rename(temporary_.c_str(), destination_.c_str()) != 0) fail_to_write(errno);
  temporary_.clear();
}

void OutputFile::fail_to_write(int error) const {
  fail(ErrorCode::Io, "cannot write {}: {}", destination_.string(),
       error == ENOENT ? "its folder does not exist" : std::generic_category().message(error));
}

}  // namespace bitlathe
