// Times 4-bit matrix-vector products, ours and ggml's Q4_0: bench_products THREADS OUTPUTS INPUTS.
// Both start from float activations. Prints the best seconds of ours, ggml's, and ggml's repacked.
#include <fmt/format.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <string>

#include "bitlathe/layers.h"
#include "bitlathe/quantize.h"

namespace bitlathe {
namespace {

template <class Work>
double best_seconds(const Work& work) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> best(1e9);
  for (const auto end = Clock::now() + std::chrono::milliseconds(300); Clock::now() < end;) {
    const auto start = Clock::now();
    work();
    best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
  }
  return best.count();
}

/// Where llama.cpp puts weights for its interleaved kernels.
ggml_backend_buffer_type_t repacking_buffer() {
  auto* registry = ggml_backend_cpu_reg();
  const auto extras = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(registry, "ggml_backend_dev_get_extra_bufts"));
  for (auto* each = extras(ggml_backend_reg_dev_get(registry, 0)); *each != nullptr; ++each) {
    if (std::string(ggml_backend_buft_name(*each)) == "CPU_REPACK") return *each;
  }
  return ggml_backend_cpu_buffer_type();
}

double time_ggml(const TensorData& blocks, const TensorData& vector, int threads,
                 ggml_backend_buffer_type_t buffer) {
  const auto inputs = static_cast<std::int64_t>(blocks.shape()[1]);
  const ggml_context_ptr stored(ggml_init({1 << 20, nullptr, true}));
  ggml_tensor* weights = ggml_new_tensor_2d(stored.get(), GGML_TYPE_Q4_0, inputs,
                                            static_cast<std::int64_t>(blocks.shape()[0]));
  const ggml_backend_buffer_ptr memory(
      ggml_backend_alloc_ctx_tensors_from_buft(stored.get(), buffer));
  // A build without AVX2 or Arm's dot product has no interleaved kernels.
  if (weights->extra == nullptr && buffer != ggml_backend_cpu_buffer_type()) return NAN;
  ggml_backend_tensor_set(weights, blocks.as_bytes().data(), 0, blocks.as_bytes().size());

  const ggml_context_ptr context(ggml_init({16 << 20, nullptr, false}));
  ggml_tensor* input = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, inputs);
  std::ranges::copy(vector.as_slice<float>(), ggml_get_data_f32(input));
  ggml_cgraph* graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, ggml_mul_mat(context.get(), weights, input));
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  ggml_threadpool* pool = ggml_threadpool_new(&params);
  ggml_cplan plan = ggml_graph_plan(graph, threads, pool);
  std::vector<std::uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  const double seconds = best_seconds([&] { ggml_graph_compute(graph, &plan); });
  ggml_threadpool_free(pool);
  return seconds;
}

void run(int threads, std::size_t outputs, std::size_t inputs) {
  std::mt19937 random(1);
  const Context context({.threads = threads});
  const TensorData matrix =
      TensorData::random({outputs, inputs}, Distribution::normal(0, 1), random);
  const TensorData vector = TensorData::random({inputs}, Distribution::normal(0, 1), random);
  const QuantizedLinear layer(matrix, {}, {Scheme::parse("int4,group:32")}, context);
  const TensorData blocks = quantize(matrix, {DType::Q4_0}, context);
  const double ours = best_seconds([&] { static_cast<void>(layer.forward(vector, context)); });
  ggml_cpu_init();
  fmt::print("{} {} {}\n", ours, time_ggml(blocks, vector, threads, ggml_backend_cpu_buffer_type()),
             time_ggml(blocks, vector, threads, repacking_buffer()));
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 4) return 2;
  bitlathe::run(std::stoi(argv[1]), std::stoul(argv[2]), std::stoul(argv[3]));
}
