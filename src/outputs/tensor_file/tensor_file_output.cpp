#include "outputs/tensor_file/tensor_file_output.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "codecs/scales.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/gguf/gguf.h"
#include "files/numpy/npy.h"
#include "files/stored/decoded.h"
#include "models/open_model.h"
#include "models/presets.h"
#include "outputs/gguf/gguf_plan.h"
#include "tensor/default_granularity.h"
#include "tensor/scale_layout.h"

namespace bitlathe {
namespace {

Scheme parse_scheme(std::string_view text) {
  if (find_codec(text) == nullptr && find_preset(text) != nullptr) {
    fail(ErrorCode::InvalidArgument,
         "{} is a preset for GGUF output; write a .gguf, or choose a type such as int8 or int4",
         text);
  }
  return Scheme::parse(text);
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

/// The input's tensors, some of which are replaced by their values while the plan is made.
using Sources = std::vector<StoredTensor>;

Plan copies_of(const Sources& sources, std::string scheme) {
  Plan plan = {.scheme = std::move(scheme)};
  for (const StoredTensor& source : sources)
    plan.tensors.push_back({&source, source.meta.dtype(), source.meta.dtype(), ""});
  return plan;
}

/// Makes the tensor's source its values, which are copied unless a type is chosen afterwards.
void decode(StoredTensor& source, PlannedTensor& tensor) {
  tensor.decoded_from = stored_type(source);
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
  tensor.scales = {.rule = {scheme}};
  tensor.reason += fmt::format(", per {}", scheme.granularity.name());
}

void lay_out(const TensorFile& file, Container container, bool notes_narrowing,
             PlannedFile& result) {
  std::vector<OutputTensor> outputs;
  for (const PlannedTensor& tensor : result.plan.tensors) {
    const std::string& name = tensor.source->name;
    OutputTensor& output = outputs.emplace_back(
        OutputTensor{name, TensorMeta::from_shape(tensor.source->meta.shape(), tensor.dtype)});
    if (tensor.scales) output.params = ScaleChooser(tensor.scales->rule.scheme).blank(1);
    const bool is_half =
        codec_of(tensor.dtype).kind == CodecKind::Float && block_bytes(tensor.dtype) == 2;
    output.narrowed =
        notes_narrowing && is_half && (!tensor.copied() || file.narrowed.contains(name));
  }
  TensorFileLayout layout = lay_out_tensor_file(container, file.metadata, outputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    PlannedTensor& tensor = result.plan.tensors[i];
    const TensorExtent& extent = layout.extents[i];
    tensor.offset = extent.offset;
    tensor.bytes = extent.bytes;
    if (!tensor.scales) continue;
    tensor.scales->write = [dtype = tensor.dtype, offsets = extent.parts](
                               const QuantizationParams& params, std::size_t first,
                               const ByteSink& sink) {
      write_params(dtype, params, first, offsets, sink);
    };
  }
  result.plan.parts = {{std::move(layout.header), layout.file_size}};
  result.finish = [layout = std::move(layout)](OutputFile& output) { layout.seal(output); };
}

void lay_out_as_gguf(const TensorFile& file, PlannedFile& result) {
  if (file.container != Container::Gguf) {
    fail(ErrorCode::InvalidArgument,
         "only a GGUF file dequantizes to GGUF; write .safetensors, .npz or .npy");
  }
  GgufMetadata metadata = read_gguf(file.files[0]).metadata;
  metadata.set("general.file_type", find_preset("f32")->file_type);
  lay_out_gguf_plan(metadata, result.plan);
}

PlannedFiles only_file(PlannedFile planned, std::shared_ptr<Sources> sources,
                       const TensorFile& input) {
  return {.files = {std::move(planned)},
          .sources = std::move(sources),
          .input_bytes = total_size(input.files),
          .non_finite_cure =
              ". If it is meant, as in a mask, --override 'NAME=keep' copies the tensor"};
}

}  // namespace

Scheme tensor_scheme(std::string_view text, const std::optional<Granularity>& granularity,
                     const Shape& shape) {
  Scheme scheme = parse_scheme(text);
  if (!has_free_granularity(codec_of(scheme.dtype))) return scheme;
  if (!names_granularity(text)) {
    scheme.granularity =
        granularity.value_or(default_granularity(scheme.dtype, WeightUse::TensorFile, shape));
  }
  // A vector is one channel.
  if (shape.size() < 2 && scheme.granularity == Granularity::per_channel())
    scheme.granularity = Granularity::per_tensor();
  return scheme;
}

TensorFileOutput::TensorFileOutput(const Recipe& recipe)
    : recipe_(recipe), scheme_(recipe.scheme.empty() ? "int8" : lower_case(recipe.scheme)) {
  Scheme parsed = parse_scheme(scheme_);
  if (recipe.granularity) {
    parsed.granularity = *recipe.granularity;
    parsed.validate();
    if (has_free_granularity(codec_of(parsed.dtype))) scheme_ += "," + parsed.granularity.name();
  }
  for (const Overrides::Rule& rule : recipe.overrides.rules()) {
    if (!means_keep(rule.scheme)) parse_scheme(rule.scheme);
  }
}

TensorFile TensorFileOutput::open(const Context& context) const {
  TensorFile file = read_tensor_file(resolve_input(recipe_.input, context));
  refuse_foreign_codes(file);
  return file;
}

PlannedFiles TensorFileOutput::plan(const TensorFile& file) const {
  const Container container = *container_for(recipe_.output);
  const auto is_matrix = [](const StoredTensor& tensor) {
    return holds_weights(tensor) && tensor.meta.shape().size() >= 2;
  };
  // Beside matrices, vectors are norms and biases: small, and quick to do damage.
  std::size_t least_rank = std::ranges::any_of(file.tensors, is_matrix) ? 2 : 1;
  if (codec_of(parse_scheme(scheme_).dtype).kind == CodecKind::Float) least_rank = 0;

  const auto sources = std::make_shared<Sources>(file.tensors);
  PlannedFile result = {recipe_.output, copies_of(*sources, scheme_)};
  std::vector<std::string> quantizable;
  for (std::size_t i = 0; i < sources->size(); ++i) {
    StoredTensor& source = (*sources)[i];
    PlannedTensor& tensor = result.plan.tensors[i];
    std::optional<std::string_view> scheme;
    if (!holds_weights(source)) {
      const bool is_foreign = codec_of(tensor.dtype).kind == CodecKind::Foreign;
      tensor.reason = source.meta.numel() == 0 ? "empty"
                      : is_foreign             ? "not weights"
                                               : "not floats";
      tensor.unchecked = true;
    } else if (const Overrides::Rule* rule = recipe_.overrides.find(source.name)) {
      quantizable.push_back(source.name);
      tensor.reason = fmt::format("override {}", rule->text);
      tensor.unchecked = means_keep(rule->scheme);
      if (!tensor.unchecked) scheme = rule->scheme;
    } else if (source.meta.shape().size() < least_rank) {
      tensor.reason = "fewer than 2 dimensions";
    } else {
      tensor.reason = "the scheme";
      scheme = scheme_;
    }
    if (scheme) {
      plan_converted(source, tensor,
                     tensor_scheme(*scheme, recipe_.granularity, source.meta.shape()));
    } else {
      plan_kept(source, tensor, container);
    }
  }
  result.plan.warnings = recipe_.overrides.warn_of_unused(quantizable);
  warn_of_requantizing(result.plan);
  if (std::ranges::all_of(result.plan.tensors, &PlannedTensor::copied)) {
    result.plan.warnings.emplace_back(
        "no tensor is quantized; --dry-run gives the reason for each");
  }
  lay_out(file, container, true, result);
  return only_file(std::move(result), sources, file);
}

PlannedFiles plan_dequantized(const TensorFile& file, const std::filesystem::path& output) {
  const Container container = *container_for(output);
  const auto sources = std::make_shared<Sources>(file.tensors);
  PlannedFile result = {output, copies_of(*sources, "f32")};
  for (std::size_t i = 0; i < sources->size(); ++i) {
    StoredTensor& source = (*sources)[i];
    PlannedTensor& tensor = result.plan.tensors[i];
    const Codec& codec = codec_of(tensor.dtype);
    tensor.unchecked = true;
    // In GGUF, half floats are among the types that a model is quantized to.
    const bool is_narrowed = file.narrowed.contains(source.name) ||
                             (file.container == Container::Gguf && codec.kind == CodecKind::Float &&
                              codec.block_bytes == 2);
    const bool is_opaque = codec.kind == CodecKind::Foreign && codec.decode == nullptr;
    if ((!codec.is_plain() && !is_opaque) || is_narrowed || source.packed) {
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
  return only_file(std::move(result), sources, file);
}

}  // namespace bitlathe
