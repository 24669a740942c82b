#include "outputs/compressed_tensors/checkpoint_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "codecs/scaled.h"
#include "core/fail.h"
#include "files/io/paths.h"
#include "models/compressed_tensors.h"
#include "models/open_model.h"
#include "models/roles.h"
#include "outputs/tensor_file/tensor_file_output.h"
#include "tensor/default_granularity.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// The groups that loaders' kernels take.
constexpr std::size_t kLargestGroup = 128;
constexpr std::size_t kSmallestGroup = 32;

/// Empty for "keep".
std::optional<Scheme> scheme_for(std::string_view text, const Recipe& recipe) {
  if (means_keep(text)) return std::nullopt;
  Scheme scheme = Scheme::parse(text);
  if (!names_granularity(text)) {
    scheme.granularity =
        recipe.granularity.value_or(default_granularity(scheme.dtype, WeightUse::Checkpoint));
  }
  Granularity& granularity = scheme.granularity;
  if (granularity == Granularity::per_row()) granularity = Granularity::per_channel();
  const bool is_fp8 = scheme.dtype == DType::Fp8E4M3;
  const bool fits = granularity == Granularity::per_channel() ||
                    granularity == (is_fp8 ? Granularity::per_tensor()
                                           : Granularity::per_group(granularity.group_size));
  if (!fits || !(is_fp8 || scheme.dtype == DType::QInt4 || scheme.dtype == DType::QInt8) ||
      scheme != Scheme{.dtype = scheme.dtype, .granularity = granularity}) {
    fail(ErrorCode::InvalidArgument,
         "a compressed-tensors checkpoint cannot hold \"{}\"; it takes int8 or int4 per channel or "
         "group:N, fp8_e4m3 per channel or tensor, and in an override keep",
         scheme.name());
  }
  return scheme;
}

/// Gives the tensor `scheme`, with smaller groups or a wider type if its rows need that.
void plan_linear(PlannedTensor& tensor, Scheme scheme, const CheckpointConfig& config) {
  const std::size_t row = tensor.source->meta.row_length();
  tensor.wanted = scheme.dtype;
  Granularity& granularity = scheme.granularity;
  if (granularity.kind == Granularity::Kind::Group && row % granularity.group_size != 0) {
    tensor.reason = fmt::format("rows of {} are not a multiple of {}", row, granularity.group_size);
    std::size_t group = std::bit_floor(std::min(granularity.group_size, kLargestGroup));
    while (row % group != 0) group /= 2;
    granularity.group_size = group;
    if (group < kSmallestGroup)
      scheme = {.dtype = DType::QInt8, .granularity = Granularity::per_channel()};
  }
  const ScaledFormat& format = *codec_of(scheme.dtype).scaled;
  if (format.is_integer() && row * static_cast<std::size_t>(format.bits) % 32 != 0) {
    tensor.reason = fmt::format("rows of {} do not fill 32-bit words", row);
    return;
  }
  const DType stored = tensor.source->meta.dtype();
  tensor.dtype = scheme.dtype;
  tensor.scales = {.scheme = scheme,
                   .scale_type = config.loaded_type(stored == DType::F64 ? DType::F32 : stored),
                   .excess_codes = format.is_integer()};
  tensor.reason += fmt::format(", per {}", scheme.granularity.name());
}

/// Empty for a module that loaders can take quantized.
std::string_view why_in_float(ModuleKind kind) {
  switch (kind) {
    case ModuleKind::Linear:
      return "";
    case ModuleKind::Expert:
      return "an expert, which loaders fuse with the others";
    case ModuleKind::StateSpace:
      return "read directly by its layer";
    case ModuleKind::OutsideLayers:
      return "outside the repeated layers";
    default:
      return "not named as a linear layer is";
  }
}

Plan plan_tensors(const TensorFile& file, const CheckpointConfig& config, const std::string& usual,
                  const Recipe& recipe) {
  Plan plan{.scheme = scheme_for(usual, recipe)->name()};
  std::vector<std::string> matrices;
  std::size_t experts = 0;
  for (const StoredTensor& source : file.tensors) {
    const DType dtype = source.meta.dtype();
    if (source.params) {
      fail(ErrorCode::Unsupported, "\"{}\" is already {}; start from the model in f16, bf16 or f32",
           source.name, dtype_name(dtype));
    }
    PlannedTensor& tensor = plan.tensors.emplace_back(PlannedTensor{&source, dtype, dtype, ""});
    const std::optional<std::string_view> module = module_of_weight(source.name);
    if (!module || source.meta.shape().size() != 2 || source.meta.numel() == 0 ||
        codec_of(dtype).kind != CodecKind::Float) {
      tensor.reason = "not a weight matrix";
      // Such as attention masks, which hold infinity.
      tensor.unchecked = !module;
      continue;
    }
    matrices.push_back(source.name);
    const Overrides::Rule* rule = recipe.overrides.find(source.name);
    const ModuleKind kind = module_kind(*module);
    tensor.reason = rule != nullptr ? "override " + rule->text : std::string(why_in_float(kind));
    if (rule == nullptr && !tensor.reason.empty()) {
      experts += kind == ModuleKind::Expert ? 1 : 0;
      continue;
    }
    if (rule == nullptr) tensor.reason = "the scheme";
    if (const auto scheme = scheme_for(rule != nullptr ? rule->scheme : usual, recipe)) {
      plan_linear(tensor, *scheme, config);
    }
  }
  if (std::ranges::all_of(plan.tensors, &PlannedTensor::copied)) {
    fail(ErrorCode::Unsupported,
         "{} has no linear layer that bitlathe recognises; name their weights with --override "
         "'REGEX=int8'",
         file.files[0].string());
  }
  plan.warnings = recipe.overrides.warn_of_unused(matrices);
  if (experts != 0)
    plan.warnings.push_back(fmt::format("{} matrices of experts stay in float", experts));
  return plan;
}

/// Settles where everything goes, and gives each packed tensor's shape by its place.
std::map<std::size_t, Shape> lay_out(Plan& plan, SafetensorsMetadata metadata) {
  std::vector<StoredTensor> arrays;
  for (const PlannedTensor& tensor : plan.tensors) {
    const auto add = [&](std::string_view ending, Shape shape, DType dtype) {
      arrays.push_back({tensor.source->name + std::string(ending),
                        TensorMeta::from_shape(std::move(shape), dtype),
                        {}});
    };
    const Shape& shape = tensor.source->meta.shape();
    if (tensor.scales && tensor.scales->excess_codes) {
      add("_packed", {shape[0], codec_of(tensor.dtype).row_bytes(shape[1]) / 4}, DType::I32);
      add("_shape", {2}, DType::I64);
    } else {
      add("", shape, tensor.dtype);
    }
    if (!tensor.scales) continue;
    const Granularity& granularity = tensor.scales->scheme.granularity;
    const bool grouped = granularity.kind == Granularity::Kind::Group;
    add("_scale",
        granularity == Granularity::per_tensor()
            ? Shape{1}
            : Shape{shape[0], grouped ? shape[1] / granularity.group_size : 1},
        tensor.scales->scale_type);
  }
  metadata["format"] = "pt";
  FileLayout layout = lay_out_safetensors(metadata, arrays);

  std::map<std::size_t, Shape> shapes;
  std::size_t next = 0;
  for (PlannedTensor& tensor : plan.tensors) {
    const auto place = [&] {
      tensor.bytes += arrays[next].meta.byte_size();
      return layout.offsets[next++];
    };
    tensor.offset = place();
    if (!tensor.scales) continue;
    if (tensor.scales->excess_codes) shapes[place()] = tensor.source->meta.shape();
    tensor.scales->offsets[Scales] = place();
  }
  plan.parts = {{std::move(layout.header), layout.file_size}};
  return shapes;
}

std::map<std::string, Scheme> quantized_modules(const Plan& plan) {
  std::map<std::string, Scheme> modules;
  for (const PlannedTensor& tensor : plan.tensors) {
    if (tensor.scales)
      modules[std::string(*module_of_weight(tensor.source->name))] = tensor.scales->scheme;
  }
  return modules;
}

void write_description(const CheckpointConfig& config, const std::string& text,
                       const fs::path& from, const fs::path& to) {
  OutputFile output(to / "config.json");
  output.write(0, std::as_bytes(std::span(text)));
  output.commit();
  for (const fs::path& name : config.other_files()) {
    std::error_code error;
    fs::create_directories((to / name).parent_path(), error);
    if (!fs::copy_file(from / name, to / name, error)) {
      fail(ErrorCode::Io, "cannot copy {}: {}", (from / name).string(), error.message());
    }
  }
}

}  // namespace

CheckpointOutput::CheckpointOutput(const Recipe& recipe)
    : recipe_(recipe), scheme_(recipe.scheme.empty() ? "int8" : recipe.scheme) {
  // This says so if it is a preset for GGUF, or no scheme at all.
  tensor_scheme(scheme_, {}, {});
  if (recipe.granularity) scheme_ += "," + recipe.granularity->name();
  scheme_for(scheme_, recipe);
  for (const Overrides::Rule& rule : recipe.overrides.rules()) scheme_for(rule.scheme, recipe);
}

TensorFile CheckpointOutput::open(const Context& context) const {
  TensorFile file = read_tensor_file(resolve_input(recipe_.input, context));
  if (file.container == Container::Gguf) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" names a folder, which is made from a checkpoint; for {}, end the output in .gguf",
         recipe_.output.string(), recipe_.input);
  }
  if (is_present(file.files[0].parent_path() / "adapter_config.json")) {
    fail(ErrorCode::Unsupported,
         "{} has an adapter beside its weights, which only GGUF output merges; merge it with PEFT "
         "(merge_and_unload), or move adapter_config.json away to quantize the base alone",
         recipe_.input);
  }
  return file;
}

PlannedFiles CheckpointOutput::plan(TensorFile opened) const {
  const auto file = std::make_shared<const TensorFile>(std::move(opened));
  const fs::path source = file->files[0].parent_path() / ".";
  const CheckpointConfig config(source);
  refuse_foreign_codes(*file);
  Plan plan = plan_tensors(*file, config, scheme_, recipe_);
  const auto finish = [=, shapes = lay_out(plan, file->metadata),
                       text =
                           config.with_quantization(quantized_modules(plan))](OutputFile& weights) {
    for (const auto& [offset, shape] : shapes)
      weights.write(offset, std::as_bytes(std::span(shape)));
    write_description(config, text, source, weights.temporary_path().parent_path());
  };
  return {.files = {{kSafetensorsName, std::move(plan), finish}},
          .sources = file,
          .input_bytes = total_size(file->files),
          .in_folder = true};
}

}  // namespace bitlathe
