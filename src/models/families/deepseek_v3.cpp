// Latent attention: keys and values come from one small vector for each token, and all heads share
// the rotated part of a key. llama.cpp caches only those two, and attends as if to one key head.
#include <cmath>
#include <utility>

#include "files/io/limits.h"
#include "models/families/parts/rope.h"
#include "models/families/parts/sigmoid_experts.h"

namespace bitlathe::families::deepseek_v3 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "head_dim": 64, "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5, "norm_topk_prob": true, "bos_token_id": 0, "eos_token_id": 1})";

struct Latents {
  /// 0 where queries take one projection.
  std::size_t query_rank;
  std::size_t rank;
  /// The two parts of a query's or key's head, in their order.
  std::size_t unrotated;
  std::size_t rotated;
  std::size_t value_size;
};

Latents read_latents(const Settings& config, const Decoder& d) {
  const Latents l = {
      .query_rank = config["q_lora_rank"] ? config.size("q_lora_rank", limits::kWidth) : 0,
      .rank = config.size("kv_lora_rank", limits::kWidth),
      .unrotated = config.size("qk_nope_head_dim", limits::kWidth),
      .rotated = config.size("qk_rope_head_dim", limits::kWidth),
      .value_size = config.size("v_head_dim", limits::kWidth)};
  if (l.rotated % 2 != 0) refuse_setting(config["qk_rope_head_dim"], "an even number");
  // llama.cpp knows the published models that have no such rank by these sizes.
  const bool is_taken_for_lite =
      d.layers == 26 || d.layers == 27 || (d.layers == 48 && d.vocabulary == 128256);
  if (is_taken_for_lite && l.query_rank != 0) {
    refuse_setting(config["q_lora_rank"], "null, at this number of layers");
  }
  return l;
}

/// transformers multiplies the rotated values by a magnitude, and whole queries and keys by a gain.
/// In llama.cpp the magnitude is attn_factor, and the gain is that times
/// 1 + yarn_log_multiplier * ln(factor). Without a multiplier, yarn's usual gain joins attn_factor.
void describe_scaled_rope(const Conversion& c, const Latents& l) {
  const Rope rope = read_rope(c.config, l.rotated);
  if (rope.kind != "default" && rope.kind != "yarn") {
    refuse_setting(rope.parameters[rope.parameters["rope_type"] ? "rope_type" : "type"],
                   "default or yarn rope");
  }
  describe_rope(c, rope);
  if (rope.kind != "yarn") return;
  const double magnitude = yarn_magnitude(c.config, rope);
  const Json slope = rope.parameters["mscale_all_dim"];
  const double gain = yarn_gain(c.config, rope, slope.number_or(0) != 0 ? positive(slope) : 0);
  if (gain == magnitude) return;
  const double usual_gain = yarn_gain(c.config, rope, 1);
  if (usual_gain == 1) refuse_setting(rope.parameters["attention_factor"], "1, at a factor of 1");
  c.set_number("rope.scaling.attn_factor", magnitude);
  c.set_number("rope.scaling.yarn_log_multiplier", 0.1 * (gain / magnitude - 1) / (usual_gain - 1));
}

/// Puts side by side the pairs among the last rows of each head, unless they are so already.
StoredTensor with_paired_ends(const Settings& config, const Latents& l, StoredTensor source,
                              std::size_t head_size) {
  if (config.flag("rope_interleave")) return source;
  const std::size_t rows = source.meta.shape()[0];
  const std::size_t start = head_size - l.rotated;
  return gathered(std::move(source), 0, rows, [=, half = l.rotated / 2](std::size_t row) {
    if (row % head_size < start) return IndexRun{row, start - row % head_size};
    const std::size_t place = row % head_size - start;
    return IndexRun{row - place + place / 2 + place % 2 * half, 1};
  });
}

/// The norms of latents have an epsilon of 1e-6 in transformers, and the model's in llama.cpp. A
/// latent that is scaled by the root of their ratio comes out the same.
StoredTensor for_model_epsilon(const Decoder& d, StoredTensor latent) {
  if (d.epsilon == 1e-6F) return latent;
  return times(std::move(latent), std::sqrt(d.epsilon / 1e-6F));
}

void add_queries(const Scope& attention, const Settings& config, const Decoder& d,
                 const Latents& l) {
  const bool has_rank = l.query_rank != 0;
  if (has_rank) {
    attention.add("attn_q_a.weight",
                  for_model_epsilon(d, attention.take("q_a_proj.weight", {l.query_rank, d.width})));
    add_norm(attention, d, "q_a_layernorm", "attn_q_a_norm", l.query_rank);
  }
  const std::size_t head_size = l.unrotated + l.rotated;
  const StoredTensor queries =
      attention.take(has_rank ? "q_b_proj.weight" : "q_proj.weight",
                     {d.heads * head_size, has_rank ? l.query_rank : d.width});
  attention.add(has_rank ? "attn_q_b.weight" : "attn_q.weight",
                with_paired_ends(config, l, queries, head_size));
}

void add_keys_and_values(const Scope& attention, const Settings& config, const Decoder& d,
                         const Latents& l) {
  const StoredTensor down =
      attention.take("kv_a_proj_with_mqa.weight", {l.rank + l.rotated, d.width});
  attention.add(
      "attn_kv_a_mqa.weight",
      concatenated({for_model_epsilon(d, sliced(down, 0, 0, l.rank)),
                    with_paired_ends(config, l, sliced(down, 0, l.rank, l.rotated), l.rotated)},
                   0));
  add_norm(attention, d, "kv_a_layernorm", "attn_kv_a_norm", l.rank);

  // The keys' half is applied to the queries instead, so it is transposed.
  const std::size_t rows = l.unrotated + l.value_size;
  const StoredTensor up = reshaped(attention.take("kv_b_proj.weight", {d.heads * rows, l.rank}),
                                   {d.heads, rows, l.rank});
  attention.add("attn_k_b.weight", transposed(sliced(up, 1, 0, l.unrotated)));
  attention.add("attn_v_b.weight", sliced(up, 1, l.unrotated, l.value_size));
}

void convert(Conversion& c) {
  const Decoder d = read_decoder(c.config);
  const Latents l = read_latents(c.config, d);
  const SparseLayers sparse = read_sparse_layers(c.config, d);
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  describe_sizes(c, d);
  c.set_number("attention.layer_norm_rms_epsilon", d.epsilon);
  c.set_size("attention.head_count_kv", 1);
  c.set_size("attention.q_lora_rank", l.query_rank);
  c.set_size("attention.kv_lora_rank", l.rank);
  c.set_size("attention.key_length", l.rank + l.rotated);
  c.set_size("attention.value_length", l.rank);
  c.set_size("attention.key_length_mla", l.unrotated + l.rotated);
  c.set_size("attention.value_length_mla", l.value_size);
  describe_sparse_layers(c, sparse);
  describe_scaled_rope(c, l);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) {
    const Scope layer = c.layer(i);
    add_norm(layer, d, "input_layernorm", "attn_norm");
    add_queries(layer.in("self_attn."), c.config, d, l);
    add_keys_and_values(layer.in("self_attn."), c.config, d, l);
    layer.copy("self_attn.o_proj.weight", "attn_output.weight", {d.width, d.heads * l.value_size});
    add_norm(layer, d, "post_attention_layernorm", "ffn_norm");
    add_dense_or_sparse(c, d, sparse, i);
  }
  for (std::size_t i = d.layers; c.layer(i).has("eh_proj.weight"); ++i) {
    c.layer(i).ignore("");
    c.warn("the multi-token-prediction layer was left out, as llama.cpp's converter leaves it");
  }
}

}  // namespace

Family family() { return {{"deepseek_v3"}, "deepseek2", kDefaults, convert}; }

}  // namespace bitlathe::families::deepseek_v3
