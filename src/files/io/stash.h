#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "files/io/output_file.h"

namespace bitlathe {

/// Room for bytes that are needed again soon. Several threads may use different ranges at once.
class Stash {
 public:
  /// In memory if `folder` is empty, and otherwise in a temporary file there.
  Stash(std::size_t size, const std::filesystem::path& folder);

  void write(std::size_t offset, std::span<const std::byte> bytes);
  void read(std::size_t offset, std::span<std::byte> out) const;

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::optional<OutputFile> file_;
};

}  // namespace bitlathe
