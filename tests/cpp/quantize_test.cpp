#include "bitlathe/quantize.h"

#include <cfloat>
#include <cstring>
#include <map>
#include <numeric>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using G = Granularity;

std::vector<Scheme> scaled_schemes() {
  std::vector<Scheme> schemes;
  for (const Codec& codec : all_codecs()) {
    if (codec.scaled == nullptr) continue;
    schemes.push_back({codec.dtype});
    if (!codec.scaled->is_integer()) continue;
    const bool is_signed = codec.scaled->lowest < 0;
    schemes.push_back({codec.dtype, is_signed ? Mapping::Affine : Mapping::Symmetric});
    schemes.push_back({codec.dtype, Mapping::Offset});
  }
  return schemes;
}

// The plain reference: one element at a time, from the definitions.

std::size_t scale_index(const Shape& shape, const G& granularity, std::size_t flat) {
  if (granularity.kind == G::Kind::Tensor) return 0;
  const std::size_t axis = (granularity.axis + shape.size()) % shape.size();
  std::size_t index = 0;
  for (std::size_t dim = shape.size(), stride = 1; dim-- > 0; flat /= shape[dim]) {
    const std::size_t at = flat % shape[dim];
    if (granularity.kind == G::Kind::Channel && dim == axis) return at;
    const std::size_t group = dim == axis ? granularity.group_size : 1;
    index += at / group * stride;
    stride *= (shape[dim] - 1) / group + 1;
  }
  return index;
}

double rounded(double x, Rounding rounding) {
  if (rounding == Rounding::TiesToEven) return std::nearbyint(x);
  return rounding == Rounding::TiesUpward ? std::floor(x + 0.5) : std::round(x);
}

float nearest_level(const ScaledFormat& format, float x, const Floats& nf4_levels) {
  if (format.exponent_bits == 0) {
    std::size_t code = 0;
    while (code < 15 && x > (nf4_levels[code] + nf4_levels[code + 1]) / 2) ++code;
    return nf4_levels[code];
  }
  const int lowest_exponent = 2 - (1 << (format.exponent_bits - 1));
  const int mantissa_bits = format.bits - 1 - format.exponent_bits;
  const float step = std::ldexp(1.0F, std::max(std::ilogb(x), lowest_exponent) - mantissa_bits);
  return std::clamp(std::nearbyint(x / step) * step, -format.largest, format.largest);
}

Floats nf4_levels() {
  Ints codes(16);
  std::iota(codes.begin(), codes.end(), 0);
  return TensorData::quantized(codes, {16}, NF4, {{1}}).dequantize().to_vec<float>();
}

Floats reference(const TensorData& tensor, const Scheme& scheme, const QuantizationParams& params) {
  const ScaledFormat& format = *codec_of(scheme.dtype).scaled;
  const Floats levels = nf4_levels();
  Floats values = tensor.iter<float>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::size_t at = scale_index(tensor.shape(), params.granularity, i);
    const float scale = params.scales.at(at) / params.scale_divisor;
    if (!format.is_integer()) {
      values[i] = nearest_level(format, values[i] / scale, levels) * scale;
      continue;
    }
    const int zero = params.zero_points.empty() ? 0 : params.zero_points[at];
    const float offset = params.offsets.empty() ? 0 : params.offsets[at];
    const int lowest = format.lowest + (scheme.mapping == Mapping::Symmetric ? 1 : 0);
    const double code = std::clamp<double>(
        rounded((values[i] - offset) / scale, scheme.rounding) + zero, lowest, format.highest);
    values[i] = static_cast<float>(code - zero) * scale + offset;
  }
  return values;
}

std::vector<Range> reference_ranges(const TensorData& tensor, const G& granularity) {
  std::vector<Range> ranges;
  const Floats values = tensor.iter<float>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::size_t at = scale_index(tensor.shape(), granularity, i);
    if (at >= ranges.size()) ranges.resize(at + 1, {INFINITY, -INFINITY});
    ranges[at] = {std::min(ranges[at].min, values[i]), std::max(ranges[at].max, values[i])};
  }
  return ranges;
}

void expect_reference(const TensorData& tensor, const Scheme& scheme) {
  SCOPED_TRACE(scheme.name() + " " + printed(tensor.meta()));
  const std::vector<Range> ranges = reference_ranges(tensor, scheme.granularity);
  const QuantizationParams params = choose_params(ranges, scheme);
  const Floats expected = reference(tensor, scheme, params);
  const TensorData given = quantize(tensor, scheme, params, Context({.threads = 1}));
  on_every_target([&] {
    ASSERT_TRUE(find_ranges(tensor, scheme.granularity) == ranges);
    const TensorData chosen = quantize(tensor, scheme);
    ASSERT_TRUE(chosen == given);
    ASSERT_TRUE(dequantize(chosen).to_vec<float>() == expected);
  });
}

TEST(Quantize, EverySchemeFollowsTheReference) {
  for (const Shape& shape : {Shape{3, 77}, Shape{5, 128}}) {
    for (Scheme scheme : scaled_schemes()) {
      expect_reference(weights(shape), scheme);
      if (codec_of(scheme.dtype).scaled->scale_kind != ScaleKind::Float) continue;
      scheme.granularity = G::per_channel(1);
      expect_reference(weights(shape), scheme);
    }
  }
}

TEST(Quantize, EveryGranularityFollowsTheReference) {
  for (const Shape& shape : {Shape{9}, Shape{1, 1}, Shape{3, 5, 7}, Shape{6, 1, 33, 1},
                             Shape{2, 4101}, Shape{45, 3, 40}}) {
    const TensorData tensor = weights(shape);
    for (int axis = -1; axis < std::ssize(shape); ++axis) {
      for (const G& granularity : {G::per_channel(axis), G::per_group(1, axis),
                                   G::per_group(2, axis), G::per_group(20, axis)}) {
        expect_reference(tensor, {QUInt3, Mapping::Affine, granularity});
      }
    }
    expect_reference(tensor, {.granularity = G::per_row()});
  }
}

TEST(Quantize, LongRowsAndManyPiecesFollowTheReference) {
  const TensorData tensor = weights({2, 70001});
  for (const G& granularity : {G::per_tensor(), G::per_channel(1), G::per_group(1000)}) {
    expect_reference(tensor, {QInt4, Mapping::Affine, granularity});
  }
  expect_reference(tensor.view(TensorMeta::from_shape({1400, 100}, F32)), {NVFP4});
}

TEST(Quantize, RangesOfOneSignAndOfEveryLength) {
  for (std::size_t length = 1; length < 70; ++length) {
    for (const float shift : {-3.0F, 0.0F, 3.0F}) {
      Floats values = weight_like(length, length);
      for (float& value : values) value += shift;
      const Range expected = {std::ranges::min(values), std::ranges::max(values)};
      on_every_target(
          [&] { ASSERT_EQ(find_ranges(TensorData(values, {length}), {})[0], expected); });
    }
  }
}

TEST(Quantize, TiesGoWhereTheRoundingSays) {
  const TensorData ties(
      {-2.5F, -1.5F, -0.5F, -0.49999997F, 0.49999997F, 0.5F, 1.5F, 2.5F, 1e30F, -1e30F}, {10});
  const std::map<Rounding, Ints> expected = {
      {Rounding::TiesToEven, {-2, -2, 0, 0, 0, 0, 2, 2, 127, -127}},
      {Rounding::TiesAwayFromZero, {-3, -2, -1, 0, 0, 1, 2, 3, 127, -127}},
      {Rounding::TiesUpward, {-2, -1, 0, 0, 0, 1, 2, 3, 127, -127}}};
  on_every_target([&] {
    for (const auto& [rounding, codes] : expected) {
      EXPECT_EQ(quantize(ties, {.rounding = rounding}, {.scales = {1}}).iter<int>(), codes);
      EXPECT_EQ(quantize(ties, {.rounding = rounding}, {.scales = {1}, .offsets = {0}}).iter<int>(),
                codes);
    }
    // Rounding comes before the zero point is added, and the type's own limits apply.
    EXPECT_EQ(quantize(ties, QInt8, QuantizationParams::per_tensor(1, 1)).iter<int>(),
              (Ints{-1, -1, 1, 1, 1, 1, 3, 3, 127, -128}));
  });
}

TEST(Quantize, ChoosesTheDocumentedParameters) {
  const auto chosen = [](const char* scheme) {
    return choose_params(std::vector<Range>{{-2, 7}}, Scheme::parse(scheme));
  };
  using P = QuantizationParams;
  EXPECT_EQ(chosen("int8"), (P{{7.0F / 127}}));
  EXPECT_EQ(chosen("int8,bits:7"), (P{{7.0F / 63}}));
  EXPECT_EQ(chosen("uint4,symmetric"), (P{{1}, {8}}));
  EXPECT_EQ(chosen("uint4"), (P{{0.6F}, {3}}));
  EXPECT_EQ(chosen("int4,affine"), (P{{0.6F}, {-5}}));
  EXPECT_EQ(chosen("uint4,offset"), (P{.scales = {0.6F}, .offsets = {-2}}));
  EXPECT_EQ(chosen("fp8_e4m3").scales[0], 7.0F / 448);
  EXPECT_EQ(chosen("nf4").scales[0], 7);
  EXPECT_EQ(chosen("mxfp4").scales[0], 1);
  EXPECT_EQ(chosen("nvfp4").scales[0], 448);
  EXPECT_EQ(chosen("nvfp4").scale_divisor, 384);
}

TEST(Quantize, CodesArePackedLowestBitsFirstAndEachRowStartsAfresh) {
  const auto bytes = [](const Ints& codes, const Shape& shape, DType dtype) {
    const TensorData packed = TensorData::quantized(codes, shape, dtype, {{1}});
    EXPECT_EQ(packed.iter<int>(), codes);
    return packed.view(TensorMeta::from_shape({packed.as_bytes().size()}, U8)).iter<int>();
  };
  EXPECT_EQ(bytes({1, -2, 3, -8, 7, -1}, {2, 3}, QInt4), (Ints{0xE1, 0x03, 0x78, 0x0F}));
  EXPECT_EQ(bytes({0, 1, 2, 3, 1}, {5}, QUInt2), (Ints{0xE4, 0x01}));
  EXPECT_EQ(bytes({1, 2, 3, 4, 5, 6, 7, 0, 5}, {9}, QUInt3), (Ints{0xD1, 0x58, 0x1F, 5, 0, 0}));
  EXPECT_EQ(bytes({-1, 1}, {2}, QInt6), (Ints{0x7F, 0, 0}));
}

TEST(Quantize, Nf4LevelsAreQuantilesOfTheNormalDistribution) {
  const Floats levels = nf4_levels();
  const double outermost = 1 - (1.0 / 30 + 1.0 / 32) / 2;
  const double largest_quantile = 1.8481314;
  for (int code = 0; code < 16; ++code) {
    const double share = 0.5 + (outermost - 0.5) * (code - 7) / (code < 7 ? 7 : 8);
    EXPECT_NEAR(std::erfc(-levels[code] * largest_quantile / std::sqrt(2)) / 2, share, 1e-6);
  }
}

TEST(Quantize, ViewsAndOtherFloatTypesGiveWhatAContiguousCopyGives) {
  const TensorData base = weights({96, 64}).convert<bfloat16>().convert<float>();
  std::vector<std::byte> unaligned(1);
  unaligned.insert(unaligned.end(), base.as_bytes().begin(), base.as_bytes().end());
  const TensorData doubles = base.convert<double>();
  const TensorData halves = base.convert<bfloat16>();
  const TensorData views[] = {
      transposed(base),
      transposed(halves),
      transposed(doubles),
      base.view(TensorMeta::from_shape_and_strides({7, 32}, {64, 1}, 70, F32)),
      base.view(TensorMeta::from_shape_and_strides({4, 32}, {0, 2}, 3, F32)),
      base.view(TensorMeta::from_shape({64}, F32).with_storage_offset(5)),
      TensorData::borrow(std::span(unaligned).subspan(1), base.meta())};
  for (const TensorData& view : views) {
    const TensorData copy(view.iter<float>(), view.shape());
    for (const char* name : {"int8", "uint4,channel:-1", "int8,row", "mxfp4", "q4_0", "f16"}) {
      EXPECT_EQ(quantize(view, Scheme::parse(name)), quantize(copy, Scheme::parse(name))) << name;
    }
  }
  EXPECT_EQ(transposed(base).iter<float>()[1], base.as_slice<float>()[64]);
}

TEST(Quantize, AStridedViewOfCodesDequantizes) {
  const TensorData codes = quantize(weights({3, 5}), {.granularity = G::per_channel(0)});
  const auto& scales = codes.meta().quantization()->scales;
  const TensorData view = codes.view(TensorMeta::quantized_per_channel_from_shape_and_strides(
      {5, 3}, {1, 5}, 0, QInt8, scales, {}, 1));
  EXPECT_EQ(dequantize(view), transposed(dequantize(codes)));
}

TEST(Quantize, EveryMagnitudeGivesFiniteValuesAndZerosStayZero) {
  const Floats pattern = weight_like(64, 3);
  const float largest =
      std::abs(std::ranges::max(pattern, {}, [](float x) { return std::abs(x); }));
  Floats values(64);
  for (int exponent = -150; exponent <= 127; ++exponent) {
    for (const float x : pattern) values.push_back(std::ldexp(x / largest, exponent));
  }
  for (const float x : pattern) values.push_back(x / largest * FLT_MAX);
  for (const float x : pattern) values.push_back(std::copysign(FLT_MAX, x));
  const TensorData all(values, {values.size() / 64, 64});
  for (const Scheme& scheme : scaled_schemes()) {
    const std::size_t rows = all.shape()[0] - (scheme.mapping == Mapping::Offset ? 3 : 0);
    for (std::size_t row = 0; row < rows; ++row) {
      const TensorData one =
          all.view(TensorMeta::from_shape({64}, F32).with_storage_offset(64 * row));
      const ErrorMeasures error = measure_error(one, quantize(one, scheme));
      // Near the smallest floats, a scale underflows and becomes 1.
      ASSERT_LE(row > 40 ? error.relative_rmse() : error.max_error() / 1e-30, 0.8)
          << scheme << " row " << row;
    }
  }
  EXPECT_FAILS(quantize(all, {QUInt8, Mapping::Offset}), OutOfRange, "wider than f32");
}

TEST(Quantize, AConstantComesBack) {
  for (const Scheme& scheme : scaled_schemes()) {
    for (const float value : {3.7F, -3.7F, 55000.0F}) {
      const TensorData constant = TensorData::full({40}, value);
      // A power of two for a scale leaves the value on the grid of fp4.
      EXPECT_LE(measure_error(constant, quantize(constant, scheme)).relative_rmse(),
                scheme.dtype == MXFP4 ? 0.25 : 1e-6)
          << scheme;
    }
  }
}

TEST(Quantize, EmptyTensorsAndScalars) {
  for (const char* name :
       {"int8", "int4,channel", "uint3,group:4", "int8,channel:1", "nvfp4", "f16"}) {
    for (const Shape& shape : {Shape{0, 3}, Shape{3, 0}}) {
      EXPECT_EQ(fake_quantize(TensorData::zeros(shape), Scheme::parse(name)).shape(), shape);
    }
  }
  EXPECT_EQ(fake_quantize(TensorData({-7.0F}, {}), {QInt4}).to_vec<float>(), Floats{-7});
}

TEST(Quantize, NamesTheFirstValueThatIsNotFinite) {
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    TensorData tensor = TensorData::ones({3, 96});
    tensor.as_mut_slice<float>()[191] = tensor.as_mut_slice<float>()[287] = bad;
    on_every_target([&] {
      for (const char* name : {"int8", "int8,row", "uint4,channel:1", "nvfp4", "q8_0", "bf16"}) {
        EXPECT_FAILS(quantize(tensor, Scheme::parse(name)), NonFinite, "element 191");
      }
      for (const DType dtype : {QInt8, Fp8E5M2, NF4}) {
        EXPECT_FAILS(quantize(tensor, dtype, {{1}}), NonFinite, "element 191");
      }
    });
  }
}

TEST(Quantize, CountsPast31Bits) {
  // Each row starts one further on, so only the very last element is the storage's last.
  constexpr std::size_t kRows = (1 << 15) + 1;
  constexpr std::size_t kColumns = 1 << 16;
  TensorData storage = TensorData::ones({kRows + kColumns - 1});
  const TensorData huge =
      storage.view(TensorMeta::from_shape_and_strides({kRows, kColumns}, {1, 1}, 0, F32));
  storage.as_mut_slice<float>().back() = NAN;
  EXPECT_FAILS(find_ranges(huge, G::per_row()), NonFinite, "element 2147549183");
}

TEST(Quantize, RefusesWhatDoesNotFit) {
  const TensorData tensor = weights({2, 10});
  EXPECT_FAILS(quantize(TensorData({1.0F, 7e4F}, {2}), {F16}), OutOfRange, "element 1");
  EXPECT_FAILS(quantize(tensor, {Q4_0}), ShapeMismatch, "multiple of 32");
  EXPECT_FAILS(quantize(tensor, {I8}), InvalidArgument, "int8");
  EXPECT_FAILS(quantize(TensorData({1, 2}, {2}), {}), TypeMismatch, "convert");
  EXPECT_FAILS(quantize(quantize(tensor, {}), {}), TypeMismatch, "dequantize");
  EXPECT_FAILS(quantize(tensor, {.granularity = G::per_channel(2)}), InvalidQuantizationAxis);
  EXPECT_FAILS(quantize(tensor, QInt8, {{-1}}), InvalidQuantizationScale);
  EXPECT_FAILS(quantize(tensor, QInt4, {{1}, {8}}), InvalidQuantizationZeroPoint);
  EXPECT_FAILS(quantize(tensor, QInt8, {{1, 1}}), QuantizationChannelCountMismatch);
  EXPECT_FAILS(quantize(tensor, F16, {{1}}), UnexpectedQuantizationParams);
  EXPECT_FAILS(quantize(tensor, MXFP4, {{1, 3}, {}, G::per_group(32)}), InvalidQuantizationScale);
  EXPECT_FAILS(quantize(tensor, NVFP4, {{1, 17}, {}, G::per_group(16)}), InvalidQuantizationScale);
  Context cancelled;
  cancelled.cancel();
  EXPECT_FAILS(quantize(tensor, {}, cancelled), Cancelled);
}

TEST(Quantize, WritesIntoTheCallersBuffers) {
  const TensorData tensor = weights({4, 9});
  const Scheme scheme = Scheme::parse("int4,row");
  std::vector<std::byte> codes(20);
  const TensorData view = quantize_into(tensor, scheme, codes);
  EXPECT_EQ(view.as_bytes().data(), codes.data());
  EXPECT_EQ(view, quantize(tensor, scheme));
  std::vector<std::byte> again(20);
  quantize_into(tensor, scheme, *view.meta().quantization(), again);
  EXPECT_EQ(again, codes);
  Floats values(36);
  dequantize_into(view, values);
  EXPECT_EQ(values, fake_quantize(tensor, scheme).to_vec<float>());
  EXPECT_FAILS(quantize_into(tensor, scheme, std::span(codes).first(18)), ShapeMismatch,
               "20 bytes");
  EXPECT_FAILS(dequantize_into(view, std::span(values).first(35)), ShapeMismatch);
}

TEST(Quantize, LargeResultsGoAroundTheCachesUnchanged) {
  const TensorData row = weights({1, 4099});
  const TensorData rows =
      row.view(TensorMeta::from_shape_and_strides({2050, 4099}, {0, 1}, 0, F32));
  const TensorData codes = quantize(rows, Scheme::parse("int3,row"));
  const Floats expected = fake_quantize(row, Scheme::parse("int3")).to_vec<float>();
  Floats values(rows.num_elements() + 2, 9);
  on_every_target([&] {
    dequantize_into(codes, std::span(values).subspan(1, rows.num_elements()));
    for (std::size_t start = 1; start + 1 < values.size(); start += expected.size()) {
      ASSERT_EQ(std::memcmp(&values[start], expected.data(), 4 * expected.size()), 0);
      std::memset(&values[start], 0, 4 * expected.size());
    }
    EXPECT_EQ(values.front() + values.back(), 18);
  });
}

TEST(Quantize, BlockTypesAreThoseOfTheTable) {
  const TensorData tensor = weights({20, 512});
  for (const Codec& codec : all_codecs()) {
    if (codec.encode == nullptr) continue;
    std::vector<std::byte> bytes(20 * codec.row_bytes(512));
    codec.encode({tensor.as_slice<float>()}, bytes.data());
    Floats values(tensor.num_elements());
    codec.decode(bytes.data(), values);
    EXPECT_TRUE(quantize(tensor, {codec.dtype}).into_bytes() == bytes) << codec.name;
    EXPECT_TRUE(fake_quantize(tensor, {codec.dtype}).to_vec<float>() == values) << codec.name;
  }
}

TEST(Quantize, FakeQuantizationKeepsTheFloatType) {
  const TensorData halves = TensorData({0.3F, -1.2F, 9.0F}, {1, 3}).convert<float16>();
  EXPECT_EQ(fake_quantize(halves, {QInt4}, QuantizationParams::per_tensor(0.5F)),
            TensorData({0.5F, -1.0F, 3.5F}, {1, 3}).convert<float16>());
}

TEST(Quantize, MeasuresTheShareClipped) {
  const TensorData tensor({-200.0F, -128.4F, 0.5F, 127.4F, 127.6F, 460.0F, 470.0F, 1e4F}, {8});
  EXPECT_EQ(measure_error(tensor, quantize(tensor, QInt8, {{1}})).share_clipped(), 5.0 / 8);
  EXPECT_EQ(measure_error(tensor, quantize(tensor, Fp8E4M3, {{1}})).share_clipped(), 2.0 / 8);
  const TensorData large = weights({300, 1000});
  for (const char* name : {"uint8,channel:1", "int2,offset,group:7", "fp8_e5m2", "nf4"}) {
    const TensorData codes = quantize(large, Scheme::parse(name));
    EXPECT_EQ(measure_error(large, codes).share_clipped(), 0) << name;
    EXPECT_EQ(measure_error(large, codes),
              measure_error(large, dequantize(codes), Context({.threads = 1})));
  }
}

TEST(Scheme, NamesReadBack) {
  for (const char* name : {"int8", "uint4,symmetric,group:32", "int8,channel:1,ties_away,bits:7",
                           "int3,offset,group:8:0,ties_up", "nf4,row", "nvfp4", "q4_k", "bf16"}) {
    EXPECT_EQ(Scheme::parse(name).name(), name);
  }
  EXPECT_EQ(Scheme::parse("UInt8,Channel"), (Scheme{QUInt8, Mapping::Affine, G::per_channel(0)}));
  for (const char* name : {"", "int9", "int8,", "int8,group:0", "int8,group:-1", "int8,group:3x",
                           "int4,bits:5", "mxfp4,channel", "f16,row", "nf4,affine", "gguf_nvfp4"}) {
    EXPECT_FAILS(Scheme::parse(name), InvalidArgument) << name;
  }
  EXPECT_FAILS(G::parse("rows"), InvalidArgument, "group:N");
}

}  // namespace
}  // namespace bitlathe::testing
