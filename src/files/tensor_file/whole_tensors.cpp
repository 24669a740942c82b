// Saving and loading tensors that are in memory.
#include <algorithm>

#include "bitlathe/files.h"
#include "core/fail.h"
#include "files/numpy/npy.h"
#include "files/stored/decoded.h"
#include "files/tensor_file/tensor_file.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

struct Named {
  std::string_view name;
  const TensorData& tensor;
};

TensorFileLayout lay_out(Container container, std::span<const Named> tensors) {
  std::vector<OutputTensor> outputs;
  for (const auto& [name, tensor] : tensors) {
    outputs.push_back({std::string(name), TensorMeta::from_shape(tensor.shape(), tensor.dtype()),
                       tensor.meta().quantization()});
  }
  return lay_out_tensor_file(container, {}, outputs);
}

void write(const TensorFileLayout& layout, std::span<const Named> tensors, const ByteSink& sink,
           const Context& context) {
  sink(0, layout.header);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorMeta& meta = tensors[i].tensor.meta();
    const TensorExtent& extent = layout.extents[i];
    const Codec& codec = codec_of(meta.dtype());
    TileReader reader(tensors[i].tensor);
    const Tiles tiles(meta, 8 * kPieceValues);
    for (std::size_t t = 0; t < tiles.size(); ++t) {
      throw_if_cancelled(context);
      sink(extent.offset + byte_offset(codec, meta.row_length(), tiles[t].begin),
           {reader.bytes(tiles[t]), byte_count(codec, meta.row_length(), tiles[t])});
    }
    if (meta.quantization()) write_params(codec.dtype, *meta.quantization(), 0, extent.parts, sink);
  }
}

void save(const std::filesystem::path& path, std::span<const Named> tensors,
          const Context& context) {
  const std::optional<Container> container = container_for(path);
  if (!container || container == Container::Gguf) {
    fail(ErrorCode::InvalidArgument, "{} should end in .safetensors, .npz or .npy", path.string());
  }
  const TensorFileLayout layout = lay_out(*container, tensors);
  OutputFile output(path);
  output.reserve(layout.file_size);
  write(layout, tensors, std::bind_front(&OutputFile::write, &output), context);
  layout.seal(output);
  output.commit();
}

TensorData load_only_tensor(const TensorFile& file, const Context& context) {
  if (file.tensors.size() != 1) {
    fail(ErrorCode::BadFile, "{} holds {} tensors, not one; use load_tensors",
         file.files[0].string(), file.tensors.size());
  }
  return load_stored(file.tensors[0], context);
}

}  // namespace

NamedTensors load_tensors(const std::filesystem::path& path, const Context& context) {
  const TensorFile file = read_tensor_file(path);
  NamedTensors tensors;
  for (const StoredTensor& tensor : file.tensors)
    tensors[tensor.name] = load_stored(tensor, context);
  return tensors;
}

void save_tensors(const std::filesystem::path& path, const NamedTensors& tensors,
                  const Context& context) {
  std::vector<Named> list;
  for (const auto& [name, tensor] : tensors) list.push_back({name, tensor});
  save(path, list, context);
}

TensorData load_tensor(const std::filesystem::path& path, const Context& context) {
  return load_only_tensor(read_tensor_file(path), context);
}

void save_tensor(const std::filesystem::path& path, const TensorData& tensor,
                 const Context& context) {
  const Named list[] = {{kUnnamedArray, tensor}};
  save(path, list, context);
}

std::vector<std::byte> TensorData::serialize() const {
  const Named list[] = {{kUnnamedArray, *this}};
  const TensorFileLayout layout = lay_out(Container::Safetensors, list);
  std::vector<std::byte> bytes(layout.file_size);
  const auto copy = [&](std::size_t offset, std::span<const std::byte> piece) {
    std::ranges::copy(piece, bytes.data() + offset);
  };
  write(layout, list, copy, Context::shared());
  return bytes;
}

TensorData TensorData::deserialize(std::span<const std::byte> bytes) {
  return load_only_tensor(read_tensor_file(bytes), Context::shared());
}

}  // namespace bitlathe
