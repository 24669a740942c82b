#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace bitlathe {

/// A result this large has left the caches before it is used, so it may as well go around them.
inline constexpr std::size_t kStreamedBytes = std::size_t{32} << 20;

/// Writes without first reading the destination into the cache, as ordinary stores do. Other
/// threads may not see the bytes until it is destroyed.
class Streamer {
 public:
  Streamer() = default;
  ~Streamer();
  Streamer(Streamer&&) = default;

  /// A buffer, aligned as `destination` is, that send() will copy there.
  std::byte* room_for(std::span<std::byte> destination);
  void send() const;

 private:
  std::vector<std::byte> buffer_;
  const std::byte* room_ = nullptr;
  std::span<std::byte> destination_;
};

}  // namespace bitlathe
