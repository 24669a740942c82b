// Each layer mixes tokens by attention or by a short gated convolution. llama.cpp tells the second
// kind by its having no key heads.
#include <algorithm>
#include <vector>

#include "core/sizes.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "models/families/parts/rope.h"

namespace bitlathe::families::lfm2 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000,
    "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true, "tie_word_embeddings": true,
    "bos_token_id": 1, "eos_token_id": 2})";

/// The config gives the size of an ungated feed-forward with as many weights.
std::size_t adjusted_size(const Settings& config, std::size_t given) {
  if (!config.flag("block_auto_adjust_ff_dim")) return given;
  const std::size_t size = 2 * given / 3;
  const Json multiplier = config["block_ffn_dim_multiplier"];
  if (!multiplier) return size;
  const double scaled = multiplier.number() * static_cast<double>(size);
  if (scaled < 1 || scaled > static_cast<double>(kLargestSize)) {
    multiplier.refuse(ErrorCode::BadFile, "it must leave a feed-forward size from 1 to 2^31 - 1");
  }
  const std::size_t step = config.size("block_multiple_of");
  return round_up(static_cast<std::size_t>(scaled), step);
}

std::vector<std::size_t> key_heads_by_layer(const Settings& config, const Decoder& d) {
  std::vector<std::size_t> heads = read_layer_types(config, d.layers, {"conv", "full_attention"});
  if (heads.empty()) {
    heads.assign(d.layers, config["full_attn_idxs"] ? 0 : 1);
    for (const Json& index : config["full_attn_idxs"].items()) {
      if (index.count() < d.layers) heads[index.count()] = 1;
    }
  }
  if (std::ranges::max(heads) == 0) {
    refuse_setting(config[config["layer_types"] ? "layer_types" : "full_attn_idxs"],
                   "one or more layers of attention");
  }
  for (std::size_t& count : heads) count *= d.key_heads;
  return heads;
}

void add_normed_heads(const Scope& attention, const Decoder& d) {
  attention.copy("q_proj.weight", "attn_q.weight", {d.width, d.width});
  attention.copy("k_proj.weight", "attn_k.weight", {d.key_width(), d.width});
  attention.copy("v_proj.weight", "attn_v.weight", {d.key_width(), d.width});
  attention.copy("out_proj.weight", "attn_output.weight", {d.width, d.width});
  add_norm(attention, d, "q_layernorm", "attn_q_norm", d.head_size);
  add_norm(attention, d, "k_layernorm", "attn_k_norm", d.head_size);
}

void add_convolution(const Scope& conv, const Decoder& d, std::size_t taps) {
  conv.copy("in_proj.weight", "in_proj.weight", {3 * d.width, d.width});
  conv.add_f32("conv.weight",
               reshaped(conv.take("conv.weight", {d.width, 1, taps}), {d.width, taps}));
  conv.copy("out_proj.weight", "out_proj.weight", {d.width, d.width});
}

void convert(Conversion& c) {
  // Published configs have older names for two settings.
  if (!c.config["tie_embedding"].flag_or(true)) {
    c.config.add_defaults(R"({"tie_word_embeddings": false})");
  }
  Decoder d = read_decoder(
      c.config, {.feed_forward = c.config["block_ff_dim"] ? "block_ff_dim" : "intermediate_size",
                 .epsilon = "norm_eps"});
  d.feed_forward = adjusted_size(c.config, d.feed_forward);
  const std::vector<std::size_t> key_heads = key_heads_by_layer(c.config, d);
  const std::size_t taps = c.config["conv_L_cache"].count(2, limits::kWidth);
  c.config.require_flag("conv_bias", false);
  c.config.require_flag("block_use_swiglu", true);
  require_heads_fill_width(c.config, d);
  for (const Json& name : c.config["architectures"].items()) {
    if (contains(name.text(), "Bidir")) {
      name.refuse(ErrorCode::Unsupported,
                  "bitlathe converts only the causal models of this family");
    }
  }
  // llama.cpp aborts on an lfm2 model with no convolution, but Qwen3 is the very same model.
  const bool convolves = std::ranges::min(key_heads) == 0;
  if (!convolves) c.model().metadata.set("general.architecture", "qwen3");
  describe_decoder(c, d);
  if (convolves) {
    c.set_sizes("attention.head_count_kv", key_heads);
    c.set_size("shortconv.l_cache", taps);
  }
  describe_rope(c, d);

  add_embedding(c, d);
  // In spite of its names, this norm comes last.
  add_norm(c, d, "embedding_norm", convolves ? "token_embd_norm" : "output_norm");
  add_head(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_norm(layer, d, "operator_norm", "attn_norm");
    if (key_heads[i] != 0) {
      add_normed_heads(layer.in("self_attn."), d);
    } else {
      add_convolution(layer.in("conv.", "shortconv."), d, taps);
    }
    add_norm(layer, d, "ffn_norm", "ffn_norm");
    layer.copy("feed_forward.w1.weight", "ffn_gate.weight", {d.feed_forward, d.width});
    layer.copy("feed_forward.w3.weight", "ffn_up.weight", {d.feed_forward, d.width});
    layer.copy("feed_forward.w2.weight", "ffn_down.weight", {d.width, d.feed_forward});
  }
}

}  // namespace

Family family() { return {{"lfm2"}, "lfm2", kDefaults, convert}; }

}  // namespace bitlathe::families::lfm2
