#include "files/io/output_folder.h"

#include <string>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

fs::path resolved_folder(const fs::path& destination) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(destination), error);
  if (error) fail_to_write(destination, error.value());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace

bool names_a_folder(const fs::path& path) {
  const std::string ending = lower_case(path.extension().string());
  const bool has_file_ending =
      ending.size() > 1 &&
      ending.find_first_not_of("abcdefghijklmnopqrstuvwxyz", 1) == std::string::npos;
  return !path.empty() && (!has_file_ending || is_folder(path));
}

OutputFolder::OutputFolder(const fs::path& destination, Existing existing)
    : destination_(resolved_folder(destination)),
      existing_(existing),
      temporary_(destination_, Temporary::Kind::Folder) {
  std::error_code error;
  if (is_present(destination_) && !is_folder(destination_)) {
    fail(ErrorCode::Io, "cannot write the folder {}: a file has that name; choose another",
         destination.string());
  }
  if (lies_within(".", destination_)) {
    fail(ErrorCode::InvalidArgument,
         "the output {} holds the current folder, and would replace it; name a new folder",
         destination.string());
  }
  if (existing == Existing::Refuse && is_folder(destination_) &&
      !fs::is_empty(destination_, error)) {
    fail(ErrorCode::Io, "the folder {} is not empty; --force replaces it and all that is in it",
         destination.string());
  }
  // A failure shows when the first file is written.
  fs::create_directory(path(), error);
  copy_mode(destination_, path(), fs::perms::owner_all);
}

void OutputFolder::refuse_to_replace(std::span<const fs::path> inputs) const {
  for (const fs::path& input : inputs) {
    if (lies_within(input, destination_) || lies_within(input.parent_path(), destination_)) {
      fail(ErrorCode::InvalidArgument, "the output {} holds the input {}; choose another folder",
           destination_.string(), input.string());
    }
  }
}

void OutputFolder::commit() {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path())) {
    if (entry.is_regular_file()) sync_to_disk(entry.path());
  }
  const CommitLock lock(destination_);
  // Should the process die between the renames, the earlier output is in sight and is not swept up.
  const fs::path old = fs::path(destination_) +=
      ".replaced-" + temporary_.path().filename().string().substr(1);
  const bool moves_old = existing_ == Existing::Replace && is_folder(destination_);
  std::error_code error;
  if (moves_old) fs::rename(destination_, old, error);
  if (error) fail_to_write(destination_, error.value());
  fs::rename(path(), destination_, error);
  if (std::error_code ignored; moves_old)
    fs::rename(old, error ? destination_ : temporary_.path() / old.filename(), ignored);
  if (error) fail_to_write(destination_, error.value());
}

}  // namespace bitlathe
