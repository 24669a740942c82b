#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "files/gguf/gguf.h"
#include "files/io/json.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/numpy/npy.h"
#include "files/stored/checks.h"
#include "files/tensor_file/tensor_file_format.h"

namespace bitlathe {
namespace {

// In the order of Container.
constexpr std::array<std::string_view, 4> kEndings = {".safetensors", ".npz", ".npy", ".gguf"};

/// Turns the arrays that a file's description names into tensors with parameters.
class Describer {
 public:
  explicit Describer(TensorFile& file) : file_(file) {
    for (StoredTensor& array : file.tensors) unclaimed_.emplace(array.name, &array);
  }

  void apply(const Json& description) {
    for (const auto& [name, entry] : description.members()) describe(name, entry);
  }

  /// The arrays that have become parameters. It comes last.
  void remove_parts() {
    std::erase_if(file_.tensors,
                  [&](const StoredTensor& array) { return parts_.contains(array.name); });
  }

 private:
  StoredTensor& claim(std::string_view name, const TensorMeta& meta, const Json& entry) {
    const auto found = unclaimed_.extract(std::string(name));
    if (!found || found.mapped()->meta != meta) {
      entry.refuse(ErrorCode::BadFile,
                   fmt::format("that needs an array of its own, \"{}\", of {} {}", name,
                               dtype_name(meta.dtype()), meta.shape()));
    }
    return *found.mapped();
  }

  void describe(std::string_view name, const Json& entry) {
    const Codec* codec = find_codec(entry["type"].text());
    if (codec == nullptr) {
      entry["type"].refuse(ErrorCode::Unsupported, "a later bitlathe may know that type");
    }
    Shape shape;
    for (const Json& size : entry["shape"].items()) shape.push_back(size.count());
    check_shape(file_.files[0], name, shape);
    const TensorMeta meta = TensorMeta::from_shape(std::move(shape), codec->dtype);
    if (codec->scaled == nullptr && meta.row_length() % codec->block_values != 0) {
      entry["shape"].refuse(ErrorCode::BadFile, "rows must be whole blocks");
    }
    StoredTensor& tensor = claim(name, stored_meta(file_.container, meta), entry);
    tensor.meta = meta;
    if (entry["narrowed"].flag_or(false)) file_.narrowed.insert(tensor.name);
    if (codec->scaled != nullptr && (entry[kPartNames[Scales]] || !codec->scaled->stands_alone())) {
      tensor.params = std::make_shared<const StoredParams>(params_of(meta, entry));
    }
  }

  static Granularity granularity_of(const TensorMeta& meta, const Json& text) {
    try {
      const Granularity granularity = Granularity::parse(text.text());
      Scheme{.dtype = meta.dtype(), .granularity = granularity}.validate();
      part_meta(Scales, meta, granularity);
      return granularity;
    } catch (const Error& error) {
      text.refuse(ErrorCode::BadFile, error.what());
    }
  }

  StoredParams params_of(const TensorMeta& meta, const Json& entry) {
    const ScaledFormat& format = *codec_of(meta.dtype()).scaled;
    StoredParams params = {granularity_of(meta, entry["granularity"]), {}};
    for (const Part part : {Scales, ZeroPoints, Offsets, ScaleDivisor}) {
      const Json name = entry[kPartNames[part]];
      if (!name && part != Scales) continue;
      if ((part == Offsets && !format.is_integer()) ||
          (part == ScaleDivisor && format.scale_kind != ScaleKind::Fp8)) {
        name.refuse(ErrorCode::BadFile, "the tensor's type has no such parameter");
      }
      params.parts[part] = claim(name.text(), part_meta(part, meta, params.granularity), name);
      parts_.emplace(name.text());
    }
    return params;
  }

  TensorFile& file_;
  std::unordered_map<std::string, StoredTensor*> unclaimed_;
  std::unordered_set<std::string> parts_;
};

/// Each shard describes its own tensors, and `later` has what all but the first say.
TensorFile described(TensorFile file, std::multimap<std::string, std::string> later = {}) {
  if (!file.metadata.contains(kVersionKey)) return file;
  later.insert(file.metadata.extract(kVersionKey));
  later.emplace(kDescriptionKey, std::move(file.metadata[kDescriptionKey]));
  file.metadata.erase(kDescriptionKey);
  const std::string path = file.files[0].string();
  for (const auto& [key, version] : later) {
    if (key != kVersionKey || version == kTensorFormatVersion) continue;
    fail(ErrorCode::Unsupported,
         "{} is in version {} of bitlathe's format, and this bitlathe reads version {}; use a "
         "later one",
         path, version, kTensorFormatVersion);
  }
  Describer describer(file);
  for (const auto& [key, text] : later) {
    if (key == kDescriptionKey)
      describer.apply(Json::parse(text, fmt::format("{} in {}", key, path)));
  }
  describer.remove_parts();
  return file;
}

TensorFile from_safetensors(SafetensorsModel model) {
  return described({.container = Container::Safetensors,
                    .metadata = std::move(model.metadata),
                    .tensors = std::move(model.tensors),
                    .files = std::move(model.files)},
                   std::move(model.later_metadata));
}

TensorFile from_npz(const std::filesystem::path& path) {
  TensorFile file = {.container = Container::Npz,
                     .tensors = read_npz(std::make_shared<const InputFile>(path)),
                     .files = {path}};
  const auto member = std::ranges::find(file.tensors, kNpzMetadataName, &StoredTensor::name);
  if (member == file.tensors.end()) return file;
  check_limit(path, member->meta.byte_size(), limits::kJsonBytes, "bytes of metadata");
  std::string text(member->meta.byte_size(), '\0');
  member->read(0, std::as_writable_bytes(std::span(text)));
  const Json metadata = Json::parse(text, fmt::format("{} in {}", kNpzMetadataName, path.string()));
  for (const auto& [key, value] : metadata.members()) file.metadata.emplace(key, value.text());
  file.tensors.erase(member);
  return described(std::move(file));
}

}  // namespace

std::string_view container_name(Container container) {
  return kEndings[std::size_t(container)].substr(1);
}

std::optional<Container> container_for(const std::filesystem::path& path) {
  const auto* const found =
      std::ranges::find_if(kEndings, [&](auto ending) { return has_ending(path, ending); });
  if (found == kEndings.end()) return std::nullopt;
  return static_cast<Container>(found - kEndings.begin());
}

Container container_of(const std::filesystem::path& path) {
  if (is_folder(path)) return Container::Safetensors;
  const InputFile file(path);
  const std::string head = file.head(9);
  if (head.starts_with(kGgufMagic)) return Container::Gguf;
  if (head.starts_with(kNpyMagic)) return Container::Npy;
  if (head.starts_with("PK\3\4") || head.starts_with("PK\5\6")) return Container::Npz;
  if (!head.ends_with('{') && !has_ending(path, ".json")) {
    const auto named = container_for(path);
    fail_wrong_format(file, named ? fmt::format("a {} file", container_name(*named))
                                  : "a safetensors, .npy, .npz or GGUF file");
  }
  return Container::Safetensors;
}

TensorFile read_tensor_file(const std::filesystem::path& path) {
  const Container container = container_of(path);
  if (container == Container::Safetensors) return from_safetensors(read_safetensors(path));
  if (container == Container::Npz) return from_npz(path);
  if (container == Container::Npy) {
    return {.container = container,
            .tensors = {read_npy(std::make_shared<const InputFile>(path))},
            .files = {path}};
  }
  GgufModel model = read_gguf(path);
  return {.container = container, .tensors = std::move(model.tensors), .files = model.files};
}

TensorFile read_tensor_file(std::span<const std::byte> bytes) {
  return from_safetensors(read_safetensors(bytes));
}

void refuse_foreign_codes(const TensorFile& file) {
  // How the names of codes end, and how that of their scales ends instead.
  constexpr std::pair<std::string_view, std::string_view> kPairs[] = {
      {"", "_scale"},        {"", "_scale_inv"},        {"", ".scale"},
      {"", ".absmax"},       {"_packed", "_scale"},     {"_blocks", "_scales"},
      {"qweight", "scales"}, {"weight", "scales"},      {"weight", "scale"},
      {"weight", "SCB"},     {"weight", "scale_weight"}};
  std::unordered_set<std::string_view> names;
  for (const StoredTensor& tensor : file.tensors) names.insert(tensor.name);
  for (const StoredTensor& tensor : file.tensors) {
    const CodecKind kind = codec_of(tensor.meta.dtype()).kind;
    if (tensor.params || kind == CodecKind::Float || kind == CodecKind::Block) continue;
    for (const auto& [ending, scales_ending] : kPairs) {
      if (!tensor.name.ends_with(ending)) continue;
      const std::string scales =
          tensor.name.substr(0, tensor.name.size() - ending.size()).append(scales_ending);
      if (!names.contains(scales)) continue;
      fail(ErrorCode::Unsupported,
           "{} is already quantized in a layout that bitlathe does not decode: \"{}\" is {}, with "
           "its scales in \"{}\"; start from the model in f16, bf16 or f32",
           file.files[0].string(), tensor.name, dtype_name(tensor.meta.dtype()), scales);
    }
  }
}

}  // namespace bitlathe
