// Multiplies by weights that are packed once, and runs a quantized convolution.
#include <bitlathe/layers.h>
#include <bitlathe/products.h>
#include <bitlathe/quantize.h>

#include <iostream>
#include <random>

int main() try {
  using namespace bitlathe;
  std::mt19937 random(1);
  const auto normal = [&](Shape shape) {
    return TensorData::random(std::move(shape), Distribution::normal(0, 1), random);
  };

  const TensorData weights = quantize(normal({512, 256}), Scheme::parse("int4,group:32"));
  const PackedWeights packed(weights, WeightLayout::OutputsByInputs);
  const TensorData rows = normal({8, 256});
  const TensorData exact = quantized_matmul(rows, packed);
  const TensorData fast = quantized_matmul(rows, packed, Activations::Int8);
  std::cout << "quantizing the rows too: " << measure_error(exact, fast).snr_db() << " dB\n";

  const QuantizedConv2d layer(normal({32, 16, 3, 3}), normal({32}), {.stride = {2, 2}});
  std::cout << "convolution: " << layer.forward(normal({1, 16, 9, 9})).meta() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
