#include "codecs/floats.h"

#include <ggml.h>

#include <cfloat>
#include <cmath>
#include <numeric>

#include "support.h"

namespace bitlathe::testing {
namespace {

struct HalfFormat {
  DType dtype;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);
};

const HalfFormat kHalfFormats[] = {
    {DType::F16, ggml_fp16_to_fp32, ggml_fp32_to_fp16},
    {DType::BF16, [](std::uint16_t bits) { return ggml_bf16_to_fp32({bits}); },
     [](float value) { return ggml_fp32_to_bf16(value).bits; }},
};

TEST(Floats, EveryHalfCodeDecodesAsInGgml) {
  std::vector<std::uint16_t> codes(65536);
  std::iota(codes.begin(), codes.end(), 0);
  for (const HalfFormat& format : kHalfFormats) {
    on_every_target([&] {
      std::vector<float> decoded(codes.size());
      codec_of(format.dtype).decode(reinterpret_cast<const std::byte*>(codes.data()), decoded);
      for (const std::uint16_t code : codes) {
        const float expected = format.widen(code);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(decoded[code])
                                         : bits_of({decoded[code]}) == bits_of({expected}))
            << format.dtype << " code " << code;
      }
    });
  }
}

TEST(Floats, EveryTieAndItsNeighboursRoundAsInGgml) {
  for (const HalfFormat& format : kHalfFormats) {
    // Thirteen values at first, so that the last vector is ragged.
    std::vector<float> values = {INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, 65519.0F, 65520.0F, 1e9F,
                                 FLT_MIN,  1e-45F,    -1e-45F, 1e-8F,    3.7F,     -0.0F};
    for (int code = 0; code < 65535; ++code) {
      const float low = format.widen(code);
      const float tie = low + (format.widen(code + 1) - low) / 2;
      if (!std::isfinite(tie)) continue;
      values.insert(values.end(),
                    {low, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, tie * 2)});
    }
    on_every_target([&] {
      std::vector<std::uint16_t> codes(values.size());
      codec_of(format.dtype).encode({values}, reinterpret_cast<std::byte*>(codes.data()));
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_EQ(codes[i], format.narrow(values[i])) << format.dtype << " of " << values[i];
      }
    });
  }
}

TEST(Floats, NanStaysNan) {
  const std::vector<float> values = {NAN, -NAN, std::bit_cast<float>(0x7F800001),
                                     std::bit_cast<float>(0xFFFFFFFF)};
  for (const HalfFormat& format : kHalfFormats) {
    on_every_target([&] {
      std::vector<std::uint16_t> codes(values.size());
      codec_of(format.dtype).encode({values}, reinterpret_cast<std::byte*>(codes.data()));
      for (const std::uint16_t code : codes) EXPECT_TRUE(std::isnan(format.widen(code)));
    });
  }
}

TEST(Floats, FindsTheFirstUnencodableValueAnywhere) {
  on_every_target([] {
    EXPECT_EQ(find_unencodable(std::vector<float>(37, -2.0F), 2.0F), std::nullopt);
    for (const float bad : {NAN, -INFINITY, 2.5F}) {
      for (std::size_t index = 0; index < 37; ++index) {
        std::vector<float> values(37, 1.0F);
        values[index] = values.back() = bad;
        EXPECT_EQ(find_unencodable(values, 2.0F), index);
      }
    }
  });
}

}  // namespace
}  // namespace bitlathe::testing
