#include "models/compressed_tensors/folder_scheme.h"

#include <algorithm>
#include <array>

#include "codecs/scales.h"
#include "core/fail.h"
#include "core/text.h"
#include "tensor/default_granularity.h"

namespace bitlathe {
namespace {

[[noreturn]] void refuse_scheme(std::string_view text) {
  fail(ErrorCode::InvalidArgument,
       "a compressed-tensors checkpoint cannot hold \"{}\"; it takes int8 or int4 per channel or "
       "group:N, fp8_e4m3 per channel or tensor, the schemes that `bitlathe schemes` lists for a "
       "folder, such as w4a16, and in an override keep",
       text);
}

Granularity by_rows(Granularity granularity) {
  return granularity == Granularity::per_row() ? Granularity::per_channel() : granularity;
}

FolderScheme parse_named(FolderScheme scheme, std::string_view text,
                         std::optional<Granularity> granularity) {
  const std::size_t comma = text.find(',');
  if (comma != std::string_view::npos) granularity = Granularity::parse(text.substr(comma + 1));
  if (!granularity || by_rows(*granularity) == scheme.weights.granularity) return scheme;
  scheme.weights.granularity = by_rows(*granularity);
  if (scheme.packs_words() && suits_kernels(scheme.weights.granularity)) return scheme;
  fail(ErrorCode::InvalidArgument,
       "{} cannot have a scale per {}; w4a16, w4a16_asym and w8a16 take channel, group:32, "
       "group:64 or group:128, and the other schemes have no choice",
       text.substr(0, comma), granularity->name());
}

FolderScheme parse_type(std::string_view text, const std::optional<Granularity>& wanted) {
  if (find_codec(text.substr(0, text.find(','))) == nullptr) refuse_scheme(text);
  Scheme scheme = Scheme::parse(text);
  if (!names_granularity(text))
    scheme.granularity = wanted.value_or(default_granularity(scheme.dtype, WeightUse::Checkpoint));
  const Granularity granularity = scheme.granularity = by_rows(scheme.granularity);
  const bool is_fp8 = scheme.dtype == DType::Fp8E4M3;
  const bool fits = granularity == Granularity::per_channel() ||
                    granularity == (is_fp8 ? Granularity::per_tensor()
                                           : Granularity::per_group(granularity.group_size));
  if (!fits || !(is_fp8 || scheme.dtype == DType::QInt4 || scheme.dtype == DType::QInt8) ||
      scheme != Scheme{.dtype = scheme.dtype, .granularity = granularity})
    refuse_scheme(scheme.name());
  return {scheme};
}

}  // namespace

std::span<const NamedFolderScheme> folder_schemes() {
  using enum FolderScheme::Inputs;
  using enum DType;
  using enum Mapping;
  const Granularity group = Granularity::per_group(128);
  const Granularity channel = Granularity::per_channel();
  // clang-format off
  static const NamedFolderScheme all[] = {
      {"w4a16",       {{QInt4, Symmetric, group}},              "int4 weights in groups of 128"},
      {"w4a16_asym",  {{QInt4, Affine, group}},                 "the same with zero points"},
      {"w8a16",       {{QInt8, Symmetric, group}},              "int8 weights in groups of 128"},
      {"w8a8",        {{QInt8, Symmetric, channel}, Int8},      "int8 weights and activations"},
      {"fp8_dynamic", {{Fp8E4M3, Symmetric, channel}, Fp8},     "FP8 weights and activations"},
      {"fp8_block",   {{Fp8E4M3, Symmetric, group}, Fp8Groups}, "the same in blocks of 128 by 128"},
      {"nvfp4a16",    {{NVFP4}},                                "FP4 weights in groups of 16"},
      {"nvfp4",       {{NVFP4}, Nvfp4},                         "FP4 activations too; needs --calibration"},
      {"mxfp4a16",    {{MXFP4}},                                "FP4 weights in groups of 32"},
  };
  // clang-format on
  return all;
}

const NamedFolderScheme* find_folder_scheme(std::string_view text) {
  const std::string name = lower_case(text.substr(0, text.find(',')));
  const auto found = std::ranges::find(folder_schemes(), name, &NamedFolderScheme::name);
  return found != folder_schemes().end() ? &*found : nullptr;
}

bool suits_kernels(const Granularity& granularity) {
  return granularity == Granularity::per_channel() ||
         std::ranges::any_of(std::array<std::size_t, 3>{32, 64, 128}, [&](std::size_t size) {
           return granularity == Granularity::per_group(size);
         });
}

std::optional<FolderScheme> FolderScheme::parse(std::string_view text,
                                                const std::optional<Granularity>& granularity) {
  const std::string lower = lower_case(text);
  if (lower == "keep") return std::nullopt;
  const NamedFolderScheme* named = find_folder_scheme(lower);
  return named != nullptr ? parse_named(named->scheme, lower, granularity)
                          : parse_type(lower, granularity);
}

std::string FolderScheme::name() const {
  for (const NamedFolderScheme& named : folder_schemes()) {
    if (named.scheme == *this) return std::string(named.name);
    FolderScheme regrouped = named.scheme;
    regrouped.weights.granularity = weights.granularity;
    if (regrouped == *this && packs_words() && suits_kernels(weights.granularity))
      return fmt::format("{},{}", named.name, weights.granularity.name());
  }
  return weights.name();
}

std::string_view FolderScheme::layout() const {
  if (weights.dtype == DType::Fp8E4M3) return "float-quantized";
  if (weights.dtype == DType::NVFP4) return "nvfp4-pack-quantized";
  if (weights.dtype == DType::MXFP4) return "mxfp4-pack-quantized";
  return inputs == Inputs::Int8 ? "int-quantized" : "pack-quantized";
}

ScaleRule FolderScheme::rule(DType model_type) const {
  return {.scheme = weights,
          .scale_type = model_type,
          .uses_lowest_code = scaled_format_of(weights).is_integer() && !has_zero_points(),
          .rows_per_scale = inputs == Inputs::Fp8Groups ? kBlock : 1};
}

}  // namespace bitlathe
