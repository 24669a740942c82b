// Quantizes one matrix in several ways, and prints what each loses.
#include <exception>
#include <iostream>
#include <random>

#include "bitlathe/quantize.h"

int main() try {
  using namespace bitlathe;
  std::mt19937_64 engine(1);
  const TensorData weights = TensorData::random({256, 1024}, Distribution::normal(0, 0.02), engine);

  for (const char* name :
       {"bf16", "int8", "int8,channel", "fp8_e4m3", "int4,group:32", "nf4", "nvfp4", "q4_k"}) {
    const TensorData quantized = quantize(weights, Scheme::parse(name));
    std::cout << name << ": " << measure_error(weights, quantized).snr_db() << " dB\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
