// Checks that the readers of several formats share.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Throws if `count` of `what`, a plural such as "tensors", is more than `limit`.
void check_limit(const std::filesystem::path& path, std::size_t count, std::size_t limit,
                 std::string_view what);

/// Throws unless the sizes other than 0 have a product that leaves room for arithmetic on bytes.
void check_shape(const std::filesystem::path& path, std::string_view name, const Shape& shape);

void check_unique_names(const std::filesystem::path& path, std::span<const StoredTensor> tensors);

/// Throws the error for a file that is not in the `expected` format, saying what it is if that
/// shows: empty, a pickle, a web page.
[[noreturn]] void fail_wrong_format(const InputFile& file, std::string_view expected);

/// Throws the error for weights that are saved as a pickle.
[[noreturn]] void fail_pickle(const std::filesystem::path& path);

}  // namespace bitlathe
