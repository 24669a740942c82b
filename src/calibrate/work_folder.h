#pragma once

#include <cstddef>
#include <cstring>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace bitlathe {

/// Where a long run keeps each finished piece, as a file, so that the same command can go on after
/// an interruption. It lies hidden beside the output, and only one run at a time can hold it.
class WorkFolder {
 public:
  /// Pieces left by a run with another `fingerprint` are discarded.
  WorkFolder(const std::filesystem::path& output, const std::string& fingerprint);
  /// Removes the folder, unless it has pieces and discard() was not called.
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool has(const std::string& piece) const {
    return std::filesystem::exists(path_ / piece);
  }
  void discard() { discarded_ = true; }

  template <class T>
  void save(const std::string& piece, const std::vector<T>& values) const {
    save_bytes(piece, std::as_bytes(std::span(values)));
  }

  template <class T>
  [[nodiscard]] std::vector<T> load(const std::string& piece) const {
    const std::string bytes = load_bytes(piece);
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
    return values;
  }

 private:
  void save_bytes(const std::string& piece, std::span<const std::byte> bytes) const;
  [[nodiscard]] std::string load_bytes(const std::string& piece) const;

  std::filesystem::path path_;
  int lock_ = -1;
  bool discarded_ = false;
};

}  // namespace bitlathe
