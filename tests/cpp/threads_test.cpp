#include <future>

#include "bitlathe/files.h"
#include "bitlathe/layers.h"
#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

TEST(Threads, CallsAtOnceGiveWhatTheyGiveAlone) {
  const TensorData matrix = weights({320, 512});
  const TensorData rows = weights({3, 512});
  const QuantizedLinear layer(matrix);
  const ScratchFolder folder;
  const auto work = [&](const Context& context) {
    NamedTensors results = {{"product", layer.forward(rows, context)}};
    for (const char* scheme : {"int8,channel", "uint4,group:32", "nvfp4", "q4_k"})
      results[scheme] = quantize(matrix, Scheme::parse(scheme), context);
    // On a lattice, whose tables are built by whichever call comes first.
    results["iq3_s"] = quantize(rows, {IQ3_S}, context);
    const Range range = CalibrationData(matrix, 256, context).range(RangeMethod::mse());
    results["range"] = TensorData({range.min, range.max}, {2});
    save_tensors(folder / "shared.safetensors", results, context);
    return load_tensors(folder / "shared.safetensors", context);
  };

  std::vector<std::future<NamedTensors>> calls;
  for (int i = 0; i < 3; ++i) {
    calls.push_back(std::async(std::launch::async, work, std::cref(Context::shared())));
    calls.push_back(std::async(std::launch::async, [&] { return work(Context({.threads = 2})); }));
  }
  for (auto& call : calls) call.wait();
  const NamedTensors alone = work(Context({.threads = 1}));
  for (auto& call : calls) EXPECT_TRUE(call.get() == alone);
}

}  // namespace
}  // namespace bitlathe::testing
