#include "outputs/compressed_tensors/folder_layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "codecs/scales.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/io/limits.h"

namespace bitlathe {
namespace {

constexpr std::size_t kCodesPerWord = 8;
// The most that an array adds to a header, beside its name.
constexpr std::size_t kEntryBytes = 100;

enum class Array { Codes, Sizes, Scales, ZeroPoints, Divisor, InputDivisor };
using Arrays = std::map<Array, StoredTensor>;

Arrays arrays_of(const FolderJob& job, std::size_t tensor,
                 const std::optional<FolderScheme>& scheme) {
  const StoredTensor& source = job.file.tensors[tensor];
  const Shape& shape = source.meta.shape();
  Arrays arrays;
  const auto add = [&](Array array, std::string_view ending, Shape sizes, DType dtype) {
    arrays[array] = {
        source.name + std::string(ending), TensorMeta::from_shape(std::move(sizes), dtype), {}};
  };
  if (!scheme) {
    add(Array::Codes, "", shape, source.meta.dtype());
    return arrays;
  }
  const DType dtype = scheme->weights.dtype;
  const std::size_t row_bytes = codec_of(dtype).row_bytes(shape[1]);
  if (scheme->packs_words()) {
    add(Array::Codes, "_packed", {shape[0], row_bytes / 4}, DType::I32);
    add(Array::Sizes, "_shape", {2}, DType::I64);
  } else if (scheme->is_packed()) {
    add(Array::Codes, "_packed", {shape[0], row_bytes}, DType::U8);
  } else {
    add(Array::Codes, "", shape, dtype == DType::QInt8 ? DType::I8 : dtype);
  }
  const ScaleRule rule = scheme->rule(job.config.loaded_type(source.meta.dtype()));
  const Granularity& granularity = rule.scheme.granularity;
  const std::size_t groups =
      granularity.kind == Granularity::Kind::Group ? shape[1] / granularity.group_size : 1;
  add(Array::Scales, "_scale",
      granularity == Granularity::per_tensor()
          ? Shape{1}
          : Shape{divide_up(shape[0], rule.rows_per_scale), groups},
      dtype == DType::NVFP4   ? DType::Fp8E4M3
      : dtype == DType::MXFP4 ? DType::U8
                              : rule.scale_type);
  if (scheme->has_zero_points())
    add(Array::ZeroPoints, "_zero_point", {divide_up(shape[0], kCodesPerWord), groups}, DType::I32);
  if (dtype == DType::NVFP4) add(Array::Divisor, "_global_scale", {1}, DType::F32);
  if (scheme->inputs == FolderScheme::Inputs::Nvfp4) {
    add(Array::InputDivisor, "", {1}, DType::F32);
    arrays[Array::InputDivisor].name = job.modules[tensor]->name + ".input_global_scale";
  }
  return arrays;
}

std::size_t bytes_of(const Arrays& arrays) {
  std::size_t bytes = 0;
  for (const auto& [array, tensor] : arrays) bytes += tensor.meta.byte_size();
  return bytes;
}

std::vector<std::byte> scale_bytes(DType dtype, std::span<const float> scales) {
  const Codec& codec = codec_of(dtype);
  std::vector<std::byte> bytes(codec.row_bytes(scales.size()));
  if (dtype == DType::U8) {
    std::ranges::transform(scales, bytes.begin(), [](float power) {
      return static_cast<std::byte>(std::bit_cast<std::uint32_t>(power) >> 23U);
    });
  } else if (codec.scaled != nullptr) {
    const float one = 1;
    codec.scaled->encode(*codec.scaled, scales, {&one, nullptr, nullptr, scales.size()}, {},
                         reinterpret_cast<std::uint8_t*>(bytes.data()));
  } else {
    codec.encode({scales}, bytes.data());
  }
  return bytes;
}

/// PlannedScales::write.
struct ParamWriter {
  void operator()(const QuantizationParams& params, std::size_t first, const ByteSink& sink) const {
    const auto write = [&](Array array, std::size_t offset, const auto& values) {
      if (offsets.contains(array))
        sink(offsets.at(array) + offset, std::as_bytes(std::span(values)));
    };
    if (first == 0) {
      write(Array::Sizes, 0, shape);
      write(Array::Divisor, 0, std::array{params.scale_divisor});
      write(Array::InputDivisor, 0, std::array{input_divisor});
    }
    const std::size_t groups = scales.row_length();
    std::vector<float> shared;
    for (std::size_t at = 0; rows_per_scale > 1 && at < params.scales.size();
         at += rows_per_scale * groups)
      shared.insert(shared.end(), &params.scales[at], &params.scales[at] + groups);
    write(Array::Scales, first / rows_per_scale * block_bytes(scales.dtype()),
          scale_bytes(scales.dtype(), rows_per_scale > 1 ? shared : params.scales));

    std::vector<std::uint32_t> words(round_up(params.zero_points.size() / groups, kCodesPerWord) /
                                     kCodesPerWord * groups);
    for (std::size_t i = 0; i < params.zero_points.size(); ++i) {
      const std::size_t row = i / groups;
      words[row / kCodesPerWord * groups + i % groups] |=
          static_cast<std::uint32_t>(params.zero_points[i] + 8) << (row % kCodesPerWord * 4);
    }
    write(Array::ZeroPoints, first / kCodesPerWord * sizeof(std::uint32_t), words);
  }

  std::map<Array, std::size_t> offsets;
  Shape shape;
  TensorMeta scales;
  std::size_t rows_per_scale;
  float input_divisor = 1;
};

/// A weight's arrays stay together. The last entry is the end.
std::vector<std::size_t> shard_starts(std::span<const Arrays> tensors, std::size_t most_bytes,
                                      std::size_t empty_bytes) {
  std::vector<std::size_t> starts = {0};
  std::size_t filled = empty_bytes;
  for (std::size_t i = 0; i < tensors.size() && most_bytes != 0; ++i) {
    std::size_t bytes = bytes_of(tensors[i]);
    for (const auto& [array, tensor] : tensors[i]) bytes += tensor.name.size() + kEntryBytes;
    if (i != starts.back() && filled + bytes > most_bytes) {
      starts.push_back(i);
      filled = empty_bytes;
    }
    filled += bytes;
  }
  starts.push_back(tensors.size());
  return starts;
}

}  // namespace

std::size_t packed_bytes(const FolderJob& job, std::size_t tensor,
                         const std::optional<FolderScheme>& scheme) {
  return bytes_of(arrays_of(job, tensor, scheme));
}

std::string lay_out_folder(const FolderJob& job, const std::map<std::size_t, float>& largest_inputs,
                           Plan& plan) {
  std::vector<std::optional<FolderScheme>> schemes(plan.tensors.size());
  for (const SchemeUnit& unit : job.units) {
    for (const std::size_t i : unit.tensors) schemes[i] = unit.scheme;
  }
  std::vector<Arrays> tensors;
  tensors.reserve(schemes.size());
  for (std::size_t i = 0; i < schemes.size(); ++i) tensors.push_back(arrays_of(job, i, schemes[i]));
  SafetensorsMetadata metadata = job.file.metadata;
  metadata["format"] = "pt";
  const std::vector<std::size_t> starts =
      shard_starts(tensors, job.recipe.part_bytes, lay_out_safetensors(metadata, {}).file_size + 8);

  const std::size_t shards = starts.size() - 1;
  if (shards > limits::kModelFiles) {
    fail(ErrorCode::LimitExceeded,
         "the model would have {} shards, and the limit is {}; give a larger --split-size", shards,
         limits::kModelFiles);
  }
  std::vector<std::string> index;
  std::size_t total = 0;
  plan.parts.clear();
  for (std::size_t shard = 0; shard < shards; ++shard) {
    std::vector<StoredTensor> listed;
    for (std::size_t i = starts[shard]; i < starts[shard + 1]; ++i) {
      for (const auto& [array, tensor] : tensors[i]) {
        listed.push_back(tensor);
        index.push_back(fmt::format(R"({}: "{}")", json_quoted(tensor.name),
                                    safetensors_shard_path(shard, shards).string()));
      }
    }
    FileLayout layout = lay_out_safetensors(metadata, listed);
    for (std::size_t i = starts[shard], next = 0; i < starts[shard + 1]; ++i) {
      std::map<Array, std::size_t> offsets;
      for (const auto& [array, tensor] : tensors[i]) offsets[array] = layout.offsets[next++];
      PlannedTensor& tensor = plan.tensors[i];
      tensor.offset = offsets.at(Array::Codes);
      total += tensor.bytes = bytes_of(tensors[i]);
      if (!schemes[i]) continue;
      const std::size_t rows_per_scale = tensor.scales->rule.rows_per_scale;
      ParamWriter writer = {offsets, tensor.source->meta.shape(), tensors[i].at(Array::Scales).meta,
                            rows_per_scale};
      if (largest_inputs.contains(i))
        writer.input_divisor =
            ScaleChooser({DType::NVFP4}, largest_inputs.at(i)).blank(0).scale_divisor;
      tensor.scales->write = std::move(writer);
      tensor.scales->rows_together = schemes[i]->has_zero_points() ? kCodesPerWord : rows_per_scale;
      tensor.scales->excess_codes = schemes[i]->packs_words();
    }
    plan.parts.push_back({std::move(layout.header), layout.file_size, starts[shard]});
  }
  if (shards == 1) return {};
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{\n    {}\n  }}\n}}\n",
      total, fmt::join(index, ",\n    "));
}

}  // namespace bitlathe
