#include "files/io/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <memory>
#include <system_error>
#include <utility>

#include "core/fail.h"

namespace bitlathe {
namespace {

/// A process may often have only 1,024 descriptors, and one model as many shards.
constexpr int kMostHeldOpen = 256;
std::atomic<int> held_open = 0;

// O_NONBLOCK, so that a named pipe is refused instead of waited for.
int open_to_read(const std::filesystem::path& path) {
  return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

[[noreturn]] void fail_to_read(const std::filesystem::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail(ErrorCode::Io, "cannot read {}: {}", path.string(), reason);
}

std::uint64_t time_of_writing(const struct stat& status) {
  return static_cast<std::uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000 + status.st_mtim.tv_nsec;
}

}  // namespace

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open_to_read(path_)) {
  if (descriptor_ < 0) fail_to_read(path_);
  try {
    check_opened();
  } catch (...) {
    ::close(descriptor_);
    throw;
  }
  if (++held_open <= kMostHeldOpen) return;
  --held_open;
  ::close(std::exchange(descriptor_, -1));
  reopened_path_ = std::filesystem::absolute(path_);
}

InputFile::InputFile(std::filesystem::path name, std::span<const std::byte> bytes)
    : path_(std::move(name)), memory_(bytes.data()), size_(bytes.size()) {}

InputFile::~InputFile() {
  if (descriptor_ < 0) return;
  ::close(descriptor_);
  --held_open;
}

void InputFile::check_opened() {
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0) fail_to_read(path_);
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorCode::Io, "cannot read {}: it is {}, and a regular file is needed", path_.string(),
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or device");
  }
  size_ = static_cast<std::size_t>(status.st_size);
  written_at_ = time_of_writing(status);
  constexpr std::string_view kLfsPointer = "version https://git-lfs.";
  if (head(kLfsPointer.size()) == kLfsPointer) {
    fail(ErrorCode::BadFile,
         "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
         path_.string());
  }
}

void InputFile::check_unchanged(int descriptor) const {
  struct stat status = {};
  if (::fstat(descriptor, &status) != 0) fail_to_read(path_);
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == size_ && time_of_writing(status) == written_at_) return;
  fail(ErrorCode::Io, "{} {} during the run; run the command again when nothing writes to it",
       path_.string(), size < size_ ? "is cut short: it shrank" : "was changed");
}

void InputFile::read(std::size_t offset, std::span<std::byte> out) const {
  if (descriptor_ < 0 && reopened_path_.empty()) {
    if (offset > size_ || out.size() > size_ - offset) fail_cut_short(offset + out.size());
    std::copy_n(memory_ + offset, out.size(), out.data());
    return;
  }
  const int descriptor = descriptor_ >= 0 ? descriptor_ : open_to_read(reopened_path_);
  if (descriptor < 0) fail_to_read(path_);
  const auto close = [](const int* own) { ::close(*own); };
  const std::unique_ptr<const int, decltype(close)> closer(descriptor_ < 0 ? &descriptor : nullptr);
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path_);
    // A write sets the time before it changes any byte, so this vouches for what was just read.
    check_unchanged(descriptor);
    if (count == 0) fail_cut_short(offset + out.size());
    offset += static_cast<std::size_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
}

std::string InputFile::head(std::size_t count) const {
  std::string text(std::min(count, size_), '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string InputFile::contents(std::size_t limit) const {
  if (size_ > limit) {
    fail(ErrorCode::LimitExceeded, "{} has {} bytes; the limit for such a file is {}",
         path_.string(), size_, limit);
  }
  return head(size_);
}

std::size_t total_size(std::span<const std::filesystem::path> files) {
  std::size_t total = 0;
  for (const std::filesystem::path& file : files) total += InputFile(file).size();
  return total;
}

void InputFile::fail_cut_short(std::size_t needed) const {
  fail(ErrorCode::BadFile,
       "{} is cut short: it has {} bytes and needs at least {}; download or copy it again",
       path_.string(), descriptor_ < 0 ? off_t(size_) : ::lseek(descriptor_, 0, SEEK_END), needed);
}

}  // namespace bitlathe
