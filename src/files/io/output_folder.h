#pragma once

#include <filesystem>
#include <span>

#include "files/io/temporary.h"

namespace bitlathe {

/// Whether a destination names a folder: "out", "out/" and "Qwen2.5-0.5B" do, "out.bin" does not.
bool names_a_folder(const std::filesystem::path& path);

/// A folder that is filled beside its destination and takes its place only on commit().
class OutputFolder {
 public:
  enum class Existing { Refuse, Replace };

  /// `existing` is for a folder that is not empty.
  OutputFolder(const std::filesystem::path& destination, Existing existing);

  /// Throws if any of `inputs`, or what it links to, is within the destination.
  void refuse_to_replace(std::span<const std::filesystem::path> inputs) const;
  /// Where to write the files.
  [[nodiscard]] std::filesystem::path path() const {
    return temporary_.path() / destination_.filename();
  }
  void commit();

 private:
  std::filesystem::path destination_;
  Existing existing_;
  Temporary temporary_;
};

}  // namespace bitlathe
