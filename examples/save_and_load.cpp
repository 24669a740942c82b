// Quantizes a strided view of the program's own memory, saves it, and reads it back.
#include <exception>
#include <iostream>
#include <span>
#include <vector>

#include "bitlathe/files.h"
#include "bitlathe/quantize.h"

int main() try {
  using namespace bitlathe;
  const std::vector<float> memory = {7, -2, 3, 14, -1, 4};
  const TensorData transposed =
      TensorData::borrow(std::as_bytes(std::span(memory)),
                         TensorMeta::from_shape_and_strides({2, 3}, {1, 2}, 0, DType::F32));

  const Scheme scheme = {.dtype = DType::QInt4, .granularity = Granularity::per_channel(0)};
  save_tensors("example.safetensors", {{"weight", quantize(transposed, scheme)}});

  const TensorData loaded = load_tensors("example.safetensors").at("weight");
  std::cout << loaded << '\n' << loaded.dequantize() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
