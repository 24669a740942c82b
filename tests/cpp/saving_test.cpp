#include "bitlathe/commands.h"
#include "bitlathe/files.h"
#include "bitlathe/quantize.h"
#include "codecs/codec.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

NamedTensors one_of_everything() {
  const TensorData matrix = weights({3, 256});
  NamedTensors tensors = {
      {"view", transposed(matrix)},
      {"empty", quantize(TensorData::zeros({0, 3}), Scheme::parse("uint4,channel"))},
      {"scalar", quantize(TensorData({2.5F}, {}), {QInt3})},
      {"ragged", quantize(weights({5, 7}), Scheme::parse("int5,offset,group:2:0"))},
      {"given", quantize(matrix, QInt8, QuantizationParams::per_tensor(0.01F, -128))},
      {"not finite", TensorData({NAN, -0.0F, INFINITY}, {3})}};
  for (const Codec& codec : all_codecs()) {
    const std::string name(codec.name);
    if (codec.scaled != nullptr || codec.encode != nullptr) {
      tensors[name] = quantize(matrix, {codec.dtype});
    }
    if (codec.kind == CodecKind::Integer || name.starts_with("fp")) {
      tensors[name + ".scale"] = TensorData({0, 1, 100}, {3}).convert_dtype(codec.dtype);
    }
  }
  return tensors;
}

TEST(Saving, TensorsLoseNothingInBytesOrFiles) {
  const NamedTensors tensors = one_of_everything();
  for (const auto& [name, tensor] : tensors) {
    EXPECT_TRUE(TensorData::deserialize(tensor.serialize()) == tensor) << name;
  }
  const ScratchFolder folder;
  for (const char* name : {"all.safetensors", "all.npz"}) {
    save_tensors(folder / name, tensors);
    EXPECT_TRUE(load_tensors(folder / name) == tensors) << name;
    EXPECT_FAILS(load_tensor(folder / name), BadFile, "load_tensors");
  }
  save_tensor(folder / "one.npy", tensors.at("view"));
  EXPECT_EQ(load_tensor(folder / "one.npy"), tensors.at("view"));
  EXPECT_FAILS(save_tensor(folder / "one.npy", tensors.at("int8")), InvalidArgument, ".npz");
  EXPECT_FAILS(save_tensors(folder / "all.txt", tensors), InvalidArgument, ".safetensors");
}

TEST(Saving, TheCommandWritesWhatTheLibraryComputes) {
  const ScratchFolder folder;
  for (const Shape& shape : {Shape{150, 30, 33}, Shape{2, 140001}}) {
    const TensorData tensor = weights(shape);
    save_tensor(folder / "in.npy", tensor);
    for (const char* scheme : {"int8,channel", "uint3,channel:1", "nf4", "nvfp4", "int4,row"}) {
      quantize_file({folder / "in.npy", folder / "out.safetensors", scheme});
      EXPECT_TRUE(load_tensor(folder / "out.safetensors") ==
                  quantize(tensor, Scheme::parse(scheme)))
          << scheme;
    }
  }
}

/// Whatever one byte becomes, and wherever the bytes end, reading either works or throws an Error.
template <class Read>
void expect_damage_is_noticed_or_harmless(const std::vector<std::byte>& bytes, Read read) {
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    EXPECT_THROW(read(std::span(bytes).first(at)), Error);
    for (const char value : {'\0', '9', '\xFF'}) {
      std::vector<std::byte> damaged = bytes;
      damaged[at] = static_cast<std::byte>(value);
      try {
        read(damaged);
      } catch (const Error& error) {
        EXPECT_NE(error.code(), ErrorCode::InvalidArgument) << error.what();
      }
    }
  }
}

TEST(Saving, DamagedTensorsAreRefused) {
  std::vector<std::byte> bytes = TensorData({true}, {1}).serialize();
  bytes.back() = std::byte{2};
  EXPECT_FAILS(TensorData::deserialize(bytes), CastError, "Bool");
  expect_damage_is_noticed_or_harmless(
      quantize(weights({2, 5}), Scheme::parse("uint4,group:2")).serialize(),
      [](auto data) { dequantize(TensorData::deserialize(data)); });
}

TEST(Saving, StatisticsLoseNothingAndGoOnGathering) {
  CalibrationData data({.num_bins = 4, .non_finite = NonFinite::Skip});
  EXPECT_EQ(CalibrationData::deserialize(data.serialize()), data);
  data.update(Floats{0, NAN, 1e-3F, -0.7F, 1.0F / 3});
  const ScratchFolder folder;
  const NamedStatistics all = {{"small", data}, {"large", CalibrationData(weights({9999}))}};
  save_statistics(folder / "statistics.safetensors", all);
  EXPECT_EQ(load_statistics(folder / "statistics.safetensors"), all);

  CalibrationData loaded = CalibrationData::deserialize(data.serialize());
  for (CalibrationData* each : {&data, &loaded}) each->update(Floats{50, INFINITY});
  EXPECT_EQ(loaded, data);
  EXPECT_FAILS(CalibrationData::deserialize(weights({1}).serialize()), BadFile, "no calibration");
  expect_damage_is_noticed_or_harmless(data.serialize(), [](auto bytes) {
    static_cast<void>(CalibrationData::deserialize(bytes).histogram());
  });
}

}  // namespace
}  // namespace bitlathe::testing
