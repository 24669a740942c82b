// Times the tensor library's operations, and plain loops that move the same bytes.
//   bench_tensors ROWS COLUMNS THREADS [flags of Google Benchmark]
// tensors.py sets the figures beside the rivals'.
#include <benchmark/benchmark.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "bitlathe/calibration.h"
#include "bitlathe/quantize.h"
#include "core/parallel.h"
#include "core/sizes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "../bench/tensors.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// The compiler turns these loops into vector code for each target.
HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

template <class From, class To>
void move_each(const std::byte* in, std::byte* out, std::size_t begin, std::size_t end) {
  const auto* __restrict from = reinterpret_cast<const From*>(in);
  auto* __restrict to = reinterpret_cast<To*>(out);
  for (std::size_t i = begin; i < end; ++i) to[i] = static_cast<To>(from[i]);
}

void plain_loop(int from_bytes, int to_bytes, const std::byte* in, std::byte* out,
                std::size_t begin, std::size_t end) {
  if (to_bytes == 1) move_each<std::uint32_t, std::uint8_t>(in, out, begin, end);
  if (to_bytes == 2) move_each<std::uint32_t, std::uint16_t>(in, out, begin, end);
  if (from_bytes == 1) move_each<std::uint8_t, std::uint32_t>(in, out, begin, end);
  if (from_bytes == 2) move_each<std::uint16_t, std::uint32_t>(in, out, begin, end);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(plain_loop);

namespace {

using Work = std::function<void()>;

struct Bench {
  const TensorData& input;
  /// Room for any result, touched before the clock starts.
  TensorData& room;
  const Context& context;

  [[nodiscard]] std::span<std::byte> room_for(DType dtype) const {
    return room.as_mut_bytes().first(input.meta().with_dtype(dtype).byte_size());
  }
};

using Operation = std::function<Work(const Bench&)>;

std::shared_ptr<TensorData> shared(TensorData tensor) {
  return std::make_shared<TensorData>(std::move(tensor));
}

void add_scheme(const Scheme& scheme, std::map<std::string, Operation>& operations) {
  const auto params_for = [scheme](const Bench& b) {
    return choose_params(find_ranges(b.input, scheme.granularity), scheme);
  };
  operations["given " + scheme.name()] = [=](const Bench& b) -> Work {
    return [=, params = params_for(b)] {
      quantize_into(b.input, scheme, params, b.room_for(scheme.dtype), b.context);
    };
  };
  operations["allocating " + scheme.name()] = [=](const Bench& b) -> Work {
    return [=, params = params_for(b)] { quantize(b.input, scheme, params, b.context); };
  };
  operations["chosen " + scheme.name()] = [=](const Bench& b) -> Work {
    return [=] { quantize_into(b.input, scheme, b.room_for(scheme.dtype), b.context); };
  };
  operations["dequantize " + scheme.name()] = [=](const Bench& b) -> Work {
    return [=, codes = shared(quantize(b.input, scheme))] {
      dequantize_into(*codes, b.room.as_mut_slice<float>(), b.context);
    };
  };
}

Operation plain(int from_bytes, int to_bytes) {
  return [=](const Bench& b) -> Work {
    const std::size_t count = b.input.num_elements();
    return [=, in = b.input.as_bytes().data(), out = b.room.as_mut_bytes().data()] {
      parallel_for(b.context, count, divide_up(count, b.context.threads()),
                   [&](auto begin, auto end) {
                     HWY_DYNAMIC_DISPATCH(plain_loop)(from_bytes, to_bytes, in, out, begin, end);
                   });
    };
  };
}

std::map<std::string, Operation> all_operations() {
  std::map<std::string, Operation> operations;
  for (const char* name : {"int8", "int8,channel", "uint8,channel", "int8,channel:1",
                           "int4,group:32", "fp8_e4m3,channel", "mxfp4", "nvfp4", "nf4"}) {
    add_scheme(Scheme::parse(name), operations);
  }
  for (const DType dtype : {DType::F16, DType::BF16, DType::Fp8E4M3, DType::Fp8E5M2}) {
    const std::string name(dtype_name(dtype));
    operations["narrow " + name] = [=](const Bench& b) -> Work {
      return [=] { convert_into(b.input, dtype, b.room_for(dtype), b.context); };
    };
    operations["widen " + name] = [=](const Bench& b) -> Work {
      return [=, narrow = shared(b.input.convert_dtype(dtype))] {
        convert_into(*narrow, DType::F32, b.room_for(DType::F32), b.context);
      };
    };
  }
  for (const int bytes : {1, 2}) {
    operations["plain to " + std::to_string(bytes)] = plain(4, bytes);
    operations["plain from " + std::to_string(bytes)] = plain(bytes, 4);
  }
  operations["update"] = [](const Bench& b) -> Work {
    return [=, data = CalibrationData()]() mutable { data.update(b.input, b.context); };
  };
  operations["measure"] = [](const Bench& b) -> Work {
    return
        [=, codes = shared(quantize(b.input, {}))] { measure_error(b.input, *codes, b.context); };
  };
  return operations;
}

/// Normally distributed values that repeat after a while, since drawing them all is slow.
TensorData bell_shaped(const Shape& shape) {
  std::mt19937_64 engine(1);
  const TensorData draws = TensorData::random({100003}, Distribution::normal(0, 1), engine);
  const std::span<const float> values = draws.as_slice<float>();
  TensorData tensor = TensorData::zeros(shape);
  std::size_t next = 0;
  for (float& value : tensor.as_mut_slice<float>()) value = values[next++ % values.size()];
  return tensor;
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) {
  using namespace bitlathe;
  benchmark::Initialize(&argc, argv);
  if (argc != 4) return 2;
  const TensorData input = bell_shaped({std::stoul(argv[1]), std::stoul(argv[2])});
  TensorData room = TensorData::zeros(input.shape());
  const Context context({.threads = std::stoi(argv[3])});
  for (const auto& [name, operation] : all_operations()) {
    benchmark::RegisterBenchmark(name, [&, operation,
                                        work = Work()](benchmark::State& state) mutable {
      if (!work) work = operation({input, room, context});
      while (state.KeepRunning()) work();
    })->UseRealTime();
  }
  benchmark::RunSpecifiedBenchmarks();
}
#endif
