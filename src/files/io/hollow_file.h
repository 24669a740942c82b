#pragma once

#include <cstddef>
#include <cstdio>
#include <memory>
#include <span>

namespace bitlathe {

using FileStream = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// A stream of `size` bytes: `head`, and then zeros that take neither memory nor disk.
FileStream hollow_file(std::span<const std::byte> head, std::size_t size);

}  // namespace bitlathe
