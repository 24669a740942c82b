#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace bitlathe {

/// The machine's memory, or as much of it as a container allows this process.
std::size_t physical_memory_bytes();
/// The least limit of this process's control groups and their parents, or SIZE_MAX if they have
/// none. `root` holds the folders proc and sys.
std::size_t control_group_limit(const std::filesystem::path& root);
/// Has the allocator give back what it keeps for reuse, which would count against a limit.
void release_freed_memory();
/// Uninitialised bytes, aligned for any vector. Null if there is not enough memory.
std::shared_ptr<std::byte> allocate_aligned(std::size_t size);

/// A number, and what follows it in lower case: "4.2bpw".
struct Quantity {
  double number;
  std::string unit;
};

/// The number is finite and above 0. `what` names the option, for the message.
Quantity parse_quantity(std::string_view text, std::string_view what);

/// "90MB", "1.5 GiB" or plain bytes. MB is 10^6 bytes and MiB 2^20.
std::size_t parse_bytes(std::string_view text, std::string_view what);

/// In megabytes, rounded up, as parse_bytes takes it: "90.1MB".
std::string megabytes(std::size_t bytes);

}  // namespace bitlathe
