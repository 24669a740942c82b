// Files of named tensors, whatever their container. A type that the container lacks is stored as
// plain arrays, which the file's metadata describes; docs/tensor-files.md has that format.
#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "files/numpy/zip.h"
#include "files/safetensors/safetensors.h"
#include "files/stored/stored_params.h"

namespace bitlathe {

enum class Container { Safetensors, Npz, Npy, Gguf };

std::string_view container_name(Container container);
/// By the path's ending; empty for any other.
std::optional<Container> container_for(const std::filesystem::path& path);
/// By the file's first bytes. A folder, or what is none of the others, is taken for safetensors.
Container container_of(const std::filesystem::path& path);

struct TensorFile {
  Container container;
  /// Without our own description.
  SafetensorsMetadata metadata = {};
  /// Codes have their parameters attached, not listed.
  std::vector<StoredTensor> tensors = {};
  /// The tensors that `quantize` made into narrower floats.
  std::set<std::string> narrowed = {};
  std::vector<std::filesystem::path> files = {};
};

TensorFile read_tensor_file(const std::filesystem::path& path);
/// A safetensors file's bytes, which must outlive the result.
TensorFile read_tensor_file(std::span<const std::byte> bytes);

/// Throws if another tool has quantized the file: its codes would pass for numbers, and its scales
/// for weights.
void refuse_foreign_codes(const TensorFile& file);

struct OutputTensor {
  std::string name;
  /// The shape and type alone count.
  TensorMeta meta;
  /// For scaled codes: these, or any others with the same granularity and lists.
  std::optional<QuantizationParams> params = {};
  bool narrowed = false;
};

struct TensorExtent {
  std::size_t offset = 0;
  Parts<std::size_t> parts = {};
  /// With its parts.
  std::size_t bytes = 0;
};

struct TensorFileLayout {
  /// The file's first bytes. What neither they nor a tensor covers is zero, until seal().
  std::vector<std::byte> header = {};
  std::vector<TensorExtent> extents = {};
  std::size_t file_size = 0;
  std::optional<ZipLayout> zip = {};

  /// Completes a file whose header and tensors are written.
  void seal(OutputFile& output) const {
    if (zip) zip->seal(output);
  }
};

/// For any container but GGUF.
TensorFileLayout lay_out_tensor_file(Container container, SafetensorsMetadata metadata,
                                     std::span<const OutputTensor> tensors);

}  // namespace bitlathe
