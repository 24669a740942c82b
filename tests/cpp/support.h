// Helpers that several test files share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "bitlathe/error.h"
#include "codecs/codec.h"
#include "core/simd.h"

namespace bitlathe::testing {

using Floats = std::vector<float>;

/// Runs `check` once on each SIMD target that this machine has, the best one last.
template <class Check>
void on_every_target(Check check) {
  const auto targets = simd_targets();
  for (auto target = targets.rbegin(); target != targets.rend(); ++target) {
    SCOPED_TRACE(std::string(*target));
    use_simd_target(*target);
    check();
  }
}

/// For EXPECT_THAT([&] { ... }, fails_with(code, "words of the message")).
inline auto fails_with(ErrorCode code, const std::string& words = "") {
  using namespace ::testing;
  return Throws<Error>(
      AllOf(Property(&Error::code, code), Property(&Error::what, HasSubstr(words))));
}

/// Bell-shaped with heavy tails, like trained weights.
inline std::vector<float> weight_like(std::size_t count, unsigned seed, float scale = 0.05F) {
  std::mt19937 random(seed);
  std::student_t_distribution<float> distribution(6);
  std::vector<float> values(count);
  for (float& value : values) value = scale * distribution(random);
  return values;
}

/// For comparisons that tell -0 from 0 and accept equal NaNs.
inline std::vector<std::uint32_t> bits_of(const std::vector<float>& values) {
  std::vector<std::uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

/// The GGUF block types that can be encoded.
inline std::vector<DType> block_types() {
  std::vector<DType> types;
  for (const Codec& codec : all_codecs()) {
    if (codec.block_format != nullptr) types.push_back(codec.dtype);
  }
  return types;
}

/// An empty folder that lasts as long as this object.
class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directories(path_); }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_ = std::filesystem::temp_directory_path() /
                                ("bitlathe-test-" + std::to_string(std::random_device()()));
};

}  // namespace bitlathe::testing
