#include "files/output_folder.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>

#include "core/fail.h"
#include "core/text.h"
#include "files/paths.h"

namespace bitlathe {

namespace fs = std::filesystem;

bool names_a_folder(const fs::path& path) {
  const std::string ending = lower_case(path.extension().string());
  const bool has_file_ending =
      ending.size() > 1 &&
      ending.find_first_not_of("abcdefghijklmnopqrstuvwxyz", 1) == std::string::npos;
  return !path.empty() && (!has_file_ending || is_folder(path));
}

OutputFolder::OutputFolder(const fs::path& destination, Existing existing)
    : destination_(destination), existing_(existing) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(destination), error);
  check(error);
  destination_ = resolved.has_filename() ? resolved : resolved.parent_path();
  if (is_present(destination_) && !is_folder(destination_)) {
    fail(ErrorCode::Io, "cannot write the folder {}: a file has that name; choose another",
         destination.string());
  }
  if (holds(".")) {
    fail(ErrorCode::InvalidArgument,
         "the output {} holds the current folder, and would replace it; name a new folder",
         destination.string());
  }
  if (existing == Existing::Refuse && is_folder(destination_) &&
      !fs::is_empty(destination_, error)) {
    fail(ErrorCode::Io, "the folder {} is not empty; --force replaces it and all that is in it",
         destination.string());
  }
  std::string name = destination_.parent_path() / ".bitlathe-folder-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) check({errno, std::generic_category()});
  temporary_ = name;
  // A failure shows when the first file is written.
  fs::create_directory(path(), error);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(temporary_, ignored);
}

bool OutputFolder::holds(const fs::path& path) const {
  std::error_code ignored;
  const fs::path resolved = fs::canonical(path, ignored);
  return std::ranges::mismatch(destination_, resolved).in1 == destination_.end();
}

void OutputFolder::refuse_to_replace(std::span<const fs::path> inputs) const {
  for (const fs::path& input : inputs) {
    if (holds(input) || holds(input.parent_path())) {
      fail(ErrorCode::InvalidArgument, "the output {} holds the input {}; choose another folder",
           destination_.string(), input.string());
    }
  }
}

void OutputFolder::commit() {
  std::error_code error;
  const fs::path old = temporary_ / "old";
  const bool moves_old = existing_ == Existing::Replace && is_folder(destination_);
  if (moves_old) fs::rename(destination_, old, error);
  check(error);
  fs::rename(path(), destination_, error);
  if (error && moves_old) {
    std::error_code stranded;
    fs::rename(old, destination_, stranded);
    if (stranded) temporary_.clear();
  }
  check(error);
}

void OutputFolder::check(const std::error_code& error) const {
  if (error) fail(ErrorCode::Io, "cannot write {}: {}", destination_.string(), error.message());
}

}  // namespace bitlathe
