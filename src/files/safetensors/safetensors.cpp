#include "files/safetensors/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <set>
#include <unordered_set>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"
#include "files/io/byte_cursor.h"
#include "files/io/json.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/stored/checks.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLengthBytes = 8;
constexpr std::string_view kMetadataKey = "__metadata__";

struct Entry {
  StoredTensor tensor;
  /// Within the data.
  std::pair<std::size_t, std::size_t> range;
};

Entry read_entry(const fs::path& path, std::string_view name, const Json& entry) {
  check_limit(path, name.size(), limits::kNameBytes, "bytes in a tensor's name");
  const Codec* codec = find_safetensors_codec(entry["dtype"].text());
  if (codec == nullptr) entry["dtype"].refuse(ErrorCode::Unsupported, "bitlathe has no such type");

  if (!entry["shape"]) entry["shape"].refuse(ErrorCode::BadFile, "a list is needed");
  Shape shape;
  for (const Json& size : entry["shape"].items()) shape.push_back(size.count());
  check_limit(path, shape.size(), limits::kSafetensorsRank, "dimensions for a tensor");
  check_shape(path, name, shape);
  TensorMeta meta = TensorMeta::from_shape(std::move(shape), codec->dtype);
  if (meta.row_length() % codec->block_values != 0) {
    entry["shape"].refuse(
        ErrorCode::Unsupported,
        fmt::format("rows of {} must be multiples of {}, so that each ends on a byte", codec->name,
                    codec->block_values));
  }

  const std::vector<Json> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2 || offsets[0].count() + meta.byte_size() != offsets[1].count()) {
    entry["data_offsets"].refuse(
        ErrorCode::BadFile,
        fmt::format("the shape and type need two offsets {} bytes apart", meta.byte_size()));
  }
  return {{std::string(name), std::move(meta), {}}, {offsets[0].count(), offsets[1].count()}};
}

std::string read_header(const InputFile& file) {
  const std::string head = file.head(kLengthBytes + 1);
  if (head.size() <= kLengthBytes || head.back() != '{') {
    fail_wrong_format(file, "a safetensors file");
  }
  ByteCursor cursor(file, kLengthBytes + limits::kSafetensorsHeaderBytes);
  return std::string(cursor.take(cursor.number<std::uint64_t>()));
}

SafetensorsModel read_one_file(const std::shared_ptr<const InputFile>& file) {
  const fs::path& path = file->path();
  const std::string text = read_header(*file);
  const Json header = Json::parse(text, "the header of " + path.string());
  const std::vector<Json::Member> members = header.members();
  check_limit(path, members.size(), limits::kTensors, "tensors");

  SafetensorsModel model = {.metadata = {}, .tensors = {}, .files = {path}};
  std::vector<Entry> entries;
  for (const auto& [name, value] : members) {
    if (name != kMetadataKey) {
      entries.push_back(read_entry(path, name, value));
      continue;
    }
    for (const auto& [key, item] : value.members()) model.metadata.emplace(key, item.text());
  }

  std::ranges::stable_sort(entries, {}, &Entry::range);
  const std::size_t data_start = kLengthBytes + text.size();
  std::size_t end = 0;
  for (Entry& entry : entries) {
    if (entry.range.first != end) {
      fail(ErrorCode::BadFile, "{} is damaged: \"{}\" {} the tensor before it", path.string(),
           entry.tensor.name, entry.range.first < end ? "overlaps" : "leaves a gap after");
    }
    entry.tensor.read = file_range_reader(file, data_start + end);
    model.tensors.push_back(std::move(entry.tensor));
    end = entry.range.second;
  }
  check_unique_names(path, model.tensors);
  if (data_start + end > file->size()) file->fail_cut_short(data_start + end);
  if (data_start + end < file->size()) {
    fail(ErrorCode::BadFile, "{} has {} bytes after its last tensor; download or copy it again",
         path.string(), file->size() - data_start - end);
  }
  return model;
}

std::vector<std::string> shard_names(const fs::path& index, const Json& weight_map) {
  std::set<std::string_view> names;
  for (const auto& [tensor, shard] : weight_map.members()) {
    if (!names.insert(shard.text()).second) continue;
    check_limit(index, names.size(), limits::kModelFiles, "shards");
    // Judged by the name, not by where links lead: in the Hub's cache every file is a link out.
    const fs::path name = shard.text();
    if (name.empty() || name.is_absolute() || std::ranges::count(name, fs::path("..")) != 0 ||
        shard.text().find('\0') != std::string_view::npos) {
      shard.refuse(ErrorCode::BadFile, "a shard must be a file inside the model's folder");
    }
  }
  if (names.empty()) weight_map.refuse(ErrorCode::BadFile, "it must give each tensor's shard");
  return {names.begin(), names.end()};
}

SafetensorsModel read_shards(const fs::path& index) {
  const Json weight_map = Json::read(index)["weight_map"];
  const std::vector<std::string> names = shard_names(index, weight_map);
  SafetensorsModel model = {.metadata = {}, .tensors = {}, .files = {index}};
  for (const std::string& name : names) {
    const fs::path path = index.parent_path() / name;
    if (!is_present(path)) {
      fail(ErrorCode::BadFile, "{} is missing; it is one of {} shards, so download it to there",
           path.string(), names.size());
    }
    SafetensorsModel shard = read_one_file(std::make_shared<const InputFile>(path));
    model.metadata.merge(shard.metadata);
    for (auto& [key, value] : shard.metadata) {
      if (value != model.metadata.at(key)) model.later_metadata.emplace(key, std::move(value));
    }
    std::ranges::move(shard.tensors, std::back_inserter(model.tensors));
    model.files.push_back(path);
    check_limit(index, model.tensors.size(), limits::kTensors, "tensors");
  }
  check_unique_names(index, model.tensors);

  std::unordered_set<std::string_view> found;
  for (const StoredTensor& tensor : model.tensors) found.insert(tensor.name);
  for (const auto& [tensor, shard] : weight_map.members()) {
    if (found.contains(tensor)) continue;
    shard.refuse(ErrorCode::BadFile, "that shard has no such tensor, so download both again");
  }
  return model;
}

/// The index or the single file that holds a folder's weights.
fs::path weights_in(const fs::path& folder) {
  for (const std::string_view usual : {kSafetensorsName, kSafetensorsIndexName}) {
    if (is_present(folder / usual)) return folder / usual;
  }
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<fs::path> found = files_ending_in(folder, ending);
    if (found.empty()) continue;
    if (found.size() == 1 && !contains(found[0].filename().string(), "-of-")) return found[0];
    fail(ErrorCode::BadFile,
         "{} has no {} to say which files make up the model; download that too, or name one file, "
         "such as {}",
         folder.string(), kSafetensorsIndexName, found[0].filename().string());
  }
  for (const std::string_view ending : {".bin", ".pt", ".pth", ".ckpt"}) {
    for (const fs::path& pickle : files_ending_in(folder, ending)) {
      if (pickle.filename() != "training_args.bin") fail_pickle(pickle);
    }
  }
  fail(ErrorCode::BadFile, "{} holds no weights: {} or {} is needed", folder.string(),
       kSafetensorsName, kSafetensorsIndexName);
}

}  // namespace

SafetensorsModel read_safetensors(const fs::path& path) {
  const fs::path file = is_folder(path) ? weights_in(path) : path;
  return has_ending(file, ".json") ? read_shards(file)
                                   : read_one_file(std::make_shared<const InputFile>(file));
}

SafetensorsModel read_safetensors(std::span<const std::byte> bytes) {
  return read_one_file(std::make_shared<const InputFile>("the serialized data", bytes));
}

std::vector<std::string> safetensors_shard_names(const fs::path& index) {
  return shard_names(index, Json::read(index)["weight_map"]);
}

std::filesystem::path safetensors_shard_path(std::size_t shard, std::size_t shards) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
}

FileLayout lay_out_safetensors(const SafetensorsMetadata& metadata,
                               std::span<const StoredTensor> tensors) {
  std::vector<std::string> members;
  if (!metadata.empty()) {
    std::vector<std::string> pairs;
    for (const auto& [key, value] : metadata) {
      pairs.push_back(json_quoted(key) + ":" + json_quoted(value));
    }
    members.push_back(fmt::format("\"{}\":{{{}}}", kMetadataKey, fmt::join(pairs, ",")));
  }

  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) {
    const Codec& codec = codec_of(tensors[i].meta.dtype());
    return codec.block_values == 1 ? codec.block_bytes : 1;
  });
  FileLayout layout;
  layout.offsets.resize(tensors.size());
  std::unordered_set<std::string_view> names = {kMetadataKey};
  std::size_t data_size = 0;
  for (const std::size_t i : order) {
    const StoredTensor& tensor = tensors[i];
    const Codec& codec = codec_of(tensor.meta.dtype());
    if (codec.safetensors_type.empty()) {
      fail(ErrorCode::Unsupported, "\"{}\" is of type {}, which safetensors cannot hold",
           tensor.name, codec.name);
    }
    if (!names.insert(tensor.name).second) {
      fail(ErrorCode::InvalidArgument,
           "the name \"{}\" would be in the file twice; rename a tensor", tensor.name);
    }
    layout.offsets[i] = data_size;
    data_size = end_after(data_size, tensor);
    members.push_back(fmt::format(
        R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_quoted(tensor.name),
        codec.safetensors_type, fmt::join(tensor.meta.shape(), ","), layout.offsets[i], data_size));
  }

  std::string text = fmt::format("{{{}}}", fmt::join(members, ","));
  text.resize(round_up(text.size(), kLengthBytes), ' ');
  check_limit("the output", text.size(), limits::kSafetensorsHeaderBytes, "bytes of header");
  std::string header;
  append_number(header, text.size());
  header += text;
  layout.put_in_front(header, header.size(), data_size);
  return layout;
}

}  // namespace bitlathe
