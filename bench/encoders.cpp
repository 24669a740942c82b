// Times our encoders and ggml's on one core: bench_encoders WEIGHTS IMPORTANCE [benchmark flags].
// Both files are raw f32: rows of weights, and an importance for each column.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <ggml.h>

#include <span>
#include <vector>

#include "codecs/codec.h"
#include "core/simd.h"
#include "files/io/input_file.h"

namespace bitlathe {
namespace {

std::vector<float> read_floats(const char* path) {
  const InputFile file(path);
  std::vector<float> values(file.size() / sizeof(float));
  file.read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

/// An empty `target` stands for ggml.
void time_encoder(benchmark::State& state, const Codec& codec, std::string_view target,
                  const EncodeInput& input, std::size_t columns) {
  std::vector<std::byte> bytes(codec.row_bytes(input.values.size()));
  const auto count = static_cast<std::int64_t>(input.values.size());
  const auto row = static_cast<std::int64_t>(columns);
  if (!target.empty()) use_simd_target(target);
  while (state.KeepRunning()) {
    if (target.empty()) {
      ggml_quantize_chunk(static_cast<ggml_type>(*codec.gguf_type), input.values.data(),
                          bytes.data(), 0, count / row, row, input.importance.data());
    } else {
      codec.encode(input, bytes.data());
    }
    benchmark::DoNotOptimize(bytes.data());
  }
  state.SetItemsProcessed(state.iterations() * count);
}

void run(const std::vector<float>& weights, const std::vector<float>& importance) {
  std::vector<std::string_view> targets = {""};
  for (const std::string_view target : simd_targets()) {
    if (targets.size() == 1 || target == "AVX2") targets.push_back(target);
  }
  for (const Codec& codec : all_codecs()) {
    if (!codec.gguf_type || codec.encode == nullptr || codec.bits_per_value() > 16) continue;
    for (const bool weighted : {false, true}) {
      if (!weighted && ggml_quantize_requires_imatrix(static_cast<ggml_type>(*codec.gguf_type)))
        continue;
      const EncodeInput input{weights, weighted ? std::span(importance) : std::span<const float>()};
      for (const std::string_view target : targets) {
        const std::string name = fmt::format("{}/{}/{}", codec.name, weighted ? "imatrix" : "plain",
                                             target.empty() ? "ggml" : target);
        benchmark::RegisterBenchmark(name, time_encoder, codec, target, input, importance.size());
      }
    }
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace bitlathe

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  benchmark::Initialize(&argc, argv);
  if (argc != 3) return 2;
  bitlathe::run(bitlathe::read_floats(argv[1]), bitlathe::read_floats(argv[2]));
}
