// The files beside an ONNX model that hold its tensors' bytes.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe::onnx {

class ExternalData {
 public:
  /// A tensor's `external_data` entries. Those that it lacks are empty.
  struct Entries {
    std::string location;
    std::string offset;
    std::string length;
  };

  struct Range {
    std::filesystem::path file;
    std::size_t offset = 0;
    std::size_t length = 0;

    [[nodiscard]] std::string read() const;
  };

  explicit ExternalData(std::filesystem::path model) : model_(std::move(model)) {}

  /// Checks the entries against the file, and reads none of it. `usual_length` is for a tensor that
  /// states none; without it, that is the rest of the file.
  Range claim(std::string_view tensor, const Entries& entries,
              std::optional<std::size_t> usual_length);

  [[nodiscard]] std::vector<std::filesystem::path> files() const;

 private:
  [[nodiscard]] std::filesystem::path find(std::string_view tensor,
                                           const std::string& location) const;

  std::filesystem::path model_;
  /// Bytes, by file.
  std::map<std::filesystem::path, std::size_t> claimed_;
};

}  // namespace bitlathe::onnx
