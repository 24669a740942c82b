#include "outputs/tensor_file/tensor_file_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "codecs/scales.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/gguf/gguf.h"
#include "files/numpy/npy.h"
#include "files/stored/decoded.h"
#include "models/presets.h"
#include "outputs/gguf/gguf_plan.h"
#include "report/fields.h"
#include "tensor/scale_layout.h"

namespace bitlathe {
namespace {

constexpr std::string_view kDefaultScheme = "int8";
/// The default for codes of 4 bits or fewer, to which its f32 scale adds half a bit.
constexpr std::size_t kUsualGroup = 64;

bool has_free_granularity(const Codec& codec) {
  return codec.scaled != nullptr && codec.scaled->scale_kind == ScaleKind::Float;
}

Scheme parse_scheme(std::string_view text) {
  if (find_codec(text) == nullptr && find_preset(text) != nullptr) {
    fail(ErrorCode::InvalidArgument,
         "{} is a preset for GGUF output; write a .gguf, or choose a type such as int8 or int4",
         text);
  }
  return Scheme::parse(text);
}

Granularity suitable_granularity(const Codec& codec, const TensorMeta& meta) {
  const bool has_long_rows = meta.row_length() >= kUsualGroup;
  if (codec.scaled->bits <= 4 && has_long_rows) return Granularity::per_group(kUsualGroup);
  // Stacked matrices have long rows, and a convolution's kernels short ones.
  return meta.shape().size() > 2 && has_long_rows ? Granularity::per_row()
                                                  : Granularity::per_channel();
}

Scheme scheme_for(std::string_view text, const TensorRecipe& recipe, const TensorMeta& meta) {
  Scheme scheme = parse_scheme(text);
  const Codec& codec = codec_of(scheme.dtype);
  if (!has_free_granularity(codec)) return scheme;
  if (!names_granularity(text)) {
    if (recipe.granularity) {
      scheme.granularity = *recipe.granularity;
    } else if (codec.scaled->group_size == 0) {
      scheme.granularity = suitable_granularity(codec, meta);
    }
  }
  // A vector is one channel.
  if (meta.shape().size() < 2 && scheme.granularity == Granularity::per_channel()) {
    scheme.granularity = Granularity::per_tensor();
  }
  return scheme;
}

bool holds_weights(const StoredTensor& tensor) {
  const Codec& codec = codec_of(tensor.meta.dtype());
  // E8M0 holds the scales of other tensors.
  if (codec.kind == CodecKind::Foreign &&
      (codec.decode == nullptr || codec.dtype == DType::F8_E8M0))
    return false;
  return codec.kind != CodecKind::Integer && tensor.meta.numel() != 0;
}

bool is_numpy(Container container) {
  return container == Container::Npz || container == Container::Npy;
}

/// Starts the plan with every tensor copied.
TensorFilePlan copies_of(const TensorFile& file, std::string scheme) {
  TensorFilePlan result = {file.tensors, {.scheme = std::move(scheme)}};
  for (const StoredTensor& source : result.sources) {
    result.plan.tensors.push_back({&source, source.meta.dtype(), source.meta.dtype(), ""});
  }
  return result;
}

/// Makes the tensor's source its values, which are copied unless a type is chosen afterwards.
void decode(StoredTensor& source, PlannedTensor& tensor) {
  tensor.decoded_from = source.meta.dtype();
  source = as_f32(std::move(source));
  tensor.wanted = tensor.dtype = DType::F32;
}

void plan_kept(StoredTensor& source, PlannedTensor& tensor, Container container) {
  if (source.params) {
    tensor.reason += ", decoded";
    decode(source, tensor);
  } else if (is_numpy(container) && !numpy_has(tensor.dtype)) {
    tensor.reason += fmt::format(", widened as NumPy has no {}", dtype_name(tensor.dtype));
    decode(source, tensor);
  } else if (codec_of(tensor.dtype).kind == CodecKind::Scaled && block_values(tensor.dtype) != 1) {
    tensor.reason += ", widened";
    decode(source, tensor);
  }
}

void plan_converted(StoredTensor& source, PlannedTensor& tensor, const Scheme& scheme) {
  if (codec_of(source.meta.dtype()).decode == nullptr) decode(source, tensor);
  const Codec& codec = codec_of(scheme.dtype);
  const std::size_t row = source.meta.row_length();
  tensor.wanted = tensor.dtype = scheme.dtype;
  if (codec.kind == CodecKind::Block && row % codec.block_values != 0) {
    tensor.dtype = fitting_type(scheme.dtype, row);
    tensor.reason = fmt::format("rows of {} are not a multiple of {}", row, codec.block_values);
  }
  if (codec.scaled == nullptr) return;
  try {
    static_cast<void>(ScaleLayout(source.meta.shape(), scheme.granularity));
  } catch (const Error& error) {
    fail(error.code(), "\"{}\": {}; give it another scheme, or keep it, with --override",
         source.name, error.what());
  }
  tensor.scales = {scheme};
  tensor.reason += fmt::format(", per {}", scheme.granularity.name());
}

void lay_out(const TensorFile& file, Container container, bool notes_narrowing,
             TensorFilePlan& result) {
  std::vector<OutputTensor> outputs;
  for (const PlannedTensor& tensor : result.plan.tensors) {
    const std::string& name = tensor.source->name;
    OutputTensor& output = outputs.emplace_back(
        OutputTensor{name, TensorMeta::from_shape(tensor.source->meta.shape(), tensor.dtype)});
    if (tensor.scales) output.params = ScaleChooser(tensor.scales->scheme).blank(1);
    const bool is_half =
        codec_of(tensor.dtype).kind == CodecKind::Float && block_bytes(tensor.dtype) == 2;
    output.narrowed =
        notes_narrowing && is_half && (!tensor.copied() || file.narrowed.contains(name));
  }
  result.layout = lay_out_tensor_file(container, file.metadata, outputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    PlannedTensor& tensor = result.plan.tensors[i];
    const TensorExtent& extent = result.layout.extents[i];
    tensor.offset = extent.offset;
    tensor.bytes = extent.bytes;
    if (tensor.scales) tensor.scales->offsets = extent.parts;
  }
  result.plan.header = result.layout.header;
  result.plan.file_size = result.layout.file_size;
}

void lay_out_as_gguf(const TensorFile& file, TensorFilePlan& result) {
  if (file.container != Container::Gguf) {
    fail(ErrorCode::InvalidArgument,
         "only a GGUF file dequantizes to GGUF; write .safetensors, .npz or .npy");
  }
  GgufMetadata metadata = read_gguf(file.files[0]).metadata;
  metadata.set("general.file_type", find_preset("f32")->file_type);
  lay_out_gguf_plan(metadata, result.plan);
}

}  // namespace

bool names_granularity(std::string_view scheme) {
  const auto is_granularity = [](std::string_view option) {
    return option == "tensor" || option == "row" || option.starts_with("channel") ||
           option.starts_with("group");
  };
  return std::ranges::any_of(split(lower_case(scheme), ','), is_granularity);
}

TensorRecipe::TensorRecipe(const QuantizeFileOptions& options)
    : scheme(options.scheme.empty() ? kDefaultScheme : lower_case(options.scheme)),
      overrides(options.overrides) {
  const std::pair<std::string_view, bool> model_flags[] = {
      {"--imatrix", !options.imatrix.empty()},
      {"--calibration", !options.calibration.empty()},
      {"--tokens", options.tokens != 0},
      {"--size", !options.size.empty()},
      {"--max-memory", !options.max_memory.empty()}};
  for (const auto& [flag, is_given] : model_flags) {
    if (!is_given) continue;
    fail(ErrorCode::InvalidArgument,
         "{} applies only to GGUF output; leave it out, or write a .gguf", flag);
  }
  Scheme parsed = parse_scheme(scheme);
  if (!options.granularity.empty()) {
    granularity = parsed.granularity = Granularity::parse(options.granularity);
    parsed.validate();
    if (has_free_granularity(codec_of(parsed.dtype))) scheme += "," + granularity->name();
  }
  for (const Overrides::Rule& rule : overrides.rules()) {
    if (!means_keep(rule.scheme)) parse_scheme(rule.scheme);
  }
}

TensorFilePlan plan_quantized_tensors(const TensorFile& file, const TensorRecipe& recipe,
                                      Container container) {
  const auto is_matrix = [](const StoredTensor& tensor) {
    return holds_weights(tensor) && tensor.meta.shape().size() >= 2;
  };
  // Beside matrices, vectors are norms and biases: small, and quick to do damage.
  std::size_t least_rank = std::ranges::any_of(file.tensors, is_matrix) ? 2 : 1;
  if (codec_of(parse_scheme(recipe.scheme).dtype).kind == CodecKind::Float) least_rank = 0;

  TensorFilePlan result = copies_of(file, recipe.scheme);
  std::vector<std::string> quantizable;
  for (std::size_t i = 0; i < result.sources.size(); ++i) {
    StoredTensor& source = result.sources[i];
    PlannedTensor& tensor = result.plan.tensors[i];
    std::optional<std::string_view> scheme;
    if (!holds_weights(source)) {
      const bool is_foreign = codec_of(tensor.dtype).kind == CodecKind::Foreign;
      tensor.reason = source.meta.numel() == 0 ? "empty"
                      : is_foreign             ? "not weights"
                                               : "not floats";
      tensor.unchecked = true;
    } else if (const Overrides::Rule* rule = recipe.overrides.find(source.name)) {
      quantizable.push_back(source.name);
      tensor.reason = fmt::format("override {}", rule->text);
      tensor.unchecked = means_keep(rule->scheme);
      if (!tensor.unchecked) scheme = rule->scheme;
    } else if (source.meta.shape().size() < least_rank) {
      tensor.reason = "fewer than 2 dimensions";
    } else {
      tensor.reason = "the scheme";
      scheme = recipe.scheme;
    }
    if (scheme) {
      plan_converted(source, tensor, scheme_for(*scheme, recipe, source.meta));
    } else {
      plan_kept(source, tensor, container);
    }
  }
  result.plan.warnings = recipe.overrides.warn_of_unused(quantizable);
  warn_of_requantizing(result.plan);
  if (std::ranges::all_of(result.plan.tensors, &PlannedTensor::copied)) {
    result.plan.warnings.emplace_back(
        "no tensor is quantized; --dry-run gives the reason for each");
  }
  lay_out(file, container, true, result);
  return result;
}

TensorFilePlan plan_dequantized_tensors(const TensorFile& file, Container container) {
  TensorFilePlan result = copies_of(file, "f32");
  for (std::size_t i = 0; i < result.sources.size(); ++i) {
    StoredTensor& source = result.sources[i];
    PlannedTensor& tensor = result.plan.tensors[i];
    const Codec& codec = codec_of(tensor.dtype);
    tensor.unchecked = true;
    // In GGUF, half floats are among the types that a model is quantized to.
    const bool is_narrowed = file.narrowed.contains(source.name) ||
                             (file.container == Container::Gguf && codec.kind == CodecKind::Float &&
                              codec.block_bytes == 2);
    const bool is_opaque = codec.kind == CodecKind::Foreign && codec.decode == nullptr;
    if ((!codec.is_plain() && !is_opaque) || is_narrowed) {
      decode(source, tensor);
    } else {
      plan_kept(source, tensor, container);
    }
  }
  if (container == Container::Gguf) {
    lay_out_as_gguf(file, result);
  } else {
    lay_out(file, container, false, result);
  }
  return result;
}

Table tensor_scheme_table() {
  Table table{"tensor_schemes",
              "Schemes, for --scheme and --override with .safetensors or .npz output (the tensor "
              "types above work too)",
              {}};
  const TensorRecipe recipe({});
  const TensorMeta matrix = TensorMeta::from_shape({4096, 4096}, DType::F32);
  for (const Codec& codec : all_codecs()) {
    if (codec.scaled == nullptr) continue;
    const Scheme scheme = scheme_for(codec.name, recipe, matrix);
    const std::string_view sign = codec.scaled->lowest < 0 ? "symmetric" : "affine";
    table.rows.push_back(
        {text_field("name", "name", codec.name),
         count_field("code_bits", "bits per code", codec.scaled->bits),
         text_field("mapping", "mapping", codec.scaled->is_integer() ? sign : "symmetric"),
         text_field("granularity", "a scale per", scheme.granularity.name()),
         {"takes_granularity", "takes --granularity", has_free_granularity(codec)}});
  }
  return table;
}

}  // namespace bitlathe
