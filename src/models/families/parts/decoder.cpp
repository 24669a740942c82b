#include "models/families/parts/decoder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <utility>

#include "files/io/limits.h"
#include "files/stored/decoded.h"
#include "models/embedder.h"

namespace bitlathe::families {
namespace {

constexpr std::string_view kHead = "lm_head.weight";
constexpr std::string_view kTied = "tie_word_embeddings";

/// Saved by a class such as LlamaModel, which ends at the last norm.
bool is_saved_without_head(const ModelConfig& config) {
  const std::vector<Json> classes = config.top()["architectures"].items();
  if (classes.empty()) return false;
  const std::string_view name = classes[0].text();
  return !name.ends_with("CausalLM") && !name.ends_with("Generation") &&
         !name.ends_with("LMHeadModel");
}

void add_rotated(const Scope& layer, const Decoder& d, std::string_view source,
                 std::string_view target, const Shape& shape) {
  StoredTensor tensor = layer.in("self_attn.").take(source, shape);
  if (d.rotates_neighbours) tensor = with_paired_rows(std::move(tensor), d.head_size);
  layer.add(target, std::move(tensor));
}

}  // namespace

Decoder read_decoder(const ModelConfig& config, const DecoderKeys& keys) {
  const std::size_t width = config.size("hidden_size", limits::kWidth);
  const std::size_t heads = config.size("num_attention_heads", limits::kWidth);
  const Decoder d = {
      .layers = config.size("num_hidden_layers", limits::kLayers),
      .positions = config.size("max_position_embeddings"),
      .width = width,
      .feed_forward = config.size_or(keys.feed_forward, 4 * width),
      .vocabulary = config.vocabulary_size(),
      .heads = heads,
      .key_heads = config.size_or("num_key_value_heads", heads),
      .head_size = config["head_dim"] ? config.size("head_dim", limits::kWidth) : width / heads,
      .epsilon = positive(config[keys.epsilon])};
  if (d.heads % d.key_heads != 0) {
    config["num_attention_heads"].refuse(
        ErrorCode::BadFile, fmt::format("a multiple of the {} key heads is needed", d.key_heads));
  }
  if (d.head_size == 0 || d.head_size % 2 != 0) {
    config["num_attention_heads"].refuse(
        ErrorCode::Unsupported, fmt::format("llama.cpp cannot run heads of size {}", d.head_size));
  }
  return d;
}

void describe_sizes(const Conversion& c, const Decoder& d) {
  c.set_size("block_count", d.layers);
  c.set_size("context_length", d.positions);
  c.set_size("embedding_length", d.width);
  c.set_size("feed_forward_length", d.feed_forward);
  c.set_size("vocab_size", d.vocabulary);
  c.set_size("attention.head_count", d.heads);
}

void describe_decoder(const Conversion& c, const Decoder& d) {
  describe_sizes(c, d);
  c.set_number("attention.layer_norm_rms_epsilon", d.epsilon);
  c.set_size("attention.head_count_kv", d.key_heads);
  c.set_size("attention.key_length", d.head_size);
  c.set_size("attention.value_length", d.head_size);
}

void require_silu(const Settings& config) { config.require_text("hidden_act", {"silu", "swish"}); }

void require_heads_fill_width(const ModelConfig& config, const Decoder& d,
                              std::string_view heads_key) {
  if (d.query_width() == d.width) return;
  config[heads_key].refuse(
      ErrorCode::Unsupported,
      fmt::format("llama.cpp cannot run heads of size {} in a {} model of width {}", d.head_size,
                  config.model_type(), d.width));
}

void warn_of_sliding_window(const Conversion& c, const Decoder& d) {
  const Json window = c.config["sliding_window"];
  if (window && window.count() < d.positions) {
    c.warn(fmt::format(
        "llama.cpp ignores this model's sliding_window, so its results differ past {} tokens",
        window.count()));
  }
}

std::vector<std::size_t> read_layer_types(const Settings& config, std::size_t layers,
                                          std::initializer_list<std::string_view> known,
                                          std::string_view key) {
  std::vector<std::size_t> types;
  for (const Json& type : config[key].items()) {
    const auto* const found = std::ranges::find(known, type.text());
    if (found == known.end())
      refuse_setting(type, fmt::to_string(fmt::join(known.begin(), known.end(), " or ")));
    types.push_back(static_cast<std::size_t>(found - known.begin()));
  }
  if (config[key] && types.size() != layers) {
    config[key].refuse(ErrorCode::BadFile,
                       fmt::format("an entry for each of the {} layers is needed", layers));
  }
  return types;
}

void add_embedding(const Conversion& c, const Decoder& d, std::string_view source) {
  const bool head_alone = c.config.may_be_tied() && c.has(kHead) && !c.has(source);
  c.copy(head_alone ? kHead : source, "token_embd.weight", {d.vocabulary, d.width});
}

void add_head(const Conversion& c, const Decoder& d, std::string_view embedding) {
  const bool tied = c.config.may_be_tied();
  if (tied && !(c.has(kHead) && c.has(embedding))) return;
  if (!c.has(kHead) && SentenceModules(c.config).pooling) return;
  if (!c.has(kHead) && is_saved_without_head(c.config)) {
    c.warn(
        "the checkpoint has no lm_head.weight, so the model gives embeddings but no useful text");
    return;
  }
  const Shape shape = {d.vocabulary, d.width};
  StoredTensor head = c.take(kHead, shape);
  if (tied && hold_the_same(head, c.take(embedding, shape))) return;
  if (c.config.top()[kTied].flag_or(c.config.flag(kTied))) {
    c.warn("config.json ties lm_head.weight to the embedding, but the two differ; both are kept");
  }
  c.add("output.weight", std::move(head));
}

void add_outer_tensors(const Conversion& c, const Decoder& d) {
  add_embedding(c, d);
  add_norm(c, d, "norm", "output_norm");
  add_head(c, d);
}

void add_norm(const Scope& scope, const Decoder& d, std::string_view source,
              std::string_view target, std::size_t size) {
  const Scope norm = scope.in(source, target);
  const StoredTensor weight = norm.take(".weight", {size != 0 ? size : d.width});
  norm.add(".weight", d.norm_offset != 0 ? plus(weight, d.norm_offset) : weight);
}

void add_linear(const Scope& scope, std::string_view source, std::string_view target,
                const Shape& shape, bool has_bias) {
  if (has_bias) return scope.copy_with_bias(source, target, shape);
  scope.in(source, target).copy(".weight", ".weight", shape);
}

StoredTensor with_paired_rows(StoredTensor source, std::size_t head_size) {
  return interleaved(std::move(source), 0, {.rows = 2, .columns = head_size / 2});
}

void add_attention(const Scope& layer, const Decoder& d) {
  add_rotated(layer, d, "q_proj.weight", "attn_q.weight", {d.query_width(), d.width});
  add_rotated(layer, d, "k_proj.weight", "attn_k.weight", {d.key_width(), d.width});
  layer.copy("self_attn.v_proj.weight", "attn_v.weight", {d.key_width(), d.width});
  layer.copy("self_attn.o_proj.weight", "attn_output.weight", {d.width, d.query_width()});
}

void add_qkv_biases(const Scope& layer, const Decoder& d) {
  add_rotated(layer, d, "q_proj.bias", "attn_q.bias", {d.query_width()});
  add_rotated(layer, d, "k_proj.bias", "attn_k.bias", {d.key_width()});
  layer.copy("self_attn.v_proj.bias", "attn_v.bias", {d.key_width()});
}

void add_attention_biases(const Scope& layer, const Decoder& d) {
  add_qkv_biases(layer, d);
  layer.copy("self_attn.o_proj.bias", "attn_output.bias", {d.width});
}

void add_head_norms(const Scope& layer, const Decoder& d) {
  add_norm(layer, d, "self_attn.q_norm", "attn_q_norm", d.head_size);
  add_norm(layer, d, "self_attn.k_norm", "attn_k_norm", d.head_size);
}

void add_feed_forward(const Scope& mlp, std::size_t width, std::size_t feed_forward,
                      std::string_view suffix) {
  mlp.copy("gate_proj.weight", fmt::format("ffn_gate{}.weight", suffix), {feed_forward, width});
  mlp.copy("up_proj.weight", fmt::format("ffn_up{}.weight", suffix), {feed_forward, width});
  mlp.copy("down_proj.weight", fmt::format("ffn_down{}.weight", suffix), {width, feed_forward});
}

void add_feed_forward_biases(const Scope& mlp, const Decoder& d) {
  mlp.copy("gate_proj.bias", "ffn_gate.bias", {d.feed_forward});
  mlp.copy("up_proj.bias", "ffn_up.bias", {d.feed_forward});
  mlp.copy("down_proj.bias", "ffn_down.bias", {d.width});
}

void add_normed_attention(const Scope& layer, const Decoder& d) {
  add_norm(layer, d, "input_layernorm", "attn_norm");
  add_attention(layer, d);
  add_norm(layer, d, "post_attention_layernorm", "ffn_norm");
}

void add_dense_layer(const Scope& layer, const Decoder& d) {
  add_normed_attention(layer, d);
  add_feed_forward(layer.in("mlp."), d.width, d.feed_forward);
}

}  // namespace bitlathe::families
