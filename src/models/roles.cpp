#include "models/roles.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/text.h"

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
    {"attn_qkv.weight",    Role::Value, "attn_norm"},
    {"attn_kv_b.weight",   Role::Value},
    {"attn_v.weight",      Role::Value, "attn_norm"},
    {"attn_k.weight",      Role::Key,   "attn_norm"},
    {"attn_q.weight",      Role::Query, "attn_norm"},
    {"attn_output.weight", Role::AttentionOutput},
    {"ffn_up",             Role::Up,    "ffn_norm"},
    {"ffn_gate",           Role::Gate,  "ffn_norm"},
    {"ffn_down",           Role::Down},
});

constexpr auto kSensitiveParts = std::to_array<std::string_view>({
    "_norm.weight", "ffn_gate_inp.weight", "altup", "laurel", "per_layer_model_proj", "ssm_conv1d",
    "shortconv.conv.weight", "attn_rel_b.weight",
    "time_mix_first.weight", "time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
    "time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight", "time_mix_a0.weight",
    "time_mix_a1.weight", "time_mix_a2.weight", "time_mix_g1.weight", "time_mix_g2.weight",
    "time_mix_decay_w1.weight", "time_mix_decay_w2.weight", "time_mix_lerp_fused.weight",
    ".position_embd", "sam.pos_embd", "sam.neck.", "sam.net_", ".rel_pos", ".patch_embd",
    ".patch_merger",
});

/// Besides those that end in "_proj" or "_lin".
constexpr auto kLinearModules = std::to_array<std::string_view>({
    "query", "key", "value", "dense", "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "c_attn",
    "c_fc", "fc_in", "fc_out", "fc1", "fc2", "lin1", "lin2", "linear_1", "linear_2", "q", "k", "v",
    "o", "qkv", "Wqkv", "Wi", "Wo", "wi", "wi_0", "wi_1", "wo", "w1", "w2", "w3",
});
// clang-format on

bool is_sensitive(std::string_view name) {
  return name == "position_embd.weight" || name == "token_types.weight" ||
         std::ranges::any_of(kSensitiveParts, [&](auto part) { return contains(name, part); });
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

GgufRoles::GgufRoles(std::span<const StoredTensor> tensors)
    : is_tied_(std::ranges::count(tensors, kOutputName, &StoredTensor::name) == 0) {}

Role GgufRoles::role(std::string_view name) const {
  if (!name.ends_with("weight")) return Role::NotAWeight;
  if (is_sensitive(name)) return Role::Sensitive;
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
  for (const RolePart& row : kRoleParts) {
    if (!row.norm.empty() && name.substr(layer_end).starts_with(row.part))
      return std::string(name.substr(0, layer_end)).append(row.norm);
  }
  return std::nullopt;
}

int GgufRoles::layer(std::string_view name) {
  const LayeredName parts(name);
  return parts.head == "blk." ? parse_number<int>(parts.number).value_or(-1) : -1;
}

bool GgufRoles::is_token_table(std::string_view name) { return name == "token_embd.weight"; }

std::optional<std::string_view> module_of_weight(std::string_view name) {
  constexpr std::string_view kEnding = ".weight";
  if (!name.ends_with(kEnding)) return std::nullopt;
  return name.substr(0, name.size() - kEnding.size());
}

ModuleKind module_kind(std::string_view module) {
  const std::vector<std::string_view> parts = split(module, '.');
  const auto has = [&](std::string_view part) { return std::ranges::count(parts, part) != 0; };
  if (parts.size() < 2 || LayeredName(module).number.empty()) return ModuleKind::OutsideLayers;
  if (has("experts")) return ModuleKind::Expert;
  if (has("mixer") || has("mamba")) return ModuleKind::StateSpace;
  const std::string_view name = parts.back();
  const bool is_linear = name.ends_with("_proj") || name.ends_with("_lin") ||
                         std::ranges::count(kLinearModules, name) != 0;
  return is_linear ? ModuleKind::Linear : ModuleKind::Unknown;
}

std::string_view within_base_model(std::string_view module, std::string_view model_type) {
  const std::size_t dot = module.find('.');
  const std::string_view first = module.substr(0, dot);
  const bool is_base = first == model_type || first == "model" || first == "transformer";
  return is_base && dot != std::string_view::npos ? module.substr(dot + 1) : module;
}

}  // namespace bitlathe
