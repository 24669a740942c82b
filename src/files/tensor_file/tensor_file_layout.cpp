#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "files/io/json.h"
#include "files/io/limits.h"
#include "files/io/utf8.h"
#include "files/numpy/npy.h"
#include "files/stored/checks.h"
#include "files/tensor_file/tensor_file_format.h"

namespace bitlathe {
namespace {

/// The plain arrays of a file, and the description that says what they are.
class Arrays {
 public:
  Arrays(Container container, std::span<const OutputTensor> tensors) : container_(container) {
    for (const OutputTensor& tensor : tensors) {
      if (!names_.insert(tensor.name).second) {
        fail(ErrorCode::InvalidArgument, "the name \"{}\" is taken; rename that tensor",
             tensor.name);
      }
    }
    for (const OutputTensor& tensor : tensors) add(tensor);
    check_limit("the output", list.size(), limits::kTensors, "tensors");
  }

  std::vector<StoredTensor> list;
  /// With indexes into `list` in place of offsets.
  std::vector<TensorExtent> extents;
  /// Members of a JSON object.
  std::vector<std::string> descriptions;

 private:
  std::size_t add_array(std::string name, TensorMeta meta) {
    check_limit("the output", name.size(), limits::kNameBytes, "bytes in a tensor's name");
    if (std::ranges::any_of(name, [](char c) { return (c & 0x80) != 0; }) &&
        valid_utf8(name) != name) {
      fail(ErrorCode::Unsupported,
           "the name \"{}\" is not UTF-8, so only GGUF can hold it; rename the tensor",
           valid_utf8(name));
    }
    extents.back().bytes += meta.byte_size();
    list.push_back({std::move(name), std::move(meta), {}});
    return list.size() - 1;
  }

  void add(const OutputTensor& tensor) {
    const TensorMeta& meta = tensor.meta;
    const TensorMeta stored = stored_meta(container_, meta);
    if (container_ == Container::Safetensors) {
      check_limit("the output", stored.shape().size(), limits::kSafetensorsRank, "dimensions");
    }
    extents.emplace_back();
    extents.back().offset = add_array(tensor.name, stored);
    if (!tensor.params && !tensor.narrowed && stored.dtype() == meta.dtype()) return;
    descriptions.push_back(fmt::format(
        R"({}:{{"type":"{}","shape":[{}]{}{}}})", json_quoted(tensor.name),
        dtype_name(meta.dtype()), fmt::join(meta.shape(), ","),
        tensor.narrowed ? R"(,"narrowed":true)" : "", tensor.params ? add_params(tensor) : ""));
  }

  std::string add_params(const OutputTensor& tensor) {
    const QuantizationParams& params = *tensor.params;
    const bool has[] = {true, !params.zero_points.empty(), !params.offsets.empty(),
                        codec_of(tensor.meta.dtype()).scaled->scale_kind == ScaleKind::Fp8};
    std::string text = fmt::format(R"(,"granularity":"{}")", params.granularity.name());
    for (const Part part : {Scales, ZeroPoints, Offsets, ScaleDivisor}) {
      if (!has[part]) continue;
      std::string name = fmt::format("{}.{}", tensor.name, kPartNames[part]);
      while (!names_.insert(name).second) name += '_';
      text += fmt::format(R"(,"{}":{})", kPartNames[part], json_quoted(name));
      extents.back().parts[part] =
          add_array(name, part_meta(part, tensor.meta, params.granularity));
    }
    return text;
  }

  Container container_;
  std::unordered_set<std::string> names_ = {std::string(kNpzMetadataName)};
};

FileLayout lay_out_npy(std::span<const OutputTensor> tensors) {
  if (tensors.size() != 1) {
    fail(ErrorCode::InvalidArgument,
         "a .npy holds one tensor, and there are {}; write .npz or .safetensors", tensors.size());
  }
  const TensorMeta& meta = tensors[0].meta;
  if (!numpy_has(meta.dtype())) {
    fail(ErrorCode::InvalidArgument,
         "a .npy holds one array of a NumPy type, with no room for scales, so it cannot hold {}; "
         "write .npz or .safetensors",
         dtype_name(meta.dtype()));
  }
  const std::string header = npy_header(meta);
  FileLayout layout = {{}, {0}};
  layout.put_in_front(header, header.size(), meta.byte_size());
  return layout;
}

FileLayout lay_out_npz(const SafetensorsMetadata& metadata, std::span<const StoredTensor> arrays,
                       ZipLayout& zip) {
  FileLayout layout;
  for (const StoredTensor& array : arrays) {
    end_after(zip.file_size(), array);
    layout.offsets.push_back(
        zip.add(array.name + ".npy", npy_header(array.meta), array.meta.byte_size()));
  }
  if (metadata.contains(kVersionKey)) {
    std::vector<std::string> members;
    for (const auto& [key, value] : metadata) {
      members.push_back(json_quoted(key) + ":" + json_quoted(value));
    }
    const std::string text = fmt::format("{{{}}}", fmt::join(members, ","));
    zip.add(fmt::format("{}.npy", kNpzMetadataName),
            npy_header(TensorMeta::from_shape({text.size()}, DType::U8)) + text, 0);
  }
  layout.file_size = zip.file_size();
  return layout;
}

}  // namespace

TensorMeta stored_meta(Container container, const TensorMeta& meta) {
  const Codec& codec = codec_of(meta.dtype());
  Shape shape = meta.shape();
  if (container == Container::Safetensors ? !codec.safetensors_type.empty()
                                          : numpy_has(codec.dtype)) {
    return TensorMeta::from_shape(std::move(shape), codec.dtype);
  }
  if (codec.dtype == DType::BF16) return TensorMeta::from_shape(std::move(shape), DType::U16);
  if (codec.block_values != 1 || codec.scaled == nullptr) {
    if (shape.empty()) shape = {1};
    shape.back() = codec.row_bytes(shape.back());
    return TensorMeta::from_shape(std::move(shape), DType::U8);
  }
  return TensorMeta::from_shape(std::move(shape), codec.scaled->lowest < 0 ? DType::I8 : DType::U8);
}

TensorFileLayout lay_out_tensor_file(Container container, SafetensorsMetadata metadata,
                                     std::span<const OutputTensor> tensors) {
  Arrays arrays(container, tensors);
  // Loaders of checkpoints insist on it.
  metadata.try_emplace("format", "pt");
  if (!arrays.descriptions.empty()) {
    metadata[kVersionKey] = kTensorFormatVersion;
    metadata[kDescriptionKey] = fmt::format("{{{}}}", fmt::join(arrays.descriptions, ","));
  }
  TensorFileLayout layout = {.extents = std::move(arrays.extents)};
  FileLayout file;
  if (container == Container::Safetensors) {
    file = lay_out_safetensors(metadata, arrays.list);
  } else if (container == Container::Npz) {
    file = lay_out_npz(metadata, arrays.list, layout.zip.emplace());
  } else {
    file = lay_out_npy(tensors);
  }
  for (TensorExtent& extent : layout.extents) {
    extent.offset = file.offsets[extent.offset];
    for (auto& part : extent.parts) {
      if (part) part = file.offsets[*part];
    }
  }
  layout.header = std::move(file.header);
  layout.file_size = file.file_size;
  return layout;
}

}  // namespace bitlathe
