#include "models/roles.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/text.h"
#include "models/known_architectures.h"

namespace bitlathe {
namespace {

constexpr std::string_view kOutputName = "output.weight";

struct RolePart {
  std::string_view part;
  Role role;
  /// The norm before a matrix whose name, within its layer, starts with the part.
  std::string_view norm = {};
};

// clang-format off
/// The first part that a name holds gives its role.
constexpr auto kRoleParts = std::to_array<RolePart>({
    {"attn_qkv.weight",      Role::Value, "attn_norm"},
    {"attn_qkv_gate.weight", Role::Value, "attn_norm"},
    {"attn_kv_b.weight",     Role::Value},
    {"attn_v.weight",        Role::Value, "attn_norm"},
    {"attn_k.weight",        Role::Key,   "attn_norm"},
    {"attn_q.weight",        Role::Query, "attn_norm"},
    {"attn_output.weight",   Role::AttentionOutput},
    {"attn_gate.weight",     Role::Other, "attn_norm"},
    {"ssm_alpha.weight",     Role::Other, "attn_norm"},
    {"ssm_beta",             Role::Other, "attn_norm"},
    {"ffn_up",               Role::Up,    "ffn_norm"},
    {"ffn_gate",             Role::Gate,  "ffn_norm"},
    {"ffn_down",             Role::Down},
    {"attn_q_a.weight",      Role::Other, "attn_norm"},
    {"attn_q_b.weight",      Role::Other, "attn_q_a_norm"},
    {"attn_kv_a_mqa.weight", Role::Other, "attn_norm"},
    {"shortconv.in_proj",    Role::Other, "attn_norm"},
    {"ssm_in.weight",        Role::Other, "attn_norm"},
});

/// These call the norm before the feed-forward post_attention_norm. In others, that is a norm of
/// the attention's output.
constexpr std::string_view kWithoutFfnNorm = "glm4moe gpt-oss qwen35 qwen35moe qwen3next";

/// In these, a norm's result goes to the matrices that kRoleParts gives it, and nowhere else.
constexpr std::string_view kFoldable =
    "deepseek2 gemma3 gemma4 glm4moe gpt-oss gpt2 granite lfm2 llama minimax-m2 mistral3 nemotron_h "
    "nemotron_h_moe phi3 qwen2 qwen3 qwen35 qwen35moe qwen3moe qwen3vl qwen3vlmoe smollm3";
/// Their other matrices.
constexpr std::string_view kOutsideFolds =
    ".attn_output. .ffn_down .attn_k_b. .attn_v_b. .attn_kv_b. .ssm_out. .ssm_conv1d. .ssm_a .ssm_d "
    ".ssm_norm. .shortconv.conv. .shortconv.out_proj. .inp_gate. .proj. .nextn. _exps.bias";

struct SpecialParts {
  /// Names with spaces between, or one of the two words below.
  std::string_view architectures;
  Role role;
  /// With spaces between. A part that starts with ^ must start the name.
  std::string_view parts;
};

constexpr std::string_view kEvery = "every";
constexpr std::string_view kUnknown = "unknown";

/// These come before kRoleParts, and the first row that matches decides.
constexpr auto kSpecialParts = std::to_array<SpecialParts>({
    // Norms, routers and gates, and tables of positions.
    {kEvery, Role::Sensitive,
     "_norm.weight ffn_gate_inp.weight ffn_gate_tid2eid.weight engram_gate.weight altup laurel "
     "per_layer_model_proj indexer.k_proj.weight indexer.q_proj.weight ^position_embd.weight "
     "^token_types.weight attn_rel_b.weight"},
    // A reranker's head, which all of its score passes through.
    {kEvery, Role::Sensitive, "^cls.weight ^cls.output.weight"},
    // Convolutions.
    {kEvery, Role::Sensitive, "ssm_conv1d shortconv.conv.weight conv2d_spatial.weight conv_dw"},
    // RWKV's mixers.
    {kEvery, Role::Sensitive,
     "time_mix_first.weight time_mix_w0.weight time_mix_w1.weight time_mix_w2.weight "
     "time_mix_v0.weight time_mix_v1.weight time_mix_v2.weight time_mix_a0.weight "
     "time_mix_a1.weight time_mix_a2.weight time_mix_g1.weight time_mix_g2.weight "
     "time_mix_decay_w1.weight time_mix_decay_w2.weight time_mix_lerp_fused.weight"},
    // Towers for images and sound.
    {kEvery, Role::Sensitive,
     ".position_embd sam.pos_embd sam.neck. sam.net_ .rel_pos .patch_embd .patch_merger "
     "^a.conv1d. ^a.gen.wav.quant. a.rvq.codebook mm.a.code_embd"},

    {"glm5-next kimi-k31", Role::Sensitive, "indexer.attn_q_b indexer.attn_k indexer.proj"},
    {"glm5-next metis16 xing4_0", Role::Sensitive, "hc_"},
    {"glm5-next", Role::Sensitive,
     "indexer_compressor_gate indexer_compressor_ape ssm_f_a.weight ssm_f_b.weight ssm_g_a.weight "
     "ssm_g_b.weight ssm_beta.weight attn_kv_a_mqa.weight attn_k_b.weight attn_v_b.weight"},
    {"glm5-next", Role::Delicate, "attn_q_a attn_q_b nextn.eh_proj"},
    {"inkling2 inkling2_loop", Role::Sensitive,
     "_conv.weight _clip.weight _res_query.weight attn_rel_bias.weight .loop_"},
    {"limite", Role::Sensitive, "attn_gate.weight attn_ve_gate.weight mudd_"},
    {"metis16", Role::Sensitive, "^depth_mem_ ^cont_ stream_embd attn_pass_lora ffn_exp_embd"},
    {"muse-spark", Role::Delicate, "ffn_latent attn_gate.weight"},
    {"vllm-decision2", Role::Sensitive, "^decision."},
    {"zaya1", Role::Sensitive, "ffn_router_ cca_conv_grp"},
    // The kinds that new architectures keep adding to the rows above.
    {kUnknown, Role::Sensitive, "conv hc_ indexer router"},
});

/// Besides those that end in "_proj" or "_lin".
constexpr auto kLinearModules = std::to_array<std::string_view>({
    "query", "key", "value", "dense", "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "c_attn",
    "c_fc", "fc_in", "fc_out", "fc1", "fc2", "lin1", "lin2", "linear_1", "linear_2", "q", "k", "v",
    "o", "qkv", "Wqkv", "Wi", "Wo", "wi", "wi_0", "wi_1", "wo", "w1", "w2", "w3",
    "in_proj_qkv", "in_proj_z", "kv_a_proj_with_mqa",
});
constexpr auto kTowerWords = std::to_array<std::string_view>({
    "vision", "visual", "audio", "speech", "image", "projector.", "projection.", "connector", "mtp",
});
/// Each is joined with the second of its pair.
constexpr auto kFusedModules = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"k_proj", "q_proj"}, {"v_proj", "q_proj"}, {"key", "query"}, {"value", "query"},
    {"up_proj", "gate_proj"}, {"w3", "w1"}, {"in_proj_z", "in_proj_qkv"}, {"in_proj_a", "in_proj_b"},
    {"kv_a_proj_with_mqa", "q_a_proj"},
});
// clang-format on

bool holds_any_part(std::string_view name, std::string_view parts) {
  return std::ranges::any_of(split(parts, ' '), [&](std::string_view part) {
    return part.starts_with('^') ? name.starts_with(part.substr(1)) : contains(name, part);
  });
}

}  // namespace

LayeredName::LayeredName(std::string_view name) : head(name) {
  for (const std::string_view part : split(name, '.')) {
    if (part.empty() || part.find_first_not_of("0123456789") != std::string_view::npos) continue;
    head = {name.begin(), part.begin()};
    number = part;
    tail = {part.end(), name.end()};
    return;
  }
}

GgufRoles::GgufRoles(const GgufModel& model)
    : architecture_(model.metadata.text("general.architecture").value_or("")),
      knows_architecture_(lists_word(kKnownArchitectures, architecture_)),
      is_tied_(std::ranges::count(model.tensors, kOutputName, &StoredTensor::name) == 0),
      has_gates_(std::ranges::any_of(model.tensors, [](const StoredTensor& tensor) {
        return holds_any_part(tensor.name, ".ffn_gate.weight .ffn_gate_shexp.weight");
      })) {
  for (const StoredTensor& tensor : model.tensors) {
    if (contains(tensor.name, ".nextn."))
      first_prediction_layer_ = std::min(first_prediction_layer_, layer(tensor.name));
  }
}

Role GgufRoles::role(std::string_view name) const {
  if (!name.ends_with("weight")) return Role::NotAWeight;
  for (const SpecialParts& row : kSpecialParts) {
    const bool applies = row.architectures == kEvery ||
                         (knows_architecture_ ? lists_word(row.architectures, architecture_)
                                              : row.architectures == kUnknown);
    if (applies && holds_any_part(name, row.parts)) return row.role;
  }
  if (name == kOutputName) return Role::Output;
  if (is_token_table(name) || name == "per_layer_token_embd.weight")
    return is_tied_ ? Role::Output : Role::Embedding;
  for (const RolePart& row : kRoleParts) {
    if (contains(name, row.part)) return row.role;
  }
  return Role::Other;
}

std::optional<std::string> GgufRoles::norm_before(std::string_view name) const {
  if (name == kOutputName || (is_tied_ && is_token_table(name))) return "output_norm";
  const std::size_t layer_end = layer(name) < 0 ? 0 : name.find('.', 4) + 1;
  // Gemma 4's experts have a norm of their own, beside that of the dense feed-forward.
  if (architecture_ == "gemma4" && contains(name, "_exps.") && role(name) != Role::Down)
    return std::string(name.substr(0, layer_end)).append("pre_ffw_norm_2");
  for (const RolePart& row : kRoleParts) {
    if (row.norm.empty() || !name.substr(layer_end).starts_with(row.part)) continue;
    std::string_view norm = row.norm;
    if (norm == "ffn_norm" && lists_word(kWithoutFfnNorm, architecture_))
      norm = "post_attention_norm";
    // Each of Nemotron-H's layers does one thing and has one norm, but a prediction layer does two.
    if (norm == "ffn_norm" && architecture_.starts_with("nemotron_h"))
      norm = layer(name) < first_prediction_layer_ ? "attn_norm" : "post_attention_norm";
    return std::string(name.substr(0, layer_end)).append(norm);
  }
  return std::nullopt;
}

std::optional<std::string> GgufRoles::maker_of_inputs(std::string_view name) const {
  if (!lists_word(kFoldable, architecture_) || layer(name) < 0 || !name.ends_with(".weight"))
    return std::nullopt;
  const std::string_view part = LayeredName(name).tail;
  const std::string layer_name(name.substr(0, name.size() - part.size()));
  // Gemma 4 normalises its values, and its router reads the residual stream.
  if (architecture_ == "gemma4" &&
      (part == ".attn_output.weight" || part == ".ffn_gate_inp.weight"))
    return std::nullopt;
  if (part == ".attn_output.weight") return layer_name + ".attn_v";
  if (has_gates_ && part == ".ffn_down.weight") return layer_name + ".ffn_up";
  if (has_gates_ && part == ".ffn_down_shexp.weight") return layer_name + ".ffn_up_shexp";
  return norm_before(name);
}

bool GgufRoles::reads_no_fold(std::string_view name) const {
  return holds_any_part(name, kOutsideFolds) ||
         (architecture_ == "gemma4" && contains(name, ".ffn_gate_inp."));
}

int GgufRoles::layer(std::string_view name) {
  const LayeredName parts(name);
  return parts.head == "blk." ? parse_number<int>(parts.number).value_or(-1) : -1;
}

bool GgufRoles::is_token_table(std::string_view name) { return name == "token_embd.weight"; }

bool GgufRoles::is_expert_stack(std::string_view name) {
  return contains(name, "_exps.") || contains(name, "_chexps.");
}

std::optional<std::string_view> module_of_weight(std::string_view name) {
  constexpr std::string_view kEnding = ".weight";
  if (!name.ends_with(kEnding)) return std::nullopt;
  return name.substr(0, name.size() - kEnding.size());
}

ModuleKind module_kind(std::string_view module) {
  const std::vector<std::string_view> parts = split(module, '.');
  const auto has = [&](std::string_view part) { return std::ranges::count(parts, part) != 0; };
  if (parts.size() < 2 || LayeredName(module).number.empty()) return ModuleKind::OutsideLayers;
  const std::string_view name = parts.back();
  if (parts.size() > 3 && parts.end()[-3] == "experts" && parse_number<unsigned>(parts.end()[-2]))
    return ModuleKind::Expert;
  const bool is_state_space =
      has("mamba") || (has("mixer") && holds_any_part(name, "^in_proj ^out_proj ^x_proj ^dt_proj"));
  if (is_state_space || has("router") || has("indexer") || name == "gate" || name == "eh_proj")
    return ModuleKind::Sensitive;
  if (has("experts")) return ModuleKind::Unknown;
  const bool is_linear = name.ends_with("_proj") || name.ends_with("_lin") ||
                         std::ranges::count(kLinearModules, name) != 0;
  return is_linear ? ModuleKind::Linear : ModuleKind::Unknown;
}

std::string_view tower_word(std::string_view module) {
  const auto word =
      std::ranges::find_if(kTowerWords, [&](std::string_view it) { return contains(module, it); });
  return word != kTowerWords.end() ? *word : "";
}

std::string fused_module(std::string_view module) {
  const std::size_t start = module.rfind('.') + 1;
  for (const auto& [name, first] : kFusedModules) {
    if (module.substr(start) == name) return std::string(module.substr(0, start)).append(first);
  }
  return std::string(module);
}

bool may_be_tied(std::string_view module) {
  return holds_any_part(module, "emb wte shared lm_head decoder");
}

std::optional<std::string_view> attention_of(std::string_view module) {
  if (!module.ends_with(".q_proj") && !module.ends_with(".qkv_proj")) return std::nullopt;
  return module.substr(0, module.rfind('.'));
}

std::string_view within_base_model(std::string_view module, std::string_view model_type) {
  const std::size_t dot = module.find('.');
  const std::string_view first = module.substr(0, dot);
  const bool is_base = first == model_type || first == "model" || first == "transformer";
  return is_base && dot != std::string_view::npos ? module.substr(dot + 1) : module;
}

}  // namespace bitlathe
