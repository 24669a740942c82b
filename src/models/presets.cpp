#include "models/presets.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>
#include <utility>

#include "codecs/codec.h"
#include "core/text.h"
#include "models/known_architectures.h"

namespace bitlathe {
namespace {

using enum DType;

// clang-format off
constexpr auto kPresets = std::to_array<Preset>({
    {"q1_0",   40, Q1_0,   "signs alone, for models that were trained so"},
    {"iq1_s",  24, IQ1_S,  "1.6 bits on a lattice, for the largest models; needs an imatrix", true},
    {"iq1_m",  31, IQ1_M,  "1.8 bits on a lattice, for the largest models; needs an imatrix", true},
    {"tq1_0",  36, TQ1_0,  "three levels in 1.7 bits, for models that were trained so"},
    {"iq2_xxs", 19, IQ2_XXS, "2.1 bits on a lattice; needs an imatrix", true},
    {"tq2_0",  37, TQ2_0,  "three levels in 2.1 bits, for models that were trained so"},
    {"q2_0",   41, Q2_0,   "four levels in blocks of 64, for models that were trained so"},
    {"iq2_xs", 20, IQ2_XS, "2.3 bits on a lattice; needs an imatrix", true},
    {"iq2_s",  28, IQ2_XS, "2.3 bits on a lattice, with 3 where it matters most; needs an imatrix", true},
    {"iq2_m",  29, IQ2_S,  "2.6 bits on a lattice, with 3 where it matters most; needs an imatrix", true},
    {"q2_k_s", 21, Q2_K,   "2 bits throughout; needs an imatrix", true},
    {"q2_k",   10, Q2_K,   "2 bits, with 3 or 4 where it matters most"},
    {"iq3_xxs", 23, IQ3_XXS, "3 bits on a lattice, the smallest; needs an imatrix", true},
    {"iq3_xs", 22, IQ3_S,  "3 bits on a lattice, fewer in the middle; needs an imatrix", true},
    {"iq3_s",  26, IQ3_S,  "3 bits on a lattice; better than q3_k_s at its size"},
    {"iq3_m",  27, IQ3_S,  "3 bits on a lattice, with 4 where it matters most"},
    {"q3_k_s", 11, Q3_K,   "3 bits throughout"},
    {"q3_k_m", 12, Q3_K,   "3 bits, with 4 or 5 where it matters most"},
    {"q3_k_l", 13, Q3_K,   "3 bits, with 5 where it matters most"},
    {"iq4_xs", 30, IQ4_XS, "4 bits on an uneven grid; the smallest at 4 bits"},
    {"iq4_nl", 25, IQ4_NL, "4 bits on an uneven grid, in blocks of 32"},
    {"mxfp4_moe", 38, GgufMxfp4, "4-bit floats for experts, and 8 bits for the rest"},
    {"q4_0",    2, Q4_0,   "4 bits in blocks of 32; quick to run everywhere"},
    {"q4_k_s", 14, Q4_K,   "4 bits, with 5 in the first layers"},
    {"q4_k_m", 15, Q4_K,   "4 bits, with 6 where it matters most; the usual choice"},
    {"q4_1",    3, Q4_1,   "4 bits in blocks of 32, with an offset"},
    {"q5_0",    8, Q5_0,   "5 bits in blocks of 32"},
    {"q5_k_s", 16, Q5_K,   "5 bits throughout"},
    {"q5_k_m", 17, Q5_K,   "5 bits, with 6 where it matters most"},
    {"q5_1",    9, Q5_1,   "5 bits in blocks of 32, with an offset"},
    {"q6_k",   18, Q6_K,   "6 bits; very close to the original"},
    {"q8_0",    7, Q8_0,   "8 bits; all but lossless"},
    {"f16",     1, F16,    "half-precision floats"},
    {"bf16",   32, BF16,   "bfloat16 floats"},
    {"f32",     0, F32,    "single-precision floats"},
});
// clang-format on

/// What rules may ask about a tensor. A rule needs all of its bits.
enum Trait : std::uint32_t {
  Always = 0,
  // Of the model and the run.
  Falcon = 1U << 0,
  EightExperts = 1U << 1,
  Size70B = 1U << 2,
  SharedHeads = 1U << 3,  ///< Four or more query heads to each key and value head.
  WithImatrix = 1U << 4,
  NoImatrix = 1U << 5,
  // Of the tensor, and its place among those of its role.
  Misfit = 1U << 6,  ///< Its rows are not whole blocks of the preset's base type.
  FirstTwo = 1U << 7,
  FirstFour = 1U << 8,
  FirstSixteenth = 1U << 9,
  FirstEighth = 1U << 10,
  Favoured = 1U << 11,  ///< The first and last eighths, and every third layer between.
  Middle = 1U << 12,    ///< Neither the first nor the last eighth.
  ExpertStack = 1U << 13,
  /// Among the first (layers / 8) of its role, of which a layer with experts may have several.
  CountedEarly = 1U << 14,
  // Of the model.
  ManyExperts = 1U << 15,  ///< Four or more.
};

struct PresetRule {
  /// Empty for every role.
  std::optional<Role> role;
  /// Names with spaces between; empty for every block preset.
  std::string_view presets;
  std::uint32_t needs;
  /// Empty keeps the preset's base type.
  std::optional<DType> dtype;
  std::string_view reason;
};

using enum Role;
constexpr std::optional<DType> kBase;
constexpr std::optional<Role> kAny;
constexpr std::string_view kLowLattices = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq2_m";

// The first rule that matches decides.
// clang-format off
constexpr auto kRules = std::to_array<PresetRule>({
    {Output, "",        Falcon, Q8_0,  "output layer of a Falcon model"},
    {Output, "",        Misfit, Q8_0,  "output layer"},
    {Output, "mxfp4_moe", Always, Q8_0, "output layer"},
    {Output, kLowLattices, Always, Q5_K, "output layer"},
    {Output, "q8_0",    Always, kBase, "output layer"},
    {Output, "iq3_xxs", Always, Q5_K,  "output layer"},
    {Output, "",        Always, Q6_K,  "output layer"},

    {Embedding, "iq1_s iq1_m iq2_xxs iq2_xs", Always, Q2_K,  "token embeddings"},
    {Embedding, "iq2_s iq2_m iq3_xxs",        Always, IQ3_S, "token embeddings"},
    {Embedding, "tq1_0 tq2_0 q2_0",           Always, Q4_K,  "token embeddings"},
    {Delicate,  "",                           Always, Q8_0,  "small, and worth 8 bits"},

    {kAny, "mxfp4_moe", ExpertStack, kBase, "experts"},
    {kAny, "mxfp4_moe", Always,      Q8_0,  "not an expert"},

    {Value,           kLowLattices,  SharedHeads,  Q4_K,    "attention values that heads share"},
    {Value,           kLowLattices,  ManyExperts,  Q4_K,    "attention values of a model with experts"},
    {Value,           "iq2_s iq2_m", Always,       IQ3_S,   "attention values"},
    {Value,           kLowLattices,  Always,       Q2_K,    "attention values"},
    {Key,             kLowLattices,  EightExperts, Q4_K,    "attention of an 8-expert model"},
    {AttentionOutput, kLowLattices,  EightExperts, Q5_K,    "attention of an 8-expert model"},
    {AttentionOutput, "iq1_s iq1_m", Always,       IQ2_XXS, "attention output"},
    {AttentionOutput, "iq2_s iq2_m", Always,       IQ3_S,   "attention output"},
    {Down,            "iq2_s iq2_m", CountedEarly, IQ3_S,   "down projection of an early layer"},
    {Down,            kLowLattices,  CountedEarly, Q2_K,    "down projection of an early layer"},

    {Value, "",                                       EightExperts,          Q8_0, "attention of an 8-expert model"},
    {Value, "q4_k_m q5_k_m",                          Favoured,              Q6_K, "attention values of a favoured layer"},
    {Value, "q2_k q3_k_s q3_k_m q4_k_s q4_k_m iq3_m", Size70B,               Q5_K, "attention values of a 70B model"},
    {Value, "q2_k_s iq3_xxs iq3_xs iq3_s",            Size70B | SharedHeads, Q5_K, "attention values of a 70B model"},
    {Value, "q2_k q2_k_s iq3_xxs iq3_xs iq3_s",       SharedHeads,           Q4_K, "attention values that heads share"},
    {Value, "iq4_nl iq4_xs",                          SharedHeads,           Q5_K, "attention values that heads share"},
    {Value, "q3_k_m",                                 FirstTwo,              Q5_K, "attention values of an early layer"},
    {Value, "q4_k_s",                                 FirstFour,             Q5_K, "attention values of an early layer"},
    {Value, "q2_k",                                   Always,                Q3_K, "attention values"},
    {Value, "q3_k_m iq3_m",                           Always,                Q4_K, "attention values"},
    {Value, "q3_k_l",                                 Always,                Q5_K, "attention values"},

    {Key,   "",        EightExperts, Q8_0,    "attention of an 8-expert model"},
    {Key,   "iq3_xxs", Always,       IQ2_S,   "attention keys"},
    {Key,   "iq3_xs",  Always,       IQ3_XXS, "attention keys"},
    {Query, "iq3_xxs", Always,       IQ2_S,   "attention queries"},
    {Query, "iq3_xs",  Always,       IQ3_XXS, "attention queries"},

    {Gate, "iq3_xs", Middle, IQ3_XXS, "gate projection of a middle layer"},
    {Up,   "iq3_xs", Middle, IQ3_XXS, "up projection of a middle layer"},

    {AttentionOutput, "q3_k_l", Falcon,       Q4_K,  "attention output of a Falcon model"},
    {AttentionOutput, "",       Falcon,       kBase, "attention output of a Falcon model"},
    {AttentionOutput, "q2_k q3_k_s q3_k_m q4_k_s q4_k_m iq3_xxs iq3_xs iq3_s iq3_m iq4_nl iq4_xs",
                                EightExperts, Q5_K,  "attention of an 8-expert model"},
    {AttentionOutput, "",       EightExperts, kBase, "attention of an 8-expert model"},
    {AttentionOutput, "q2_k",   Always,       Q3_K,  "attention output"},
    {AttentionOutput, "iq3_xxs", Always,      IQ3_S, "attention output"},
    {AttentionOutput, "q3_k_m iq3_m", Always, Q4_K,  "attention output"},
    {AttentionOutput, "q3_k_l", Always,       Q5_K,  "attention output"},

    {Down, "q3_k_m",               FirstSixteenth,            Q5_K,  "down projection of an early layer"},
    {Down, "q4_k_m",               Falcon | FirstSixteenth,   Q6_K,  "down projection of an early layer"},
    {Down, "q4_k_m",               Falcon | Favoured,         Q5_K,  "down projection of a favoured layer"},
    {Down, "q3_k_m",               Falcon | Favoured,         Q4_K,  "down projection of a favoured layer"},
    {Down, "q3_k_l",               Falcon,                    Q4_K,  "down projection of a Falcon model"},
    {Down, "q3_k_m q4_k_s q4_k_m", Falcon,                    kBase, "down projection of a Falcon model"},
    {Down, "q4_k_m q5_k_m",        Favoured,                  Q6_K,  "down projection of a favoured layer"},
    {Down, "iq3_m",                EightExperts | Favoured,   Q4_K,  "down projection of a favoured layer"},
    {Down, "q2_k_s iq3_m",         FirstEighth,               Q4_K,  "down projection of an early layer"},
    {Down, "q4_k_s",               FirstEighth,               Q5_K,  "down projection of an early layer"},
    {Down, "iq4_nl iq4_xs",        FirstEighth | NoImatrix,   Q5_K,  "down projection of an early layer"},
    {Down, "q4_0",                 FirstEighth | WithImatrix, Q4_1,  "down projection of an early layer"},
    {Down, "q5_0",                 FirstEighth | WithImatrix, Q5_1,  "down projection of an early layer"},
    {Down, "q2_k",                 Always,                    Q3_K,  "down projection"},
    {Down, "q3_k_m",               Always,                    Q4_K,  "down projection"},
    {Down, "q3_k_l",               Always,                    Q5_K,  "down projection"},
});

/// For rows that are not whole blocks of 64, 128 or 256.
constexpr auto kSubstitutes = std::to_array<std::pair<DType, DType>>({
    {Q2_K, Q4_0}, {Q3_K, Q4_0}, {Q4_K, Q5_0}, {Q5_K, Q5_1}, {Q6_K, Q8_0},
    {IQ2_S, IQ4_NL}, {IQ3_XXS, IQ4_NL}, {IQ3_S, IQ4_NL}, {IQ4_XS, IQ4_NL},
    {IQ1_S, IQ4_NL}, {IQ1_M, IQ4_NL}, {IQ2_XXS, IQ4_NL}, {IQ2_XS, IQ4_NL},
    {Q1_0, Q4_0}, {Q2_0, Q4_0}, {TQ1_0, Q4_0}, {TQ2_0, Q4_0},
});
// clang-format on

/// Why a tensor is never quantized; empty if it may be.
std::string_view reason_to_keep(const StoredTensor& tensor, Role role) {
  if (tensor.meta.numel() <= tensor.meta.row_length()) return "not a matrix";
  if (role == NotAWeight || codec_of(tensor.meta.dtype()).kind == CodecKind::Integer)
    return "not a weight";
  return role == Sensitive ? "small and sensitive" : "";
}

constexpr std::uint32_t when(bool condition, Trait trait) { return condition ? trait : Always; }

std::uint32_t traits_of_place(std::int64_t i, std::int64_t count) {
  const bool favoured = i < count / 8 || i >= 7 * count / 8 || (i - count / 8) % 3 == 2;
  return when(i < 2, FirstTwo) | when(i < 4, FirstFour) | when(i < count / 16, FirstSixteenth) |
         when(i < count / 8, FirstEighth) | when(favoured, Favoured) |
         when(i >= count / 8 && i < 7 * count / 8, Middle);
}

struct ModelFacts {
  std::int64_t layers = 0;
  std::int64_t experts = 0;
  std::uint32_t traits = 0;
};

ModelFacts facts_of(const GgufMetadata& metadata) {
  const std::string architecture = metadata.text("general.architecture").value_or("");
  // Head counts may be given for each layer; the first stands for all.
  const auto number = [&](const char* key, std::int64_t otherwise) {
    const auto value = metadata.first_integer(architecture + key).value_or(otherwise);
    return std::clamp<std::int64_t>(value, 0, INT32_MAX);
  };
  const std::int64_t layers = number(".block_count", 0);
  const std::int64_t experts = number(".expert_count", 0);
  const std::int64_t heads = number(".attention.head_count", 0);
  const std::int64_t kv_heads = number(".attention.head_count_kv", heads);
  // llama.cpp tells a model's size from its layers. An 80-layer Llama without shared heads is 65B.
  const bool is_70b =
      (layers == 80 && lists_word("llama llama-embed", architecture) && heads != kv_heads) ||
      (layers == 80 && lists_word("qwen2 deci olmo", architecture)) ||
      (layers == 68 && architecture == "jais2");
  return {layers, experts,
          when(architecture == "falcon", Falcon) | when(experts == 8, EightExperts) |
              when(experts >= 4, ManyExperts) | when(is_70b, Size70B) |
              when(kv_heads > 0 && heads / kv_heads >= 4, SharedHeads)};
}

PresetChoice choose(const Preset& preset, Role role, std::uint32_t traits) {
  if (codec_of(preset.base).kind == CodecKind::Block) {
    for (const PresetRule& rule : kRules) {
      if (rule.role.value_or(role) == role && (rule.needs & ~traits) == 0 &&
          (rule.presets.empty() || lists_word(rule.presets, preset.name))) {
        return {rule.dtype.value_or(preset.base), rule.reason};
      }
    }
  }
  return {preset.base, "the preset's main type"};
}

/// Where we depart from llama-quantize, for a tensor that no preset would improve.
std::optional<PresetChoice> choice_to_leave(const StoredTensor& tensor, Role role,
                                            const PresetUse& use) {
  const DType stored = tensor.meta.dtype();
  // Models are trained for this type, and its levels lie on no other type's grid.
  if (stored == GgufMxfp4 && use.copies_mxfp4)
    return PresetChoice{stored, "already MXFP4, and copied bit for bit"};
  // Such short or odd rows are usually no matrix product's, and other operators may need f32.
  if (stored == F32 && role == Other && tensor.meta.row_length() % block_values(Q8_0) != 0)
    return PresetChoice{stored, "fits no block, and llama.cpp may need it as f32"};
  return std::nullopt;
}

}  // namespace

std::span<const Preset> all_presets() { return kPresets; }

const Preset* find_preset(std::string_view name) {
  std::string wanted = lower_case(name);
  if (wanted == "q3_k" || wanted == "q4_k" || wanted == "q5_k") wanted += "_m";
  const auto* const preset = std::ranges::find(kPresets, wanted, &Preset::name);
  return preset == kPresets.end() ? nullptr : preset;
}

std::vector<PresetChoice> apply_preset(const Preset& preset, const GgufModel& model,
                                       const PresetUse& use) {
  const std::vector<StoredTensor>& tensors = model.tensors;
  const ModelFacts facts = facts_of(model.metadata);
  const GgufRoles roles(model);
  const auto is_value = [&](const StoredTensor& tensor) {
    return roles.role(tensor.name) == Value;
  };
  const std::int64_t value_count = std::ranges::count_if(tensors, is_value);

  // Places are counted by layer and then by name, whatever the order in the file.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) {
    return std::pair<int, std::string_view>(GgufRoles::layer(tensors[i].name), tensors[i].name);
  });

  std::vector<PresetChoice> choices(tensors.size());
  std::map<Role, std::int64_t> seen;
  for (const std::size_t i : order) {
    const StoredTensor& tensor = tensors[i];
    const Role role = roles.role(tensor.name);
    choices[i].reason = reason_to_keep(tensor, role);
    if (!choices[i].reason.empty()) continue;
    const std::optional<PresetChoice> left = choice_to_leave(tensor, role, use);
    if (use.pure || (use.is_uncounted && use.is_uncounted(tensor.name))) {
      choices[i] = left.value_or(PresetChoice{preset.base, "the preset's main type"});
      continue;
    }

    std::uint32_t traits =
        facts.traits | (use.has_importance ? WithImatrix : NoImatrix) |
        when(tensor.meta.row_length() % codec_of(preset.base).block_values != 0, Misfit) |
        when(GgufRoles::is_expert_stack(tensor.name), ExpertStack);
    if (role == Value) traits |= traits_of_place(seen[role]++, value_count);
    if (role == Gate || role == Up || role == Down) {
      // A layer with experts may have several of each.
      const std::int64_t count = seen[role]++;
      const std::int64_t place = facts.experts > 1 ? GgufRoles::layer(tensor.name) : count;
      traits |= traits_of_place(place, facts.layers) | when(count < facts.layers / 8, CountedEarly);
    }
    choices[i] = left.value_or(choose(preset, role, traits));
  }
  return choices;
}

bool is_quantizable(const StoredTensor& tensor, const GgufRoles& roles) {
  return reason_to_keep(tensor, roles.role(tensor.name)).empty();
}

void warn_of_unknown_architecture(const Preset& preset, const GgufModel& model,
                                  std::vector<std::string>& warnings) {
  const std::optional<std::string> architecture = model.metadata.text("general.architecture");
  if (!architecture || preset.base == F32 || GgufRoles(model).knows_architecture()) return;
  warnings.push_back(fmt::format(
      "bitlathe does not know the architecture \"{:.100}\", so it chose types by the tensors' "
      "names; if llama.cpp needs one of them as floats, --override 'NAME=keep' copies it",
      *architecture));
}

DType fitting_type(DType wanted, std::size_t row_length) {
  const auto fits = [&](DType dtype) { return row_length % codec_of(dtype).block_values == 0; };
  if (fits(wanted)) return wanted;
  for (const auto& [misfit, substitute] : kSubstitutes) {
    if (misfit == wanted && fits(substitute)) return substitute;
  }
  return F16;
}

}  // namespace bitlathe
