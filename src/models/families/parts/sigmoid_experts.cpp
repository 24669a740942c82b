#include "models/families/parts/sigmoid_experts.h"

#include <fmt/format.h>

#include <algorithm>

#include "files/io/limits.h"

namespace bitlathe::families {

void describe_sigmoid_experts(const Conversion& c, const Experts& e) {
  constexpr std::size_t kSigmoidGating = 2;
  c.config.require_text("scoring_func", {"sigmoid"});
  describe_experts(c, e);
  c.set_size("expert_gating_func", kSigmoidGating);
}

void describe_routing(const Conversion& c, const Experts& e) {
  c.config.require_text("topk_method", {"noaux_tc"});
  c.set_number("expert_weights_scale", positive(c.config["routed_scaling_factor"]));
  c.set_flag("expert_weights_norm", c.config.flag("norm_topk_prob"));

  const std::size_t groups = c.config.size_or("n_group", 1);
  const std::size_t used = groups == 1 ? 1 : c.config.size("topk_group", groups);
  // To use every group is to have none, and llama.cpp takes it only in that form.
  if (used == groups) return;
  // A group's score is that of its best two.
  if (e.count % groups != 0 || e.count / groups < 2) {
    c.config["n_group"].refuse(
        ErrorCode::BadFile,
        fmt::format("the {} experts must fall into equal groups of two or more", e.count));
  }
  if (used * (e.count / groups) < e.used) {
    c.config["topk_group"].refuse(
        ErrorCode::BadFile,
        fmt::format("these groups must hold the {} experts that a token uses", e.used));
  }
  c.set_size("expert_group_count", groups);
  c.set_size("expert_group_used_count", used);
}

void add_biased_router(const Scope& mlp, const Experts& e, std::string_view bias) {
  add_router(mlp, e);
  mlp.copy(bias, "exp_probs_b.bias", {e.count});
}

SparseLayers read_sparse_layers(const Settings& config, const Decoder& d) {
  config.require_number("moe_layer_freq", 1);
  const Json shared = config["n_shared_experts"];
  if (shared.number_or(0) == 0) refuse_setting(shared, "one or more shared experts");
  return {.routed = read_experts(config, d, {.count = "n_routed_experts"}),
          .shared_experts = shared.count(1, limits::kExperts),
          .leading_dense = std::min(config["first_k_dense_replace"].count(), d.layers)};
}

void describe_sparse_layers(const Conversion& c, const SparseLayers& s) {
  describe_sigmoid_experts(c, s.routed);
  describe_routing(c, s.routed);
  c.set_size("expert_shared_count", s.shared_experts);
  c.set_size("leading_dense_block_count", s.leading_dense);
}

void add_dense_or_sparse(const Conversion& c, const Decoder& d, const SparseLayers& s,
                         std::size_t layer) {
  const Scope mlp = c.layer(layer).in("mlp.");
  if (layer < s.leading_dense) {
    add_feed_forward(mlp, d.width, d.feed_forward);
    return;
  }
  add_biased_router(mlp, s.routed);
  add_experts(mlp.in("experts."), s.routed);
  add_feed_forward(mlp.in("shared_experts."), d.width, s.shared_experts * s.routed.feed_forward,
                   "_shexp");
}

void add_prediction_inputs(const Scope& layer, const Decoder& d) {
  add_norm(layer, d, "enorm", "nextn.enorm");
  add_norm(layer, d, "hnorm", "nextn.hnorm");
  layer.copy("eh_proj.weight", "nextn.eh_proj.weight", {d.width, 2 * d.width});
}

}  // namespace bitlathe::families
