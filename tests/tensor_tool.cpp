// Lets the Python tests, which have the oracles, call the library:
//   tensor_tool OPERATION ARGUMENT INPUT.npz OUTPUT.npy
#include <exception>
#include <iostream>
#include <string>

#include "bitlathe/files.h"
#include "bitlathe/quantize.h"

namespace bitlathe {
namespace {

QuantizationParams given_params(const NamedTensors& arrays, const Scheme& scheme) {
  return {arrays.at("scale").iter<float>(), arrays.at("zero_point").iter<std::int32_t>(),
          scheme.granularity};
}

/// The bits of each element, for types that NumPy lacks.
TensorData bits_of(const TensorData& floats) {
  if (block_bytes(floats.dtype()) == 1) return floats.codes();
  return floats.view(floats.meta().with_dtype(DType::U16));
}

TensorData run(const std::string& operation, const std::string& argument,
               const NamedTensors& arrays) {
  const TensorData& x = arrays.at("x");
  if (operation == "percentiles") {
    CalibrationData data({.num_bins = std::stoul(argument)});
    const std::size_t length = x.shape()[1];
    for (std::size_t row = 0; row < x.shape()[0]; ++row) {
      data.update(x.as_slice<float>().subspan(row * length, length));
    }
    std::vector<double> results = arrays.at("percents").to_vec<double>();
    for (double& percent : results) percent = data.percentile(percent);
    return TensorData::from(results);
  }
  const Scheme scheme = Scheme::parse(argument);
  if (operation == "narrow") return bits_of(x.convert_dtype(scheme.dtype));
  if (operation == "widen" && block_bytes(scheme.dtype) == 2) {
    return x.view(x.meta().with_dtype(scheme.dtype)).convert<float>();
  }
  if (operation == "quantize")
    return quantize(x, scheme.dtype, given_params(arrays, scheme)).codes();
  return TensorData::quantized(x, scheme.dtype, given_params(arrays, scheme)).dequantize();
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) try {
  if (argc != 5) return 2;
  bitlathe::save_tensor(argv[4], bitlathe::run(argv[1], argv[2], bitlathe::load_tensors(argv[3])));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
