// Chooses a scale from many batches, then quantizes a new batch into the program's own buffer.
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>

#include "bitlathe/calibration.h"
#include "bitlathe/quantize.h"

int main() try {
  using namespace bitlathe;
  std::mt19937_64 engine(1);
  const auto next_batch = [&] {
    return TensorData::random({8, 512}, Distribution::normal(1, 2), engine);
  };

  CalibrationData statistics;
  for (int batch = 0; batch < 100; ++batch) statistics.update(next_batch());

  const Scheme scheme = {DType::QUInt8};
  const QuantizationParams params = statistics.params(RangeMethod::mse(), scheme);
  const TensorData batch = next_batch();
  std::vector<std::uint8_t> codes(batch.num_elements());
  quantize_into(batch, scheme, params, std::as_writable_bytes(std::span(codes)));

  std::cout << statistics << '\n' << params << '\n' << "first code: " << int{codes[0]} << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
