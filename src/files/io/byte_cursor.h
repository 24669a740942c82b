// Little-endian fields of binary headers, in and out.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

#include "files/io/input_file.h"

namespace bitlathe {

template <class Number>
void append_number(std::string& bytes, Number value) {
  bytes.append(std::bit_cast<std::array<char, sizeof value>>(value).data(), sizeof value);
}

/// `bytes` holds at least sizeof(Number).
template <class Number>
Number number_at(std::string_view bytes) {
  std::array<char, sizeof(Number)> first = {};
  bytes.copy(first.data(), first.size());
  return std::bit_cast<Number>(first);
}

/// Walks through a file from its start, reading ahead.
class ByteCursor {
 public:
  /// Going past byte `limit` is an error.
  ByteCursor(const InputFile& file, std::size_t limit) : file_(file), limit_(limit) {}

  [[nodiscard]] std::size_t position() const { return position_; }

  /// Throws unless `count` items of `item_bytes` each can follow.
  void expect(std::size_t count, std::size_t item_bytes) const;

  /// The next `count` bytes, valid until the next call.
  std::string_view take(std::size_t count) {
    if (count > buffer_start_ + buffer_.size() - position_) refill(count);
    const std::string_view bytes(buffer_.data() + (position_ - buffer_start_), count);
    position_ += count;
    return bytes;
  }

  template <class Number>
  Number number() {
    return number_at<Number>(take(sizeof(Number)));
  }

 private:
  void refill(std::size_t count);

  const InputFile& file_;
  std::size_t limit_;
  std::size_t position_ = 0;
  std::size_t buffer_start_ = 0;
  std::string buffer_;
};

}  // namespace bitlathe
