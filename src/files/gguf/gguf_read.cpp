#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <iterator>
#include <memory>
#include <unordered_set>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"
#include "files/gguf/gguf.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/stored/checks.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// Reads one file, whether or not it is part of a split model.
class GgufParser {
 public:
  explicit GgufParser(const fs::path& path)
      : file_(std::make_shared<InputFile>(path)), cursor_(*file_, limits::kGgufHeaderBytes) {}

  GgufModel parse() {
    check_version();
    const auto tensor_count = cursor_.number<std::uint64_t>();
    const auto key_count = cursor_.number<std::uint64_t>();
    check_limit(path(), tensor_count, limits::kTensors, "tensors");
    check_limit(path(), key_count, limits::kGgufKeys, "metadata keys");

    GgufModel model = {read_metadata(key_count), {}, {path()}};
    std::vector<std::size_t> offsets;
    for (std::size_t i = 0; i < tensor_count; ++i) {
      model.tensors.push_back(read_tensor());
      offsets.push_back(cursor_.number<std::uint64_t>());
    }
    check_unique_names(path(), model.tensors);
    attach_data(model.tensors, offsets, alignment_of(model.metadata));
    return model;
  }

 private:
  [[nodiscard]] const fs::path& path() const { return file_->path(); }

  [[noreturn]] void fail_damaged(const std::string& fault) const {
    fail(ErrorCode::BadFile, "{} is damaged: {}", path().string(), fault);
  }

  void check_version() {
    if (file_->head(kGgufMagic.size()) != kGgufMagic) fail_wrong_format(*file_, "a GGUF file");
    cursor_.take(kGgufMagic.size());
    const auto version = cursor_.number<std::uint32_t>();
    if (version != 0 && (version & 0xFFFFU) == 0) {
      fail(ErrorCode::Unsupported,
           "{} is a big-endian GGUF file; make it little-endian with `gguf-convert-endian`, from "
           "the gguf Python package",
           path().string());
    }
    if (version != 2 && version != 3) {
      fail(ErrorCode::Unsupported, "{} is GGUF version {}; bitlathe reads versions 2 and 3",
           path().string(), version);
    }
  }

  std::string_view read_string(std::size_t limit, std::string_view what) {
    const auto length = cursor_.number<std::uint64_t>();
    if (length > limit) check_limit(path(), length, limit, what);
    return cursor_.take(length);
  }

  GgufType read_type(std::string_view key) {
    const auto type = cursor_.number<GgufType>();
    if (type > GgufType::F64) {
      fail_damaged(fmt::format("\"{}\" has the unknown value type {}", key, fmt::underlying(type)));
    }
    return type;
  }

  GgufEntry read_entry() {
    GgufEntry entry;
    entry.key = read_string(limits::kNameBytes, "bytes in a key");
    if (entry.key.empty()) fail_damaged("a metadata key is empty");
    entry.type = read_type(entry.key);
    if (entry.type == GgufType::Array) {
      entry.type = read_type(entry.key);
      entry.array_length = cursor_.number<std::uint64_t>();
    }
    if (entry.type == GgufType::Array) {
      fail(ErrorCode::Unsupported, "{}: \"{}\" is an array of arrays, which llama.cpp cannot load",
           path().string(), entry.key);
    }
    const std::size_t count = entry.array_length.value_or(1);
    cursor_.expect(count, gguf_type_bytes(entry.type));
    if (entry.type != GgufType::String) {
      entry.bytes = cursor_.take(count * gguf_type_bytes(entry.type));
      return entry;
    }
    for (std::size_t i = 0; i < count; ++i) {
      append_gguf_string(entry.bytes, read_string(limits::kGgufStringBytes, "bytes in a string"));
    }
    return entry;
  }

  GgufMetadata read_metadata(std::size_t count) {
    std::vector<GgufEntry> entries;
    std::unordered_set<std::string> keys;
    for (std::size_t i = 0; i < count; ++i) {
      const GgufEntry& entry = entries.emplace_back(read_entry());
      if (!keys.insert(entry.key).second) {
        fail_damaged(fmt::format("the key \"{}\" appears twice", entry.key));
      }
    }
    return GgufMetadata(std::move(entries));
  }

  StoredTensor read_tensor() {
    std::string name(read_string(limits::kNameBytes, "bytes in a tensor's name"));
    const auto rank = cursor_.number<std::uint32_t>();
    check_limit(path(), rank, limits::kGgufRank, fmt::format("dimensions for \"{}\"", name));
    Shape shape(rank);
    for (std::size_t i = rank; i-- > 0;) shape[i] = cursor_.number<std::uint64_t>();
    check_shape(path(), name, shape);

    const auto type = cursor_.number<std::int32_t>();
    const Codec* codec = find_gguf_codec(type);
    if (codec == nullptr) {
      fail(ErrorCode::Unsupported,
           "{}: \"{}\" has tensor type {}, which bitlathe does not know; start from the model's "
           "F32, F16 or BF16 file",
           path().string(), name, type);
    }
    TensorMeta meta = TensorMeta::from_shape(std::move(shape), codec->dtype);
    if (meta.row_length() % codec->block_values != 0) {
      fail_damaged(fmt::format("\"{}\" has {} columns, and {} needs a multiple of {}", name,
                               meta.row_length(), codec->name, codec->block_values));
    }
    return {std::move(name), std::move(meta), {}};
  }

  [[nodiscard]] std::size_t alignment_of(const GgufMetadata& metadata) const {
    const GgufEntry* entry = metadata.find("general.alignment");
    if (entry == nullptr) return kGgufDefaultAlignment;
    const auto alignment = static_cast<std::size_t>(metadata.integer(entry->key).value_or(0));
    if (entry->type != GgufType::U32 || !std::has_single_bit(alignment)) {
      fail_damaged("general.alignment is not a u32 power of two");
    }
    check_limit(path(), alignment, limits::kGgufAlignment, "bytes of alignment");
    return alignment;
  }

  /// No two tensors share bytes, so a small file cannot stand for a large model.
  void attach_data(std::vector<StoredTensor>& tensors, const std::vector<std::size_t>& offsets,
                   std::size_t alignment) const {
    const std::size_t data_start = round_up(cursor_.position(), alignment);
    std::size_t end = 0;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::size_t start = checked_add(data_start, offsets[i]).value_or(SIZE_MAX);
      if (start < end || offsets[i] % alignment != 0) {
        fail_damaged(fmt::format("\"{}\" is not aligned, or starts before the last tensor's end",
                                 tensors[i].name));
      }
      end = checked_add(start, tensors[i].meta.byte_size()).value_or(SIZE_MAX);
      tensors[i].read = file_range_reader(file_, start);
    }
    if (end > file_->size()) file_->fail_cut_short(end);
  }

  std::shared_ptr<const InputFile> file_;
  ByteCursor cursor_;
};

GgufModel read_part(const fs::path& path, std::size_t index, std::size_t count) {
  if (!is_present(path)) {
    fail(ErrorCode::BadFile,
         "{} is missing; it is part {} of {}, and all parts must be in one folder", path.string(),
         index + 1, count);
  }
  GgufModel part = GgufParser(path).parse();
  if (part.metadata.integer("split.no") != static_cast<std::int64_t>(index) ||
      part.metadata.integer("split.count") != static_cast<std::int64_t>(count)) {
    fail(ErrorCode::BadFile, "{} is named as part {} of {} but is not; download it again",
         path.string(), index + 1, count);
  }
  return part;
}

std::vector<fs::path> paths_of_parts(const fs::path& path, std::size_t count) {
  check_limit(path, count, limits::kModelFiles, "parts");
  const std::vector<std::string> names = gguf_part_names(path.filename().string());
  if (names.size() != count) {
    fail(ErrorCode::BadFile,
         "{} is one of {} parts of a model, and the others are found by name; name them "
         "NAME-00001-of-{:05}.gguf and so on",
         path.string(), count, count);
  }
  std::vector<fs::path> paths(count, path);
  for (std::size_t i = 0; i < count; ++i) paths[i].replace_filename(names[i]);
  return paths;
}

GgufModel without_split_keys(GgufModel model) {
  for (const char* key : {"split.no", "split.count", "split.tensors.count"})
    model.metadata.erase(key);
  return model;
}

}  // namespace

std::vector<std::string> gguf_part_names(std::string_view name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  if (name.size() < kPattern.size()) return {};
  const std::string_view stem = name.substr(0, name.size() - kPattern.size());
  const std::string_view tail = name.substr(stem.size());
  const auto fits = [](char c, char wanted) {
    return wanted == '#' ? c >= '0' && c <= '9' : c == wanted;
  };
  if (!std::ranges::equal(lower_case(tail), kPattern, fits)) return {};

  std::size_t count = 0;
  std::from_chars(&tail[10], &tail[15], count);
  std::vector<std::string> names;
  if (count > limits::kModelFiles) return names;
  for (std::size_t part = 1; part <= count; ++part) {
    names.push_back(fmt::format("{}-{:05}{}", stem, part, tail.substr(6)));
  }
  return names;
}

GgufModel read_gguf(const fs::path& path) {
  GgufModel model = GgufParser(path).parse();
  if (const auto parts = model.metadata.integer("split.count").value_or(1); parts > 1)
    return read_gguf_parts(paths_of_parts(path, static_cast<std::size_t>(parts)));
  return without_split_keys(std::move(model));
}

GgufModel read_gguf_parts(std::span<const fs::path> paths) {
  const fs::path& path = paths.front();
  if (paths.size() == 1) return read_gguf(path);
  GgufModel model = read_part(path, 0, paths.size());
  for (std::size_t i = 1; i < paths.size(); ++i) {
    GgufModel part = read_part(paths[i], i, paths.size());
    model.part_starts.push_back(model.tensors.size());
    std::ranges::move(part.tensors, std::back_inserter(model.tensors));
    model.files.push_back(part.files[0]);
    check_limit(path, model.tensors.size(), limits::kTensors, "tensors");
  }
  check_unique_names(path, model.tensors);
  const auto expected = model.metadata.integer("split.tensors.count");
  if (expected && std::cmp_not_equal(*expected, model.tensors.size())) {
    fail(ErrorCode::BadFile,
         "the parts of {} hold {} tensors and should hold {}; download them all again",
         path.string(), model.tensors.size(), *expected);
  }
  return without_split_keys(std::move(model));
}

}  // namespace bitlathe
