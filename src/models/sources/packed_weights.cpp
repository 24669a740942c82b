#include "models/sources/packed_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/stored/decoded.h"
#include "files/stored/stored_params.h"
#include "models/sources/patches.h"

namespace bitlathe {
namespace {

/// These say how a runtime should round activations or its KV cache, and no weight depends on them.
bool serves_activations(std::string_view name) {
  constexpr std::string_view kNames[] = {
      "input_scale",      "input_zero_point", "input_global_scale",
      "input_scale_ub",   "output_scale",     "output_zero_point",
      "activation_scale", "qscale_act",       "kv_scale",
      "prob_scale",       "q_scale",          "k_scale",
      "v_scale",          "q_zero_point",     "k_zero_point",
      "v_zero_point"};
  const std::string_view last = name.substr(name.rfind('.') + 1);
  // ModelOpt's offsets for the cache. Elsewhere, as in VideoMAE, these names are trained biases.
  if (name.ends_with("k_proj.k_bias") || name.ends_with("v_proj.v_bias")) return true;
  // Fused experts put the weight's name in front.
  return std::ranges::count(kNames, last) != 0 || last.ends_with("_proj_activation_scale") ||
         last.ends_with("_proj_input_scale");
}

bool is_fp8(DType dtype) {
  return dtype == DType::Fp8E4M3 || dtype == DType::Fp8E5M2 || dtype == DType::F8_E4M3FNUZ ||
         dtype == DType::F8_E5M2FNUZ;
}

bool is_exponent(DType dtype) { return dtype == DType::U8 || dtype == DType::F8_E8M0; }

std::string without_ending(std::string_view name, std::string_view ending) {
  return std::string(name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : name);
}

template <class Test>
bool any_value(const StoredTensor& tensor, Test test) {
  constexpr std::size_t kStep = std::size_t{1} << 16;
  const StoredTensor values = as_f32(tensor);
  for (std::size_t first = 0; first < values.meta.numel(); first += kStep) {
    const std::size_t count = std::min(kStep, values.meta.numel() - first);
    if (std::ranges::any_of(floats_of(values, first, count), test)) return true;
  }
  return false;
}

/// Finds the tensors that belong to each weight, and checks that they fit it.
class WeightUnpacker {
 public:
  WeightUnpacker(const SourceFormat& format, std::vector<StoredTensor> tensors) : format_(format) {
    for (StoredTensor& tensor : tensors) {
      if (serves_activations(tensor.name)) {
        activation_scales_.emplace(tensor.name, tensor);
        continue;
      }
      names_.push_back(tensor.name);
      left_.emplace(names_.back(), std::move(tensor));
    }
  }

  std::vector<StoredTensor> unpack(std::vector<std::string>& warnings) {
    std::vector<StoredTensor> tensors;
    for (const std::string& name : names_) {
      const auto found = left_.find(name);
      if (found == left_.end()) continue;
      if (auto weight = unpack_one(found->second)) tensors.push_back(std::move(*weight));
    }
    for (auto& [name, tensor] : left_) tensors.push_back(std::move(tensor));
    if (!kinds_.empty()) {
      warnings.push_back(
          fmt::format("the checkpoint is already quantized ({}), and quantizing it twice adds up "
                      "both errors; start from its BF16 original if there is one",
                      fmt::join(kinds_, ", ")));
    }
    if (found_uncompressed_) {
      warnings.emplace_back(
          "the checkpoint has scales for weights that are still floats; the floats are used");
    }
    return tensors;
  }

 private:
  using enum SourceFormat::Method;

  std::optional<StoredTensor> take(const std::string& name) {
    auto found = left_.extract(name);
    if (found.empty()) return std::nullopt;
    taken_bytes_ += found.mapped().meta.byte_size();
    return std::move(found.mapped());
  }

  StoredTensor take_needed(const std::string& name) {
    std::optional<StoredTensor> tensor = take(name);
    if (!tensor) {
      fail(ErrorCode::BadFile,
           "the checkpoint has no \"{}\", which {} calls for; download all of its files again",
           name, format_.file.string());
    }
    return std::move(*tensor);
  }

  [[noreturn]] void refuse_unfit(const StoredTensor& part, const StoredTensor& codes) const {
    fail(ErrorCode::ShapeMismatch,
         "\"{}\" ({} {}) does not fit \"{}\" ({} {}) in any one way that {} describes; weights and "
         "config must be those of one model",
         part.name, dtype_name(part.meta.dtype()), part.meta.shape(), codes.name,
         dtype_name(codes.meta.dtype()), codes.meta.shape(), format_.file.string());
  }

  /// Empty unless `candidate` holds a weight's codes.
  std::optional<StoredTensor> unpack_one(const StoredTensor& candidate) {
    if (candidate.meta.shape().size() < 2 || candidate.meta.numel() == 0) return std::nullopt;
    const std::string name = candidate.name;
    if (format_.method == Mxfp4) {
      return name.ends_with("_blocks") ? std::optional(repack(take_needed(name))) : std::nullopt;
    }
    const std::string weight = without_ending(name, "_packed");
    if (codec_of(candidate.meta.dtype()).kind == CodecKind::Float) {
      if (format_.may_be_uncompressed) drop_unapplied_scales(weight);
      return std::nullopt;
    }
    taken_bytes_ = 0;
    std::optional<StoredTensor> scales = take_scales(weight);
    if (!scales) return std::nullopt;
    const ScaledWeight described = describe(weight, take_needed(name), *scales);
    StoredTensor values = dequantized(described);
    values.name = weight;
    values.packed = std::make_shared<PackedForm>(
        nearest_type(described),
        static_cast<double>(taken_bytes_) / static_cast<double>(values.meta.numel()),
        input_rule(weight, described));
    refuse_unknown_parts(weight);
    return values;
  }

  static DType nearest_type(const ScaledWeight& weight) {
    if (weight.code_type == DType::Fp4E2M1)
      return weight.global_scale ? DType::NVFP4 : DType::MXFP4;
    if (is_fp8(weight.code_type)) return weight.code_type;
    return weight.fields.bits <= 4 ? DType::QInt4 : DType::QInt8;
  }

  [[nodiscard]] std::optional<ScaleRule> input_rule(const std::string& name,
                                                    const ScaledWeight& weight) const {
    const bool packs_words = weight.code_type == DType::QUInt8;
    const bool is_float = !packs_words && weight.code_type != DType::QInt8;
    const bool in_blocks =
        weight.block.rows > 1 &&
        std::ranges::count(format_.blocks, weight.block.columns, &ScaleBlock::columns) != 0;
    const auto inputs = std::ranges::find_if(format_.inputs, [&](const SourceFormat::Inputs& it) {
      return it.has_float_weights == is_float && it.packs_words == packs_words &&
             (it.weight_bits == weight.fields.bits || weight.code_type == DType::QInt8) &&
             it.in_blocks == in_blocks;
    });
    if (inputs == format_.inputs.end()) return std::nullopt;
    ScaleRule rule = inputs->rule;
    if (!inputs->is_static) return rule;
    const bool has_divisor = rule.scheme.dtype == DType::NVFP4;
    const auto stored = activation_scales_.find(
        without_ending(name, "weight") + (has_divisor ? "input_global_scale" : "input_scale"));
    if (stored == activation_scales_.end() || stored->second.meta.numel() != 1) return std::nullopt;
    const float scale = floats_of(as_f32(stored->second), 0, 1).front();
    const float top = rule.scheme.dtype == DType::QInt8 ? 127.5F : 448;
    rule.largest = has_divisor ? top * 6 / scale : top * scale;
    return std::isfinite(rule.largest) && rule.largest > 0 ? std::optional(rule) : std::nullopt;
  }

  void drop_unapplied_scales(const std::string& weight) {
    for (const char* part : {"_scale", "_zero_point", "_global_scale", "_g_idx"}) {
      if (take(weight + part)) found_uncompressed_ = true;
    }
  }

  std::optional<StoredTensor> take_scales(const std::string& weight) {
    const std::string module = without_ending(weight, ".weight");
    for (const std::string& name :
         {weight + "_scale_inv", weight + "_scale", weight + "_weight_scale", module + ".scale",
          module + ".qscale_weight"}) {
      if (auto scales = take(name)) return scales;
    }
    return std::nullopt;
  }

  /// Such as ModelOpt's pre_quant_scale, without which the weight would be another.
  void refuse_unknown_parts(const std::string& weight) const {
    const bool is_fused = !weight.ends_with(".weight");
    const std::string start = is_fused ? weight + "_" : without_ending(weight, "weight");
    for (auto part = left_.lower_bound(start);
         part != left_.end() && part->first.starts_with(start); ++part) {
      if (part->first == start + "bias") continue;
      fail(ErrorCode::Unsupported,
           "bitlathe does not know how \"{}\" changes the quantized \"{}\"; start from the F32, "
           "F16 or BF16 checkpoint",
           part->first, weight);
    }
  }

  StoredTensor repack(StoredTensor blocks) {
    const std::string stem = without_ending(blocks.name, "_blocks");
    StoredTensor exponents = take_needed(stem + "_scales");
    Shape shape = exponents.meta.shape();
    shape.push_back(16);
    if (blocks.meta.dtype() != DType::U8 || !is_exponent(exponents.meta.dtype()) ||
        blocks.meta.shape() != shape) {
      refuse_unfit(exponents, blocks);
    }
    // Some versions of transformers save NAME_blocks_blocks and NAME_blocks_scales.
    blocks.name = without_ending(stem, "_blocks") + ".weight";
    return as_gguf_mxfp4(std::move(blocks), std::move(exponents));
  }

  ScaledWeight describe(const std::string& name, const StoredTensor& codes,
                        const StoredTensor& scales) {
    const DType dtype = codes.meta.dtype();
    const bool has_integers = !format_.integers.empty();
    ScaledWeight weight = {.shape = codes.meta.shape(), .codes = codes, .code_type = dtype};
    if (is_fp8(dtype)) {
      kinds_.insert("fp8");
      set_scales(weight, scales, format_.blocks);
    } else if (has_integers && (dtype == DType::I32 || dtype == DType::I8)) {
      describe_integers(name, scales, weight);
      return weight;
    } else if (dtype == DType::U8 || dtype == DType::F4 ||
               (dtype == DType::I8 && format_.method == Fp8)) {
      describe_fp4(name, scales, weight);
    } else {
      refuse_unfit(scales, codes);
    }
    // Some versions of compressed-tensors save zeros.
    const std::optional<StoredTensor> zero_points = take(name + "_zero_point");
    if (zero_points && any_value(*zero_points, [](float value) { return value != 0; })) {
      refuse_unfit(*zero_points, codes);
    }
    return weight;
  }

  void describe_fp4(const std::string& name, const StoredTensor& scales, ScaledWeight& weight) {
    const bool is_mxfp4 = is_exponent(scales.meta.dtype());
    kinds_.insert(is_mxfp4 ? "MXFP4" : "NVFP4");
    if (weight.code_type != DType::F4) weight.shape.back() *= 2;
    weight.code_type = DType::Fp4E2M1;
    weight.fields = {4};
    const ScaleBlock group = {1, std::min<std::size_t>(is_mxfp4 ? 32 : 16, weight.shape.back())};
    set_scales(weight, scales, {group});
    if (weight.block != group) refuse_unfit(scales, weight.codes);
    if (is_mxfp4) return;

    weight.global_scale_divides = format_.method == CompressedTensors;
    const StoredTensor global =
        take_needed(weight.global_scale_divides ? name + "_global_scale" : scales.name + "_2");
    if (codec_of(global.meta.dtype()).kind != CodecKind::Float ||
        (global.meta.numel() != 1 && global.meta.numel() != MatrixStack(weight.shape).matrices)) {
      refuse_unfit(global, weight.codes);
    }
    weight.global_scale = as_f32(global);
  }

  void describe_integers(const std::string& name, const StoredTensor& scales,
                         ScaledWeight& weight) {
    const bool is_packed = weight.code_type == DType::I32;
    // Packed codes are stored with half their range added.
    weight.code_type = is_packed ? DType::QUInt8 : DType::QInt8;
    if (is_packed) {
      const StoredTensor sizes = take_needed(name + "_shape");
      weight.shape = read_shape(sizes, weight.codes);
      weight.fields = fields_of(weight, sizes);
      weight.zero_offset = 1 << (weight.fields.bits - 1);
    }
    kinds_.insert(is_packed ? fmt::format("int{}", weight.fields.bits) : "integers");
    set_scales(weight, scales, format_.blocks);

    const bool may_be_symmetric = std::ranges::any_of(format_.integers, [&](auto scheme) {
      return scheme.symmetric && (!is_packed || scheme.bits == weight.fields.bits);
    });
    const std::string zeros_name = name + "_zero_point";
    if (!may_be_symmetric || left_.contains(zeros_name)) {
      set_zero_points(weight, take_needed(zeros_name));
    }
    if (const std::optional<StoredTensor> groups = take(name + "_g_idx")) {
      if (codec_of(groups->meta.dtype()).kind != CodecKind::Integer ||
          groups->meta.shape() != Shape{weight.shape.back()}) {
        refuse_unfit(*groups, weight.codes);
      }
      // It starts out as -1, and stays so if the columns were not reordered.
      if (!any_value(*groups, [](float group) { return group == -1; })) {
        weight.column_blocks = as_f32(*groups);
      }
    }
  }

  [[nodiscard]] Shape read_shape(const StoredTensor& sizes, const StoredTensor& words) const {
    // Floats count exactly up to here.
    constexpr float kLargest = 1 << 24;
    Shape shape = words.meta.shape();
    if (codec_of(sizes.meta.dtype()).kind != CodecKind::Integer ||
        sizes.meta.numel() != shape.size()) {
      refuse_unfit(sizes, words);
    }
    const std::vector<float> claimed = floats_of(as_f32(sizes), 0, shape.size());
    shape.back() = static_cast<std::size_t>(std::clamp(claimed.back(), 1.0F, kLargest));
    const auto as_float = [](std::size_t size) { return static_cast<float>(size); };
    if (!std::ranges::equal(claimed, shape, {}, {}, as_float)) refuse_unfit(sizes, words);
    return shape;
  }

  /// The layout that the config's version suggests is tried first.
  [[nodiscard]] CodeFields fields_of(const ScaledWeight& weight, const StoredTensor& sizes) const {
    for (const bool pads_words : {format_.pads_words, !format_.pads_words}) {
      std::set<int> widths;
      for (const SourceFormat::Integers scheme : format_.integers) {
        const std::size_t words =
            CodeFields{scheme.bits, pads_words}.words_for(weight.shape.back());
        if (words == weight.codes.meta.row_length()) widths.insert(scheme.bits);
      }
      if (widths.size() > 1) break;
      if (!widths.empty()) return {*widths.begin(), pads_words && 32 % *widths.begin() != 0};
    }
    refuse_unfit(sizes, weight.codes);
  }

  void set_zero_points(ScaledWeight& weight, const StoredTensor& stored) const {
    const Shape& shape = weight.scales.meta.shape();
    if (stored.meta.dtype() == DType::I8 && stored.meta.numel() == weight.scales.meta.numel()) {
      weight.zero_points = as_f32(stored);
      return;
    }
    const MatrixStack words(stored.meta.shape());
    if (stored.meta.dtype() != DType::I32 || weight.code_type != DType::QUInt8 ||
        Shape{words.matrices, words.rows, words.columns} !=
            Shape{shape[0], weight.fields.words_for(shape[1]), shape[2]}) {
      refuse_unfit(stored, weight.codes);
    }
    weight.zero_points = unpacked_down_columns(stored, shape, weight.fields);
    weight.zero_offset = 0;
  }

  /// [matrices, rows, columns] of scales, or nothing.
  static Shape scale_grid(const Shape& weight, const Shape& scales) {
    const MatrixStack stack(weight);
    const MatrixStack grid(scales);
    if (saturating_product(scales) == 1) return {1, 1, 1};
    if (scales == Shape{weight[0]} && weight.size() == 2) return {1, stack.rows, 1};
    if (scales == Shape{stack.matrices}) return {stack.matrices, 1, 1};
    // ModelOpt gives each block an axis of its own.
    if (weight.size() == 2 && scales.size() == 4 && scales[1] == 1 && scales[3] == 1) {
      return {1, scales[0], scales[2]};
    }
    if (scales.size() != weight.size() || grid.matrices != stack.matrices) return {};
    return {grid.matrices, grid.rows, grid.columns};
  }

  void set_scales(ScaledWeight& weight, const StoredTensor& stored,
                  std::vector<ScaleBlock> blocks) const {
    const MatrixStack stack(weight.shape);
    const Shape grid = scale_grid(weight.shape, stored.meta.shape());
    const DType dtype = stored.meta.dtype();
    const bool holds_scales =
        is_exponent(dtype) || is_fp8(dtype) || codec_of(dtype).kind == CodecKind::Float;
    if (grid.empty() || !holds_scales) refuse_unfit(stored, weight.codes);

    // A scale for the whole matrix, or for each row or column, needs no word in the config. The
    // size of other blocks does: two blocks over 192 rows are of 128 and 64, not of 96.
    blocks.insert(blocks.end(), {{stack.rows, stack.columns}, {1, stack.columns}, {stack.rows, 1}});
    std::optional<ScaleBlock> found;
    for (ScaleBlock block : blocks) {
      block = {std::min(block.rows, stack.rows), std::min(block.columns, stack.columns)};
      if (divide_up(stack.rows, block.rows) != grid[1] ||
          divide_up(stack.columns, block.columns) != grid[2]) {
        continue;
      }
      if (found && *found != block) refuse_unfit(stored, weight.codes);
      found = block;
    }
    if (!found) refuse_unfit(stored, weight.codes);
    weight.block = *found;
    weight.scales = stored;
    weight.scales.meta = TensorMeta::from_shape(grid, is_exponent(dtype) ? DType::F8_E8M0 : dtype);
    weight.scales = as_f32(std::move(weight.scales));
  }

  const SourceFormat& format_;
  std::vector<std::string> names_;
  std::map<std::string, StoredTensor> left_;
  std::map<std::string, StoredTensor> activation_scales_;
  /// Of the weight at hand.
  std::size_t taken_bytes_ = 0;
  /// For the warning.
  std::set<std::string> kinds_;
  bool found_uncompressed_ = false;
};

}  // namespace

void unpack_weights(const SourceFormat& format, std::vector<StoredTensor>& tensors,
                    std::vector<std::string>& warnings) {
  tensors = WeightUnpacker(format, std::move(tensors)).unpack(warnings);
}

}  // namespace bitlathe
