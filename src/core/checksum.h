// For noticing damage and change. The values may differ between builds, so no format holds them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace bitlathe {

inline std::uint64_t checksum(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

/// The checksum of a whole, from that of its parts so far and that of the next.
inline std::uint64_t chained(std::uint64_t so_far, std::uint64_t next) {
  const std::array both = {so_far, next};
  return checksum(std::as_bytes(std::span(both)));
}

}  // namespace bitlathe
