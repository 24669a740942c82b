#include "core/streaming.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/streaming.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

void stream_lines(const std::uint8_t* from, std::size_t count, std::uint8_t* to) {
  for (std::size_t i = 0; i < count; i += 4 * kLanes)
    hn::Stream(hn::LoadU(DB(), from + i), DB(), to + i);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(stream_lines);

std::byte* Streamer::room_for(std::span<std::byte> destination) {
  // A load waits for any earlier store at the same place in another page. With both sides at one
  // place in their pages, each load comes before that store.
  constexpr std::size_t kPage = 4096;
  buffer_.resize(std::max(buffer_.size(), destination.size() + kPage));
  const std::size_t skip = (reinterpret_cast<std::uintptr_t>(destination.data()) -
                            reinterpret_cast<std::uintptr_t>(buffer_.data())) %
                           kPage;
  destination_ = destination;
  room_ = &buffer_[skip];
  return &buffer_[skip];
}

void Streamer::send() const {
  const std::span<const std::byte> from(room_, destination_.size());
  std::byte* to = destination_.data();
  constexpr std::size_t kLine = 64;
  const std::size_t head = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % kLine);
  const std::size_t lines = (from.size() - head) / kLine * kLine;
  std::ranges::copy(from.first(head), to);
  HWY_DYNAMIC_DISPATCH(stream_lines)(reinterpret_cast<const std::uint8_t*>(from.data() + head),
                                     lines, reinterpret_cast<std::uint8_t*>(to + head));
  std::ranges::copy(from.subspan(head + lines), to + head + lines);
}

Streamer::~Streamer() {
  if (!buffer_.empty()) hwy::FlushStream();
}

}  // namespace bitlathe
#endif
