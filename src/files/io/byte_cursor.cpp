#include "files/io/byte_cursor.h"

#include <algorithm>
#include <cstdint>

#include "core/fail.h"
#include "core/sizes.h"

namespace bitlathe {

void ByteCursor::expect(std::size_t count, std::size_t item_bytes) const {
  const std::size_t bytes = checked_multiply(count, item_bytes).value_or(SIZE_MAX);
  const std::size_t end = checked_add(position_, bytes).value_or(SIZE_MAX);
  if (end > file_.size()) file_.fail_cut_short(end);
  if (end > limit_) {
    fail(ErrorCode::LimitExceeded, "{} has a header of at least {} bytes; the limit is {}",
         file_.path().string(), end, limit_);
  }
}

void ByteCursor::refill(std::size_t count) {
  constexpr std::size_t kReadAhead = std::size_t{1} << 16;
  expect(count, 1);
  const std::size_t left = std::min(file_.size(), limit_) - position_;
  buffer_.resize(std::max(count, std::min(kReadAhead, left)));
  buffer_start_ = position_;
  file_.read(position_, std::as_writable_bytes(std::span(buffer_)));
}

}  // namespace bitlathe
