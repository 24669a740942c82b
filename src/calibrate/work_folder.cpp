#include "calibrate/work_folder.h"

#include <algorithm>
#include <iterator>
#include <system_error>

#include "core/checksum.h"
#include "core/fail.h"
#include "files/io/input_file.h"
#include "files/io/output_file.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// An empty piece, which tells whose the folder is.
constexpr const char* kOwnerPiece = "fingerprint";
constexpr std::size_t kSummedAtOnce = std::size_t{1} << 20;

fs::path work_beside(const fs::path& output) {
  return output.parent_path() / ("." + output.filename().string() + ".bitlathe-work");
}

}  // namespace

std::size_t WorkFolder::bytes_kept_for(const fs::path& output) {
  std::size_t total = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(work_beside(output), error)) {
    const std::size_t size = entry.file_size(error);
    total += error ? 0 : size;
  }
  return total;
}

WorkFolder::WorkFolder(const fs::path& output, std::uint64_t fingerprint, Use use)
    : fingerprint_(fingerprint), path_(work_beside(output)) {
  if (use == Use::Throwaway) {
    path_ = throwaway_.emplace(fs::temp_directory_path() / "work", Temporary::Kind::Folder).path();
  } else if (use == Use::Own) {
    take_over(output);
  } else if (!has(kOwnerPiece)) {
    fail(ErrorCode::Io,
         "this machine does not see the run's work in {}; put the output in a folder that all "
         "machines share, and install the same bitlathe on each",
         path_.string());
  }
}

void WorkFolder::take_over(const fs::path& output) {
  std::error_code error;
  fs::create_directory(path_, error);
  if (error) fail(ErrorCode::Io, "cannot keep work in {}: {}", path_.string(), error.message());
  if (!lock_.emplace(path_).is_held()) {
    fail(ErrorCode::Io, "another run is making {}; wait for it, or choose another output",
         output.string());
  }
  if (has(kOwnerPiece)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_))
    fs::remove_all(entry.path());
  save_bytes(kOwnerPiece, {});
}

WorkFolder::~WorkFolder() {
  if (!lock_) return;
  std::error_code ignored;
  std::size_t files = 0;
  for (fs::directory_iterator entry(path_, ignored); entry != fs::end(entry);
       entry.increment(ignored))
    ++files;
  if (discarded_ || files <= 1) fs::remove_all(path_, ignored);
}

void WorkFolder::rethrow(const Error& error) const {
  if (!lock_ || error.code() != ErrorCode::Io) fail(error.code(), "{}", error.what());
  fail(
      error.code(),
      "{}; finished work is kept in the hidden folder {}, from which the same command goes on, and "
      "which is safe to delete",
      error.what(), path_.string());
}

void WorkFolder::fail_lost(const std::string& piece) const {
  fail(ErrorCode::Io, "{} was changed or removed during the run; run the same command again",
       (path_ / piece).string());
}

bool WorkFolder::has(const std::string& piece) const { return check(piece, nullptr); }

void WorkFolder::remove(const std::string& piece) const {
  std::error_code ignored;
  fs::remove(path_ / piece, ignored);
}

std::uint64_t WorkFolder::first_sum(const std::string& piece) const {
  return chained(fingerprint_, checksum(std::as_bytes(std::span(piece))));
}

void WorkFolder::save_bytes(const std::string& piece, std::span<const std::byte> bytes) const {
  std::uint64_t sum = first_sum(piece);
  for (std::size_t at = 0; at < bytes.size(); at += kSummedAtOnce)
    sum = chained(sum, checksum(bytes.subspan(at, std::min(kSummedAtOnce, bytes.size() - at))));
  OutputFile file(path_ / piece, OutputFile::Use::Scratch);
  file.write(0, bytes);
  file.write(bytes.size(), std::as_bytes(std::span(&sum, 1)));
  file.commit();
}

bool WorkFolder::check(const std::string& piece, std::vector<std::byte>* bytes) const {
  if (std::error_code ignored; !fs::is_regular_file(path_ / piece, ignored)) return false;
  const InputFile file(path_ / piece);
  std::uint64_t stored = 0;
  if (file.size() < sizeof stored) return false;
  const std::size_t size = file.size() - sizeof stored;
  file.read(size, std::as_writable_bytes(std::span(&stored, 1)));

  std::uint64_t sum = first_sum(piece);
  std::vector<std::byte> part;
  for (std::size_t at = 0; at < size; at += kSummedAtOnce) {
    part.resize(std::min(kSummedAtOnce, size - at));
    file.read(at, part);
    sum = chained(sum, checksum(part));
    if (bytes != nullptr) bytes->insert(bytes->end(), part.begin(), part.end());
  }
  return sum == stored;
}

}  // namespace bitlathe
