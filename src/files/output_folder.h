#pragma once

#include <filesystem>
#include <span>

namespace bitlathe {

/// Whether a destination names a folder: "out", "out/" and "Qwen2.5-0.5B" do, "out.bin" does not.
bool names_a_folder(const std::filesystem::path& path);

/// A folder that is filled beside its destination and takes its place only on commit().
class OutputFolder {
 public:
  enum class Existing { Refuse, Replace };

  /// `existing` is for a folder that is not empty.
  OutputFolder(const std::filesystem::path& destination, Existing existing);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  /// Throws if any of `inputs`, or what it links to, is within the destination.
  void refuse_to_replace(std::span<const std::filesystem::path> inputs) const;
  /// Where to write the files.
  [[nodiscard]] std::filesystem::path path() const { return temporary_ / "new"; }
  void commit();

 private:
  [[nodiscard]] bool holds(const std::filesystem::path& path) const;
  void check(const std::error_code& error) const;

  std::filesystem::path destination_;
  Existing existing_;
  std::filesystem::path temporary_;
};

}  // namespace bitlathe
