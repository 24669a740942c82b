#include <ranges>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/gguf/gguf.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"

namespace bitlathe {
namespace {

void append_entry(std::string& header, const GgufEntry& entry) {
  append_gguf_string(header, entry.key);
  if (entry.array_length) append_number(header, GgufType::Array);
  append_number(header, entry.type);
  if (entry.array_length) append_number<std::uint64_t>(header, *entry.array_length);
  header += entry.bytes;
}

void append_tensor(std::string& header, const StoredTensor& tensor, std::size_t offset) {
  const Codec& codec = codec_of(tensor.meta.dtype());
  const Shape& shape = tensor.meta.shape();
  if (!codec.gguf_type) {
    fail(ErrorCode::Unsupported, "\"{}\" is of type {}, which GGUF cannot hold", tensor.name,
         codec.name);
  }
  if (shape.size() > limits::kGgufRank || tensor.name.size() > limits::kGgufTensorNameBytes) {
    fail(ErrorCode::LimitExceeded,
         "\"{}\" does not fit in GGUF, which holds up to {} dimensions and names of up to {} bytes",
         tensor.name, limits::kGgufRank, limits::kGgufTensorNameBytes);
  }
  if (tensor.meta.row_length() % codec.block_values != 0) {
    fail(ErrorCode::ShapeMismatch, "\"{}\" has {} columns; {} needs a multiple of {}", tensor.name,
         tensor.meta.row_length(), codec.name, codec.block_values);
  }
  append_gguf_string(header, tensor.name);
  append_number(header, static_cast<std::uint32_t>(shape.size()));
  for (const std::size_t size : std::views::reverse(shape)) append_number(header, size);
  append_number<std::int32_t>(header, *codec.gguf_type);
  append_number(header, offset);
}

}  // namespace

FileLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const StoredTensor> tensors) {
  const auto alignment = static_cast<std::size_t>(
      metadata.integer("general.alignment").value_or(kGgufDefaultAlignment));

  std::string header(kGgufMagic);
  append_number<std::uint32_t>(header, 3);
  append_number(header, tensors.size());
  append_number(header, metadata.entries().size());
  for (const GgufEntry& entry : metadata.entries()) append_entry(header, entry);

  FileLayout layout;
  std::size_t data_size = 0;
  for (const StoredTensor& tensor : tensors) {
    append_tensor(header, tensor, data_size);
    layout.offsets.push_back(data_size);
    data_size = round_up(end_after(data_size, tensor), alignment);
  }
  layout.put_in_front(header, round_up(header.size(), alignment), data_size);
  return layout;
}

}  // namespace bitlathe
