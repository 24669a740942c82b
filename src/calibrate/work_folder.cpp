#include "calibrate/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <iterator>
#include <system_error>

#include "core/fail.h"
#include "files/io/input_file.h"
#include "files/io/output_file.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFingerprint = "fingerprint";

}  // namespace

WorkFolder::WorkFolder(const fs::path& output, const std::string& fingerprint)
    : path_(output.parent_path() / ("." + output.filename().string() + ".bitlathe-work")) {
  if (::mkdir(path_.c_str(), 0777) == 0 || errno == EEXIST) {
    lock_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  }
  if (lock_ < 0) {
    const std::string reason = std::generic_category().message(errno);
    fail(ErrorCode::Io, "cannot keep work in {}: {}", path_.string(), reason);
  }
  try {
    if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      fail(ErrorCode::Io, "another run is making {}; wait for it, or choose another output",
           output.string());
    }
    if (has(kFingerprint) && load_bytes(kFingerprint) == fingerprint) return;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_))
      fs::remove_all(entry.path());
    save_bytes(kFingerprint, std::as_bytes(std::span(fingerprint)));
  } catch (...) {
    ::close(lock_);
    throw;
  }
}

WorkFolder::~WorkFolder() {
  std::error_code ignored;
  std::size_t files = 0;
  for (fs::directory_iterator entry(path_, ignored); entry != fs::end(entry);
       entry.increment(ignored))
    ++files;
  if (discarded_ || files <= 1) fs::remove_all(path_, ignored);
  ::close(lock_);
}

void WorkFolder::save_bytes(const std::string& piece, std::span<const std::byte> bytes) const {
  OutputFile file(path_ / piece);
  file.write(0, bytes);
  file.commit();
}

std::string WorkFolder::load_bytes(const std::string& piece) const {
  return InputFile(path_ / piece).head(SIZE_MAX);
}

}  // namespace bitlathe
