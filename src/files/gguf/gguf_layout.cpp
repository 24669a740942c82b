#include <ranges>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/gguf/gguf.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/io/paths.h"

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

std::size_t alignment_for(const GgufMetadata& metadata) {
  return static_cast<std::size_t>(
      metadata.integer("general.alignment").value_or(kGgufDefaultAlignment));
}

}  // namespace

FileLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const StoredTensor> tensors) {
  const std::size_t alignment = alignment_for(metadata);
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

std::vector<FileLayout> lay_out_gguf_parts(const GgufMetadata& metadata,
                                           std::span<const StoredTensor> tensors,
                                           std::span<const std::size_t> part_starts) {
  const std::size_t count = part_starts.size();
  if (count == 1) return {lay_out_gguf(metadata, tensors)};
  if (count > limits::kModelFiles) {
    fail(ErrorCode::LimitExceeded,
         "the model would have {} parts, and the limit is {}; give a larger --split-size", count,
         limits::kModelFiles);
  }
  std::vector<FileLayout> parts;
  for (std::size_t i = 0; i < count; ++i) {
    GgufMetadata keys = i == 0 ? metadata : GgufMetadata();
    keys.set_short("split.no", static_cast<std::uint16_t>(i));
    keys.set_short("split.count", static_cast<std::uint16_t>(count));
    keys.set_signed("split.tensors.count", static_cast<std::int32_t>(tensors.size()));
    const std::size_t end = i + 1 < count ? part_starts[i + 1] : tensors.size();
    parts.push_back(lay_out_gguf(keys, tensors.subspan(part_starts[i], end - part_starts[i])));
  }
  return parts;
}

std::vector<std::size_t> gguf_part_starts(const GgufMetadata& metadata,
                                          std::span<const StoredTensor> tensors,
                                          std::size_t part_bytes) {
  std::vector<std::size_t> starts = {0};
  if (lay_out_gguf(metadata, tensors).file_size <= part_bytes) return starts;
  const std::size_t alignment = std::max(alignment_for(metadata), kGgufDefaultAlignment);
  std::size_t used = lay_out_gguf(metadata, {}).file_size + kGgufPartOverhead + alignment;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    std::string entry;
    append_tensor(entry, tensors[i], 0);
    const std::size_t bytes = entry.size() + round_up(tensors[i].meta.byte_size(), alignment);
    if (used + bytes > part_bytes) {
      starts.push_back(i);
      used = kGgufPartOverhead;
    }
    used += bytes;
  }
  return starts;
}

std::filesystem::path gguf_part_path(const std::filesystem::path& whole, std::size_t part,
                                     std::size_t parts) {
  std::string stem = whole.string();
  if (has_ending(whole, ".gguf")) stem.resize(stem.rfind('.'));
  return fmt::format("{}-{:05}-of-{:05}.gguf", stem, part + 1, parts);
}

}  // namespace bitlathe
