// NumPy's files. A .npy is "\x93NUMPY", two version bytes, the header's length (u16 in version 1,
// then u32), a Python dict that gives the type, order and shape, and the elements. A .npz is a zip
// of NAME.npy members.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
/// What NumPy calls the first array that has no name.
inline constexpr std::string_view kUnnamedArray = "arr_0";

/// Whatever their order and endianness, arrays read as row-major and little-endian.
StoredTensor read_npy(const std::shared_ptr<const InputFile>& file);
/// What becomes of arrays of strings, objects and the like.
enum class NonNumbers { Refuse, Skip };
std::vector<StoredTensor> read_npz(const std::shared_ptr<const InputFile>& file,
                                   NonNumbers non_numbers = NonNumbers::Refuse);

bool numpy_has(DType dtype);
/// All that comes before the elements, of a type that NumPy has.
std::string npy_header(const TensorMeta& meta);

}  // namespace bitlathe
