#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "bitlathe/tensor_meta.h"
#include "files/io/input_file.h"

namespace bitlathe {

struct PackedForm;
struct StoredParams;

/// A tensor whose bytes stay where they are until they are asked for, a range at a time.
struct StoredTensor {
  /// Fills `out` from byte `offset` of the tensor's row-major form, in meta's dtype. Ranges start
  /// and end on whole elements or blocks. Several threads may read at once.
  using Reader = std::function<void(std::size_t offset, std::span<std::byte> out)>;

  std::string name;
  TensorMeta meta;
  Reader read;
  /// Reading fewer rows than this at a time is slow, as for a tensor that is stored transposed.
  std::size_t rows_per_read = 1;
  /// For scaled codes. They stay in the file too, so `meta` is without them.
  std::shared_ptr<const StoredParams> params = nullptr;
  /// For values that are decoded from a quantized checkpoint, and for views of those.
  std::shared_ptr<const PackedForm> packed = nullptr;
};

/// Reads a tensor that lies in one piece from byte `start` of `file`.
inline StoredTensor::Reader file_range_reader(std::shared_ptr<const InputFile> file,
                                              std::size_t start) {
  return [file = std::move(file), start](std::size_t offset, std::span<std::byte> out) {
    file->read(start + offset, out);
  };
}

}  // namespace bitlathe
