// Each layer is a norm and one mixer: Mamba-2, attention with no positions, or an ungated
// feed-forward, which may be of experts. llama.cpp tells them by their key heads and feed-forward
// sizes, which are zero where a layer has none.
#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "core/text.h"
#include "files/io/limits.h"
#include "models/families/parts/sigmoid_experts.h"

namespace bitlathe::families::nemotron_h {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504, "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*-", "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
    "conv_kernel": 4, "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "topk_group": 1,
    "routed_scaling_factor": 1.0, "norm_topk_prob": true, "bos_token_id": 1, "eos_token_id": 2})";

/// The letters of hybrid_override_pattern.
constexpr char kMamba = 'M';
constexpr char kAttention = '*';
constexpr char kDense = '-';
constexpr char kSparse = 'E';

Json either(const Settings& config, std::string_view first, std::string_view otherwise) {
  return config[config[first] ? first : otherwise];
}

/// A letter for each layer. As in transformers, num_hidden_layers does not count.
std::string read_pattern(const Settings& config) {
  const std::string_view key = config["layer_types"] ? "layer_types" : "layers_block_type";
  const Json setting = either(config, key, "hybrid_override_pattern");
  std::string pattern(config[key] ? "" : setting.text());
  for (const std::size_t type : read_layer_types(
           config, config[key].items().size(),
           {"linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"}, key)) {
    pattern += std::string_view("MM**-E")[type];
  }
  if (pattern.empty() || pattern.size() >= limits::kLayers ||
      pattern.find_first_not_of("M*-E") != std::string::npos) {
    setting.refuse(ErrorCode::BadFile,
                   fmt::format("1 to {} layers are needed, each M, *, - or E in a pattern",
                               limits::kLayers - 1));
  }
  if (contains(pattern, "-") && contains(pattern, "E")) {
    refuse_setting(setting, "experts in every feed-forward layer or in none");
  }
  if (!contains(pattern, "M") || !contains(pattern, "*")) {
    refuse_setting(setting, "layers of both Mamba and attention");
  }
  return pattern;
}

struct Mamba {
  std::size_t heads;
  std::size_t inner;
  std::size_t state;
  std::size_t groups;
  std::size_t taps;
  bool has_conv_bias;
};

Mamba read_mamba(const Settings& config) {
  config.require_text("mamba_hidden_act", {"silu", "swish"});
  config.require_flag("use_bias", false);
  const Json limit = either(config, "mamba_dt_limit", "time_step_limit");
  const std::vector<Json> ends = limit.items();
  // Some writers of JSON put a large number or null for infinity.
  if (limit &&
      (ends.size() != 2 || ends[0].any_number() > 0 || (ends[1] && ends[1].any_number() < 1e6))) {
    refuse_setting(limit, "[0, Infinity]");
  }
  const std::size_t heads = config.size("mamba_num_heads", limits::kWidth);
  const Json groups = either(config, "mamba_n_groups", "n_groups");
  if (heads % groups.count(1) != 0) {
    groups.refuse(ErrorCode::BadFile, fmt::format("it must divide the {} Mamba heads", heads));
  }
  return {.heads = heads,
          .inner = heads * config.size("mamba_head_dim", limits::kWidth),
          .state = config.size("ssm_state_size", limits::kWidth),
          .groups = groups.count(),
          .taps = either(config, "mamba_d_conv", "conv_kernel").count(2, limits::kWidth),
          .has_conv_bias = either(config, "mamba_conv_bias", "use_conv_bias").flag_or(false)};
}

void describe_mamba(const Conversion& c, const Mamba& m) {
  c.set_size("ssm.conv_kernel", m.taps);
  c.set_size("ssm.inner_size", m.inner);
  c.set_size("ssm.state_size", m.state);
  c.set_size("ssm.time_step_rank", m.heads);
  c.set_size("ssm.group_count", m.groups);
}

void add_mamba(const Scope& mixer, const Decoder& d, const Mamba& m) {
  const std::size_t channels = m.inner + 2 * m.groups * m.state;
  mixer.copy("in_proj.weight", "ssm_in.weight", {m.inner + channels + m.heads, d.width});
  mixer.add_f32("ssm_conv1d.weight",
                reshaped(mixer.take("conv1d.weight", {channels, 1, m.taps}), {channels, m.taps}));
  // llama.cpp loads a model without this bias, but cannot run it.
  mixer.add("ssm_conv1d.bias",
            m.has_conv_bias ? mixer.take("conv1d.bias", {channels}) : filled({channels}, 0));
  mixer.copy("dt_bias", "ssm_dt.bias", {m.heads});
  mixer.add_f32("ssm_a", reshaped(negated_exp(mixer.take("A_log", {m.heads})), {m.heads, 1}));
  mixer.add_f32("ssm_d", reshaped(mixer.take("D", {m.heads}), {m.heads, 1}));
  mixer.add_f32("ssm_norm.weight",
                reshaped(mixer.take("norm.weight", {m.inner}), {m.groups, m.inner / m.groups}));
  mixer.copy("out_proj.weight", "ssm_out.weight", {d.width, m.inner});
}

void add_mixer_attention(const Scope& mixer, const Settings& config, const Decoder& d) {
  // transformers ignores the setting, and the checkpoints' own code does not.
  const bool biased = config.flag("attention_bias") && mixer.has("q_proj.bias");
  add_linear(mixer, "q_proj", "attn_q", {d.query_width(), d.width}, biased);
  add_linear(mixer, "k_proj", "attn_k", {d.key_width(), d.width}, biased);
  add_linear(mixer, "v_proj", "attn_v", {d.key_width(), d.width}, biased);
  add_linear(mixer, "o_proj", "attn_output", {d.width, d.query_width()}, biased);
}

void add_ungated(const Scope& mixer, const Decoder& d, bool biased) {
  add_linear(mixer, "up_proj", "ffn_up", {d.feed_forward, d.width}, biased);
  add_linear(mixer, "down_proj", "ffn_down", {d.width, d.feed_forward}, biased);
}

struct UngatedExperts {
  Experts routed;
  std::size_t shared_size;
  /// The routed experts may work at this width, between two projections. 0 if they do not.
  std::size_t latent;
};

UngatedExperts read_ungated_experts(const Settings& config, const Decoder& d) {
  config.require_flag("mlp_bias", false);
  return {.routed = read_experts(config, d, {.count = "n_routed_experts"}),
          .shared_size = config.size("moe_shared_expert_intermediate_size"),
          .latent = config.size_or("moe_latent_size", 0)};
}

void describe_ungated_experts(const Conversion& c, const UngatedExperts& e) {
  describe_sigmoid_experts(c, e.routed);
  describe_routing(c, e.routed);
  c.set_size("expert_shared_count", 1);
  c.set_size("expert_shared_feed_forward_length", e.shared_size);
  if (e.latent != 0) c.set_size("moe_latent_size", e.latent);
}

void add_ungated_experts(const Scope& mixer, const Decoder& d, const UngatedExperts& e) {
  add_biased_router(mixer, e.routed);
  if (e.latent != 0) {
    mixer.copy("fc1_latent_proj.weight", "ffn_latent_down.weight", {e.latent, d.width});
    mixer.copy("fc2_latent_proj.weight", "ffn_latent_up.weight", {d.width, e.latent});
  }
  const Scope experts = mixer.in("experts.");
  const auto take = [&](const std::string& name, std::size_t rows, std::size_t columns) {
    return experts.has_any("0.")
               ? take_stacked(experts, e.routed, name + ".weight", {rows, columns})
               : experts.take(name, {e.routed.count, rows, columns});
  };
  const std::size_t width = e.latent != 0 ? e.latent : d.width;
  experts.add("ffn_up_exps.weight", take("up_proj", e.routed.feed_forward, width));
  experts.add("ffn_down_exps.weight", take("down_proj", width, e.routed.feed_forward));
  mixer.copy("shared_experts.up_proj.weight", "ffn_up_shexp.weight", {e.shared_size, d.width});
  mixer.copy("shared_experts.down_proj.weight", "ffn_down_shexp.weight", {d.width, e.shared_size});
}

/// Multi-token prediction is a layer of attention and one of experts. GGUF has them as one block.
void add_prediction_block(const Conversion& c, const Decoder& d, const UngatedExperts& e) {
  const std::string block = fmt::format("blk.{}.", d.layers);
  const Scope first = c.in("mtp.layers.0.", block);
  const Scope second = c.in("mtp.layers.1.", block);
  add_prediction_inputs(first, d);
  add_norm(first, d, "norm", "attn_norm");
  add_mixer_attention(first.in("mixer."), c.config, d);
  add_norm(second, d, "norm", "post_attention_norm");
  add_ungated_experts(second.in("mixer."), d, e);
  add_norm(second, d, "final_layernorm", "nextn.shared_head_norm");
}

void describe_layers(const Conversion& c, const Decoder& d, std::string_view pattern,
                     bool predicts) {
  std::vector<std::size_t> key_heads;
  std::vector<std::size_t> sizes;
  for (const char kind : pattern) {
    key_heads.push_back(kind == kAttention ? d.key_heads : 0);
    sizes.push_back(kind == kDense || kind == kSparse ? d.feed_forward : 0);
  }
  if (predicts) {
    key_heads.push_back(d.key_heads);
    sizes.push_back(d.feed_forward);
    c.set_size("nextn_predict_layers", 1);
  }
  c.set_size("block_count", sizes.size());
  c.set_sizes("attention.head_count_kv", key_heads);
  c.set_sizes("feed_forward_length", sizes);
}

void convert(Conversion& c) {
  if (c.config["attention_head_dim"]) {
    c.config.add_defaults(
        fmt::format(R"({{"head_dim": {}}})", c.config.size("attention_head_dim", limits::kWidth)));
  }
  const std::string pattern = read_pattern(c.config);
  Decoder d = read_decoder(c.config, {.epsilon = "layer_norm_epsilon"});
  d.layers = pattern.size();
  const Mamba mamba = read_mamba(c.config);
  c.config.require_text("mlp_hidden_act", {"relu2"});
  warn_of_sliding_window(c, d);
  std::optional<UngatedExperts> experts;
  if (std::ranges::count(pattern, kSparse) != 0) {
    c.model().metadata.set("general.architecture", "nemotron_h_moe");
    experts = read_ungated_experts(c.config, d);
    d.feed_forward = experts->routed.feed_forward;
    describe_ungated_experts(c, *experts);
  }
  const bool predicts = experts && c.has("mtp.layers.0.mixer.q_proj.weight") &&
                        c.has("mtp.layers.1.mixer.gate.weight") &&
                        c.has("mtp.layers.1.final_layernorm.weight");
  describe_decoder(c, d);
  c.set_number("attention.layer_norm_epsilon", d.epsilon);
  describe_layers(c, d, pattern, predicts);
  describe_mamba(c, mamba);

  // Some releases of transformers saved it in the singular.
  const std::string_view table =
      c.has("embedding.weight") ? "embedding.weight" : "embeddings.weight";
  add_embedding(c, d, table);
  add_norm(c, d, "norm_f", "output_norm");
  add_head(c, d, table);
  for (std::size_t i = 0; i < d.layers; ++i) {
    add_norm(c.layer(i), d, "norm", "attn_norm");
    const Scope mixer = c.layer(i).in("mixer.");
    if (pattern[i] == kMamba) add_mamba(mixer, d, mamba);
    if (pattern[i] == kAttention) add_mixer_attention(mixer, c.config, d);
    if (pattern[i] == kDense) add_ungated(mixer, d, c.config.flag("mlp_bias"));
    if (pattern[i] == kSparse) add_ungated_experts(mixer, d, *experts);
  }
  if (predicts) add_prediction_block(c, d, *experts);
}

}  // namespace

Family family() { return {{"nemotron_h"}, "nemotron_h", kDefaults, convert, "backbone."}; }

}  // namespace bitlathe::families::nemotron_h
