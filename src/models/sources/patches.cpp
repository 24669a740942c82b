#include "models/sources/patches.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "tensor/tiles.h"

namespace bitlathe {
namespace {

/// The longest patch that starts at value `first` and has at most `count` values.
Patch patch_at(const MatrixStack& stack, std::size_t first, std::size_t count) {
  const std::size_t row = first / stack.columns;
  Patch patch = {row / stack.rows, row % stack.rows, 1, first % stack.columns, 0};
  patch.columns = std::min(count, stack.columns - patch.first_column);
  if (patch.columns == stack.columns) {
    // A filler's buffers grow with its patch.
    const std::size_t rows = std::min(count, kPieceValues) / stack.columns;
    patch.rows = std::clamp<std::size_t>(rows, 1, stack.rows - patch.first_row);
  }
  return patch;
}

}  // namespace

MatrixStack::MatrixStack(const Shape& shape) {
  for (const std::size_t size : shape) {
    matrices *= std::exchange(rows, std::exchange(columns, size));
  }
}

StoredTensor computed_by_patch(std::string name, Shape shape, PatchFiller fill) {
  const MatrixStack stack(shape);
  const auto read = [stack, shared = std::make_shared<const PatchFiller>(std::move(fill))](
                        std::size_t offset, std::span<std::byte> out) {
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(out.data()) % alignof(float) == 0;
    Scratch<float> aligned;
    for (std::size_t first = offset / sizeof(float); !out.empty();) {
      const Patch patch = patch_at(stack, first, out.size() / sizeof(float));
      const std::size_t count = patch.rows * patch.columns;
      const std::span<float> values =
          is_aligned ? std::span(reinterpret_cast<float*>(out.data()), count) : aligned.take(count);
      (*shared)(patch, values);
      if (!is_aligned) std::ranges::copy(std::as_bytes(values), out.begin());
      first += count;
      out = out.subspan(values.size_bytes());
    }
  };
  return {std::move(name), TensorMeta::from_shape(std::move(shape), DType::F32), read};
}

std::vector<float> floats_of(const StoredTensor& tensor, std::size_t first, std::size_t count) {
  std::vector<float> values(count);
  tensor.read(first * sizeof(float), std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace bitlathe
