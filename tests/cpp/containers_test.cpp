// GGUF, safetensors and JSON: what is read, and each way a file is refused.
#include <array>
#include <cstring>
#include <fstream>

#include "files/gguf/gguf.h"
#include "files/io/byte_cursor.h"
#include "files/io/json.h"
#include "files/io/limits.h"
#include "files/safetensors/safetensors.h"
#include "models/views.h"
#include "support.h"

namespace bitlathe::testing {
namespace {

using enum ErrorCode;
using ::testing::ElementsAre;
using namespace std::string_literals;

template <class... Fields>
std::string packed(const Fields&... fields) {
  std::string bytes;
  const auto append = [&]<class Field>(const Field& field) {
    if constexpr (std::is_convertible_v<Field, std::string_view>) {
      append_gguf_string(bytes, field);
    } else {
      append_number(bytes, field);
    }
  };
  (append(fields), ...);
  return bytes;
}

std::string gguf(std::size_t tensors, std::size_t keys, const std::string& rest, int version = 3) {
  return "GGUF" + packed(version, tensors, keys) + rest + std::string(256, '\0');
}

std::string safetensors(const std::string& header, std::size_t data_bytes) {
  return packed(header) + std::string(data_bytes, '\0');
}

StoredTensor in_memory(std::string name, Shape shape, DType dtype, std::string bytes) {
  return {std::move(name), TensorMeta::from_shape(std::move(shape), dtype),
          [bytes = std::move(bytes)](std::size_t offset, std::span<std::byte> out) {
            ASSERT_LE(offset + out.size(), bytes.size());
            std::memcpy(out.data(), bytes.data() + offset, out.size());
          }};
}

std::string bytes_of(const StoredTensor& tensor, std::size_t offset = 0,
                     std::size_t count = SIZE_MAX) {
  std::string bytes(std::min(count, tensor.meta.byte_size() - offset), '\0');
  tensor.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string filled(const FileLayout& layout, const std::vector<StoredTensor>& tensors) {
  std::string file(layout.file_size, '\0');
  std::memcpy(file.data(), layout.header.data(), layout.header.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    file.replace(layout.offsets[i], tensors[i].meta.byte_size(), bytes_of(tensors[i]));
  }
  return file;
}

struct Refusal {
  std::string file;
  ErrorCode code;
  std::string words;
};

class Containers : public ::testing::Test {
 protected:
  std::filesystem::path save(const std::string& bytes, const std::string& name = "file") {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  ScratchFolder folder;
  const std::vector<StoredTensor> tensors = {
      in_memory("odd \"bytes\"", {3}, DType::I8, "abc"),
      in_memory("matrix", {2, 3}, DType::F16, "0123456789AB"),
      in_memory("empty", {0, 4}, DType::F32, ""),
      in_memory("scalar", {}, DType::F32, "wxyz"),
  };
};

TEST_F(Containers, GgufKeepsValuesAndTensors) {
  GgufMetadata metadata;
  metadata.set("general.alignment", 64U);
  metadata.set("text", "first");
  metadata.set("real", 0.5F);
  metadata.set_flag("flag", true);
  metadata.set_array("words", std::vector<std::string_view>{"a", "", "c", "d", "e"});
  metadata.set_array("numbers", std::vector<std::int32_t>{-7, 8});
  metadata.set("text", "second");
  const FileLayout layout = lay_out_gguf(metadata, tensors);
  const GgufModel model = read_gguf(save(filled(layout, tensors)));

  std::vector<std::string> shown;
  for (const GgufEntry& entry : model.metadata.entries()) {
    shown.push_back(entry.type_name() + " " + entry.summary());
  }
  EXPECT_THAT(shown, ElementsAre("u32 64", "string second", "f32 0.5", "bool true",
                                 "string[5] [a, , c, d, ...]", "i32[2] [-7, 8]"));
  EXPECT_EQ(model.metadata.first_integer("numbers"), -7);
  EXPECT_EQ(model.metadata.integer("numbers"), std::nullopt);
  EXPECT_EQ(model.metadata.text("real"), std::nullopt);
  ASSERT_EQ(model.tensors.size(), tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_EQ(layout.offsets[i] % 64, 0);
    EXPECT_EQ(model.tensors[i].meta, tensors[i].meta);
    EXPECT_EQ(bytes_of(model.tensors[i]), bytes_of(tensors[i]));
  }
}

TEST_F(Containers, GgufVersionTwoIsRead) {
  const GgufModel model = read_gguf(save(gguf(0, 1, packed("k", GgufType::I64, -5L), 2)));
  EXPECT_EQ(model.metadata.integer("k"), -5);
}

TEST_F(Containers, GgufRefusals) {
  using enum GgufType;
  constexpr std::size_t kHuge = std::size_t{1} << 62;
  const std::string vector = packed("t", 1, 16UL, 0, 0UL);
  const std::vector<Refusal> refusals = {
      {"GGML and more", BadFile, "not a GGUF file"},
      {gguf(0, 0, "", 1), Unsupported, "version 1"},
      {gguf(0, 0, "", 4), Unsupported, "version 4"},
      {gguf(0, 0, "", 0x03000000), Unsupported, "big-endian"},
      {gguf(limits::kTensors + 1, 0, ""), LimitExceeded, "tensors"},
      {gguf(limits::kTensors, 0, ""), BadFile, "cut short"},
      {gguf(0, limits::kGgufKeys + 1, ""), LimitExceeded, "keys"},
      {gguf(0, 1, packed(limits::kNameBytes + 1)), LimitExceeded, "in a key"},
      {gguf(0, 1, packed("")), BadFile, "key is empty"},
      {gguf(0, 1, packed("k", 13)), BadFile, "value type 13"},
      {gguf(0, 1, packed("k", String, kHuge)), LimitExceeded, "in a string"},
      {gguf(0, 1, packed("k", Array, F64, kHuge)), BadFile, "cut short"},
      {gguf(0, 1, packed("k", Array, String, kHuge)), BadFile, "cut short"},
      {gguf(0, 1, packed("k", Array, Array, 1UL)), Unsupported, "array of arrays"},
      {gguf(0, 2, packed("k", U32, 1, "k", U32, 2)), BadFile, "twice"},
      {gguf(0, 1, packed("general.alignment", U32, 0)), BadFile, "power of two"},
      {gguf(0, 1, packed("general.alignment", U32, 48)), BadFile, "power of two"},
      {gguf(0, 1, packed("general.alignment", U64, 32UL)), BadFile, "u32"},
      {gguf(0, 1, packed("general.alignment", U32, 1 << 30)), LimitExceeded, "alignment"},
      {gguf(0, 1, packed("split.count", U32, 5000)), LimitExceeded, "parts"},
      {gguf(1, 0, packed("t", 5)), LimitExceeded, "dimensions"},
      {gguf(1, 0, packed("t", 3, kHuge, 0UL, kHuge)), BadFile, "impossibly large"},
      {gguf(1, 0, packed("t", 1, 32UL, 99)), Unsupported, "type 99"},
      {gguf(1, 0, packed("t", 1, 33UL, 2)), BadFile, "multiple of 32"},
      {gguf(1, 0, packed("t", 1, 1000UL, 0, 0UL)), BadFile, "cut short"},
      {gguf(1, 0, packed("t", 1, 1UL, 0, SIZE_MAX - 31)), BadFile, "cut short"},
      {gguf(1, 0, packed("t", 1, 1UL, 0, 4UL)), BadFile, "not aligned"},
      {gguf(2, 0, vector + packed("u", 1, 1UL, 0, 32UL)), BadFile, "starts before"},
      {gguf(2, 0, vector + vector), BadFile, "two tensors"},
  };
  for (const Refusal& refusal : refusals) {
    EXPECT_THAT([&] { read_gguf(save(refusal.file)); }, fails_with(refusal.code, refusal.words));
  }
}

TEST_F(Containers, HeadersPastTheLimitAreNotRead) {
  const auto grown = [&](const std::string& start) {
    std::filesystem::resize_file(save(start), 2 * limits::kGgufHeaderBytes);
    return folder / "file";
  };
  const std::string array = packed("k", GgufType::Array, GgufType::U8, limits::kGgufHeaderBytes);
  EXPECT_THAT([&] { read_gguf(grown(gguf(0, 1, array))); }, fails_with(LimitExceeded, "header"));
  EXPECT_THAT([&] { read_safetensors(grown(packed(limits::kSafetensorsHeaderBytes + 1) + "{")); },
              fails_with(LimitExceeded, "header"));
  EXPECT_THAT([&] { Json::read(grown("{")); }, fails_with(LimitExceeded, "limit"));
}

TEST_F(Containers, GgufPartsMustAgree) {
  const auto part = [&](int number, int total_tensors, const char* tensor, const char* name) {
    const std::string keys = packed("split.no", GgufType::I32, number, "split.count", GgufType::I32,
                                    2, "split.tensors.count", GgufType::I32, total_tensors);
    return save(gguf(1, 3, keys + packed(tensor, 1, 1UL, 0, 0UL)), name);
  };
  const auto first = part(0, 3, "a", "m-00001-of-00002.gguf");
  const auto read = [&] { read_gguf(first); };
  part(0, 3, "b", "m-00002-of-00002.gguf");
  EXPECT_THAT(read, fails_with(BadFile, "named as part 2 of 2"));
  part(1, 3, "a", "m-00002-of-00002.gguf");
  EXPECT_THAT(read, fails_with(BadFile, "two tensors"));
  part(1, 3, "b", "m-00002-of-00002.gguf");
  EXPECT_THAT(read, fails_with(BadFile, "should hold 3"));
}

TEST_F(Containers, EveryShorterFileIsRefused) {
  GgufMetadata metadata;
  metadata.set_array("words", std::vector<std::string_view>{"one", "two"});
  const FileLayout layout = lay_out_gguf(metadata, tensors);
  const std::string as_gguf = filled(layout, tensors).substr(0, layout.offsets.back() + 4);
  for (std::size_t size = 0; size < as_gguf.size(); ++size) {
    EXPECT_THAT([&] { read_gguf(save(as_gguf.substr(0, size))); }, fails_with(BadFile));
  }
  const std::string other = filled(lay_out_safetensors({}, tensors), tensors);
  for (std::size_t size = 0; size < other.size(); ++size) {
    EXPECT_THAT([&] { read_safetensors(save(other.substr(0, size))); }, fails_with(BadFile));
  }
}

TEST_F(Containers, LayoutsRefuseWhatTheFormatCannotHold) {
  const auto one = [](const std::string& name, const Shape& shape, DType dtype) {
    return std::vector{in_memory(name, shape, dtype, "")};
  };
  EXPECT_THAT([&] { lay_out_gguf({}, one("t", {1}, DType::Bool)); }, fails_with(Unsupported));
  EXPECT_THAT([&] { lay_out_gguf({}, one("t", {33}, DType::Q4_0)); }, fails_with(ShapeMismatch));
  EXPECT_THAT([&] { lay_out_gguf({}, one(std::string(64, 't'), {1}, DType::F32)); },
              fails_with(LimitExceeded, "63 bytes"));
  EXPECT_THAT([&] { lay_out_gguf({}, one("t", {SIZE_MAX}, DType::F32)); },
              fails_with(LimitExceeded, "too large"));
  EXPECT_THAT([&] { lay_out_safetensors({}, one("t", {32}, DType::Q4_0)); },
              fails_with(Unsupported));
  EXPECT_THAT([&] { lay_out_safetensors({}, one("__metadata__", {1}, DType::F32)); },
              fails_with(InvalidArgument, "twice"));
}

TEST_F(Containers, SafetensorsKeepsMetadataAndAlignsTensors) {
  const SafetensorsMetadata metadata = {{"format", "pt"}, {"note", "line\n\"two\""}};
  const FileLayout layout = lay_out_safetensors(metadata, tensors);
  EXPECT_EQ(layout.offsets[1] % 2 + layout.offsets[3] % 4, 0);
  const SafetensorsModel model = read_safetensors(save(filled(layout, tensors)));
  EXPECT_EQ(model.metadata, metadata);
  ASSERT_EQ(model.tensors.size(), tensors.size());
  for (const StoredTensor& tensor : tensors) {
    const auto read = std::ranges::find(model.tensors, tensor.name, &StoredTensor::name);
    ASSERT_NE(read, model.tensors.end());
    EXPECT_EQ(read->meta, tensor.meta);
    EXPECT_EQ(bytes_of(*read), bytes_of(tensor));
  }
}

TEST_F(Containers, SafetensorsRefusals) {
  const auto entry = [](const std::string& name, const std::string& shape,
                        const std::string& offsets, const std::string& dtype = "U8") {
    return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape +
           R"(,"data_offsets":)" + offsets + "}";
  };
  const auto file = [](const std::string& members, std::size_t data_bytes = 4) {
    return safetensors("{" + members + "}", data_bytes);
  };
  std::string deep = "[1";
  for (std::size_t i = 0; i < limits::kSafetensorsRank; ++i) deep += ",1";
  const std::string first = entry("a", "[2]", "[0,2]") + ",";
  const std::vector<Refusal> refusals = {
      {"some other kind of file", BadFile, "not a safetensors file"},
      {"\x80\x02}q\0 and the rest"s, Unsupported, "pickle"},
      {packed(SIZE_MAX) + "{}", BadFile, "cut short"},
      {safetensors("{\"a\":", 0), BadFile, "JSON"},
      {file("\"a\":1"), BadFile, "an object"},
      {file(R"("a":{"dtype":"U8","data_offsets":[0,1]})", 1), BadFile, "\"a.shape\" is missing"},
      {file(R"("__metadata__":{"n":1})", 0), BadFile, "a string"},
      {file(entry("a", "[4]", "[0,4]", "U7")), Unsupported, "U7"},
      {file(entry("a", "[-4]", "[0,4]")), BadFile, "a.shape[0]"},
      {file(entry("a", deep + "]", "[0,1]")), LimitExceeded, "dimensions"},
      {file(entry("a", "[4294967296,4294967296]", "[0,0]")), BadFile, "impossibly large"},
      {file(entry(std::string(2000, 'a'), "[4]", "[0,4]")), LimitExceeded, "name"},
      {file(entry("a", "[4]", "[4,0]")), BadFile, "4 bytes apart"},
      {file(entry("a", "[4]", "[0]")), BadFile, "two offsets"},
      {file(first + entry("b", "[2]", "[1,3]")), BadFile, "overlaps"},
      {file(first + entry("b", "[1]", "[3,4]")), BadFile, "gap"},
      {file(first + entry("a", "[2]", "[2,4]")), BadFile, "two tensors"},
      {file(entry("a", "[4]", "[0,4]"), 5), BadFile, "after its last tensor"},
  };
  for (const Refusal& refusal : refusals) {
    EXPECT_THAT([&] { read_safetensors(save(refusal.file)); },
                fails_with(refusal.code, refusal.words));
  }
}

TEST_F(Containers, ShardsStayInTheirFolder) {
  const auto shard = save(filled(lay_out_safetensors({}, tensors), tensors), "shard");
  const auto read_with = [&](const std::string& tensor, const std::string& name) {
    const std::string map = json_quoted(tensor) + ":" + json_quoted(name);
    return read_safetensors(save("{\"weight_map\":{" + map + "}}", "index.json"));
  };
  EXPECT_EQ(read_with("matrix", "shard").files.size(), 2);
  EXPECT_THAT([&] { read_with("other", "shard"); }, fails_with(BadFile, "no such tensor"));
  const std::string around = "../" + folder.path().filename().string() + "/shard";
  for (const std::string& name : {shard.string(), around, "shard\0x"s, ""s}) {
    EXPECT_THAT([&] { read_with("matrix", name); }, fails_with(BadFile, "inside the model's"));
  }
}

TEST(Json, GivesValuesAndNamesTheirPlace) {
  const Json top = Json::parse(
      "\xEF\xBB\xBF"
      R"({"a": 1, "b": {"c": [0, {"d": "x"}], "e": null}, "a": -2.5})",
      "the file");
  EXPECT_EQ(top["a"].number(), -2.5);
  EXPECT_TRUE(top["b"].has("e"));
  EXPECT_FALSE(top["b"]["e"]);
  EXPECT_EQ(top["no"]["such"].text_or("other"), "other");
  EXPECT_THAT([&] { return top["b"]["c"].items()[1]["d"].flag(); },
              fails_with(BadFile, R"(the file: "b.c[1].d" is "x"; true or false)"));
  EXPECT_THAT([&] { return top["b"]["f"]["g"].text(); },
              fails_with(BadFile, "\"b.f.g\" is missing"));
  EXPECT_THAT([&] { return top["a"]["b"]; }, fails_with(BadFile, "an object is needed"));
  EXPECT_THAT([] { Json::parse("{\n\"a\": 1,\n}", "f"); }, fails_with(BadFile, "line 3"));
}

TEST(Json, TakesNonFiniteNumbersAsPythonWritesThem) {
  const Json top = Json::parse(
      R"({"NaN\" null": "Infinity\\", "a": [null, -Infinity, -1, NaN, null, Infinity],
          "b": {"__float__": "Infinity"}})",
      "f");
  EXPECT_EQ(top["NaN\" null"].text(), "Infinity\\");
  const std::vector<Json> items = top["a"].items();
  EXPECT_FALSE(items[0] || items[4]);
  EXPECT_EQ(items[1].any_number(), -INFINITY);
  EXPECT_EQ(items[2].number(), -1);
  EXPECT_TRUE(std::isnan(items[3].any_number()));
  EXPECT_EQ(items[5].any_number(), INFINITY);
  EXPECT_EQ(top["b"].any_number(), INFINITY);
  EXPECT_THAT([&] { return items[3].number(); }, fails_with(BadFile, "\"a[3]\" is NaN; a finite"));
  for (const char* text : {"[-NaN]", "[Infinite]", "[NaNNaN]", "{NaN: 1}", "[nan]"})
    EXPECT_THAT([&] { Json::parse(text, "f"); }, fails_with(BadFile, "not valid")) << text;
}

TEST(Json, Limits) {
  const auto nested = [](std::size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_TRUE(Json::parse(nested(limits::kJsonDepth), "f"));
  EXPECT_THAT([&] { Json::parse(nested(limits::kJsonDepth + 1), "f"); },
              fails_with(LimitExceeded, "nested"));
  std::string many = "0,";
  while (many.size() < 2 * limits::kJsonValues) many += many;
  EXPECT_THAT([&] { Json::parse("[" + many + "0]", "f"); }, fails_with(LimitExceeded, "values"));
}

/// A matrix of 16-bit cells, each of which holds `cell(row, column)`.
template <class Cell>
StoredTensor matrix_of(std::size_t rows, std::size_t columns, const Cell& cell) {
  std::string bytes;
  for (std::size_t i = 0; i < rows * columns; ++i) {
    append_number(bytes, static_cast<std::uint16_t>(cell(i / columns, i % columns)));
  }
  return in_memory("matrix", {rows, columns}, DType::F16, bytes);
}

void expect_same_in_any_range(const StoredTensor& actual, const StoredTensor& expected) {
  ASSERT_EQ(actual.meta, expected.meta);
  EXPECT_EQ(bytes_of(actual), bytes_of(expected));
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const std::size_t offset = 2 * (random() % expected.meta.numel());
    const std::size_t count = 2 * (random() % 300);
    ASSERT_EQ(bytes_of(actual, offset, count), bytes_of(expected, offset, count));
  }
}

TEST(Views, AnyRangeOfATransposedMatrix) {
  for (const std::size_t width : {1, 37, 2500}) {
    const auto cell = [](std::size_t row, std::size_t column) { return 41 * column + row; };
    const auto flipped = [&](std::size_t row, std::size_t column) { return cell(column, row); };
    expect_same_in_any_range(transposed(matrix_of(41, width, cell)), matrix_of(width, 41, flipped));
  }
}

TEST(Views, AnyRangeOfPairedRows) {
  const auto cell = [](std::size_t row, std::size_t column) { return 100 * row + column; };
  const auto paired = [&](std::size_t row, std::size_t column) {
    return cell(row / 6 * 6 + std::array{0, 3, 1, 4, 2, 5}[row % 6], column);
  };
  expect_same_in_any_range(interleaved(matrix_of(24, 13, cell), 0, {2, 3}),
                           matrix_of(24, 13, paired));
}

}  // namespace
}  // namespace bitlathe::testing
