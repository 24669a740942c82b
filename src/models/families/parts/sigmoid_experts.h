// Experts as DeepSeek-V3 routes them. A sigmoid scores each expert, and a bias that takes no part
// in the weighting steers the choice. Experts may be in groups, of which a token uses the best few.
#pragma once

#include <cstddef>
#include <string_view>

#include "models/families/parts/experts.h"

namespace bitlathe::families {

/// expert_gating_func, and the keys of describe_experts.
void describe_sigmoid_experts(const Conversion& c, const Experts& e);
/// The groups, and how the chosen experts' scores are normalized and scaled.
void describe_routing(const Conversion& c, const Experts& e);

/// Adds ffn_gate_inp.weight and exp_probs_b.bias.
void add_biased_router(const Scope& mlp, const Experts& e,
                       std::string_view bias = "gate.e_score_correction_bias");

/// The feed-forwards of a model with DeepSeek-V3's settings and names.
struct SparseLayers {
  Experts routed;
  /// Every token goes through these, which are stored as one.
  std::size_t shared_experts;
  /// How many of the first layers have no experts.
  std::size_t leading_dense;
};

SparseLayers read_sparse_layers(const Settings& config, const Decoder& d);
void describe_sparse_layers(const Conversion& c, const SparseLayers& s);
/// Adds the "mlp." of one layer.
void add_dense_or_sparse(const Conversion& c, const Decoder& d, const SparseLayers& s,
                         std::size_t layer);

/// enorm, hnorm and eh_proj: a multi-token-prediction layer joins the next token's embedding to the
/// model's last state with them.
void add_prediction_inputs(const Scope& layer, const Decoder& d);

}  // namespace bitlathe::families
