#include "models/families/parts/qwen.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "models/families/parts/delta_net.h"
#include "models/families/parts/experts.h"
#include "models/families/parts/qwen_vision.h"

namespace bitlathe::families {
namespace {

/// Multimodal rope. The rotated pairs take turns to follow time, height and width, which for text
/// are all the token's position. Once mrope_section's share of height or width is used up,
/// transformers gives those turns to time, but llama.cpp leaves the pairs unrotated. So the file
/// has equal shares: text is then exact, and within an image only those slowest pairs differ.
void describe_interleaved_rope(const Conversion& c, const Rope& rope, Shape sections) {
  const Json listed = rope.parameters["mrope_section"];
  if (listed) {
    const std::vector<Json> items = listed.items();
    if (items.size() != 3) listed.refuse(ErrorCode::BadFile, "three numbers are needed");
    for (std::size_t i = 0; i < 3; ++i) sections[i] = items[i].count(0, kLargestSize);
  }
  const std::size_t pairs = rope.dimensions / 2;
  c.set_sizes("rope.dimension_sections", Shape{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});

  const std::size_t first_odd = std::min(3 * sections[1] + 1, 3 * sections[2] + 2);
  if (first_odd >= pairs || !c.config.top()["vision_config"]) return;
  // In radians, across an image that is 128 tokens wide. It is 0.00005 for the published models.
  const double drift = 128 * std::pow(double{rope.base},
                                      -static_cast<double>(first_odd) / static_cast<double>(pairs));
  if (drift > 0.01) {
    c.warn("llama.cpp cannot follow this model's mrope_section, so its results differ for images");
  }
}

/// For each layer, whether its attention is linear.
std::vector<bool> read_linear_layers(const Settings& config, std::size_t layers,
                                     std::size_t interval) {
  const std::vector<std::size_t> types =
      read_layer_types(config, layers, {"linear_attention", "full_attention"});
  std::vector<bool> is_linear(layers);
  for (std::size_t i = 0; i < layers; ++i) {
    is_linear[i] = types.empty() ? (i + 1) % interval != 0 : types[i] == 0;
  }
  const auto linear = static_cast<std::size_t>(std::ranges::count(is_linear, true));
  if (linear == 0 || linear == layers) {
    const std::string_view key = !types.empty() ? "layer_types"
                                 : linear == 0  ? "full_attention_interval"
                                                : "num_hidden_layers";
    refuse_setting(config[key], "both linear and full attention among the layers");
  }
  return is_linear;
}

/// In q_proj, each head's queries are followed by as many gates.
void add_qwen_gated_attention(const Scope& layer, const Decoder& d) {
  const Scope attention = layer.in("self_attn.");
  attention.copy("q_proj.weight", "attn_q.weight", {2 * d.query_width(), d.width});
  attention.copy("k_proj.weight", "attn_k.weight", {d.key_width(), d.width});
  attention.copy("v_proj.weight", "attn_v.weight", {d.key_width(), d.width});
  attention.copy("o_proj.weight", "attn_output.weight", {d.width, d.query_width()});
  add_head_norms(layer, d);
}

/// The layer that drafts one more token, which llama.cpp keeps after the others. transformers
/// neither needs nor saves it, whatever the config says, so a model is whole without it.
bool add_qwen_draft_layer(const Conversion& c, const Decoder& d,
                          const std::function<void(const Scope&)>& add_layer) {
  if (!c.has_any("mtp.")) return false;
  const std::size_t before = c.model().tensors.size();
  try {
    const Scope draft = c.in("mtp.", fmt::format("blk.{}.", d.layers));
    add_layer(draft.in("layers.0."));
    draft.copy("fc.weight", "nextn.eh_proj.weight", {d.width, 2 * d.width});
    add_norm(draft, d, "pre_fc_norm_embedding", "nextn.enorm");
    add_norm(draft, d, "pre_fc_norm_hidden", "nextn.hnorm");
    add_norm(draft, d, "norm", "nextn.shared_head_norm");
    if (draft.has("embed_tokens.weight")) {
      draft.copy("embed_tokens.weight", "nextn.embed_tokens.weight", {d.vocabulary, d.width});
    }
    return true;
  } catch (const Error& error) {
    std::vector<StoredTensor>& tensors = c.model().tensors;
    tensors.erase(tensors.begin() + static_cast<std::ptrdiff_t>(before), tensors.end());
    c.ignore("mtp.");
    c.warn(fmt::format("left out the layer for multi-token prediction, as {}", error.what()));
    return false;
  }
}

}  // namespace

void add_qwen3_expert_layers(const Conversion& c, const Decoder& d) {
  c.config.require_number("decoder_sparse_step", 1);
  if (!c.config["mlp_only_layers"].items().empty()) {
    refuse_setting(c.config["mlp_only_layers"], "experts in every layer");
  }
  const Experts e = read_experts(c.config, d);
  describe_experts(c, e);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_normed_attention(layer, d);
    add_head_norms(layer, d);
    add_router(layer.in("mlp."), e);
    add_experts(layer.in("mlp.experts."), e);
  }
}

void describe_qwen3_vl(const Conversion& c, const Decoder& d) {
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  describe_decoder(c, d);
  const Rope rope = read_rope(c.config, d.head_size);
  describe_rope(c, rope);
  describe_interleaved_rope(c, rope, {24, 20, 20});
  c.set_size("n_deepstack_layers", count_deepstack_layers(c.config));
}

void convert_qwen3_5(const Conversion& c, Decoder d,
                     const std::function<void(const Scope&)>& add_mlp) {
  d.norm_offset = 1;
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  c.config.require_flag("attn_output_gate", true);
  describe_decoder(c, d);
  const Rope rope = read_rope(c.config, d.head_size);
  describe_rope(c, rope, {.partial = true});
  describe_interleaved_rope(c, rope, {11, 11, 10});
  const DeltaNet net = read_delta_net(c.config, d);
  describe_delta_net(c, d, net);
  const std::size_t interval = c.config.size_or("full_attention_interval", 4);
  std::vector<bool> is_linear = read_linear_layers(c.config, d.layers, interval);

  const auto add_layer = [&](const Scope& layer, bool linear = false) {
    add_norm(layer, d, "input_layernorm", "attn_norm");
    if (linear) {
      add_delta_net(layer.in("linear_attn."), net);
    } else {
      add_qwen_gated_attention(layer, d);
    }
    add_norm(layer, d, "post_attention_layernorm", "post_attention_norm");
    add_mlp(layer.in("mlp."));
  };
  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) add_layer(c.layer(i), is_linear[i]);
  if (add_qwen_draft_layer(c, d, add_layer)) {
    is_linear.push_back(false);
    c.set_size("block_count", d.layers + 1);
    c.set_size("nextn_predict_layers", 1);
  }
  c.set_flags("attention.recurrent_layers", is_linear);
  // Older releases of llama.cpp read only this.
  c.set_size("full_attention_interval", interval);
}

}  // namespace bitlathe::families
