#include "models/families/parts/encoder.h"

#include <string>
#include <vector>

#include "files/io/limits.h"
#include "models/embedder.h"
#include "models/families/parts/decoder.h"

namespace bitlathe::families {
namespace {

Decoder read_encoder(const ModelConfig& config, std::size_t first_position) {
  const std::size_t width = config.size("hidden_size", limits::kWidth);
  const std::size_t heads = config.size("num_attention_heads", limits::kWidth);
  const std::size_t rows =
      config["max_position_embeddings"].count(first_position + 1, kLargestSize);
  const Decoder d = {.layers = config.size("num_hidden_layers", limits::kLayers),
                     .positions = rows - first_position,
                     .width = width,
                     .feed_forward = config.size("intermediate_size"),
                     .vocabulary = config.vocabulary_size(),
                     .heads = heads,
                     .key_heads = heads,
                     .head_size = width / heads,
                     .epsilon = positive(config["layer_norm_eps"])};
  require_heads_fill_width(config, d);
  config.require_text("hidden_act", {"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"});
  config.require_text("position_embedding_type", {"absolute"});
  config.require_flag("is_decoder", false);
  return d;
}

/// Checkpoints that came from TensorFlow have gamma and beta.
void add_encoder_norm(const Scope& scope, std::string_view target, std::size_t width) {
  const Scope norm = scope.in("LayerNorm.", target);
  const bool is_old = norm.has("gamma");
  norm.copy(is_old ? "gamma" : "weight", ".weight", {width});
  norm.copy(is_old ? "beta" : "bias", ".bias", {width});
}

void add_encoder_layer(const Scope& layer, const Decoder& d) {
  const Shape square = {d.width, d.width};
  layer.copy_with_bias("attention.self.query", "attn_q", square);
  layer.copy_with_bias("attention.self.key", "attn_k", square);
  layer.copy_with_bias("attention.self.value", "attn_v", square);
  layer.copy_with_bias("attention.output.dense", "attn_output", square);
  add_encoder_norm(layer.in("attention.output."), "attn_output_norm", d.width);
  layer.copy_with_bias("intermediate.dense", "ffn_up", {d.feed_forward, d.width});
  layer.copy_with_bias("output.dense", "ffn_down", {d.width, d.feed_forward});
  add_encoder_norm(layer.in("output."), "layer_output_norm", d.width);
}

}  // namespace

void convert_encoder(const Conversion& c, const EncoderLayout& layout) {
  const Decoder d = read_encoder(c.config, layout.first_position);
  const std::size_t types = c.config.size("type_vocab_size");
  describe_sizes(c, d);
  c.set_number("attention.layer_norm_epsilon", d.epsilon);
  c.set_flag("attention.causal", false);
  c.model().metadata.set("tokenizer.ggml.token_type_count", static_cast<std::uint32_t>(types));

  const Scope tables = c.in("embeddings.");
  tables.copy("word_embeddings.weight", "token_embd.weight", {d.vocabulary, d.width});
  tables.add_f32("token_types.weight",
                 tables.take("token_type_embeddings.weight", {types, d.width}));
  const StoredTensor positions =
      tables.take("position_embeddings.weight", {layout.first_position + d.positions, d.width});
  tables.add_f32("position_embd.weight", sliced(positions, 0, layout.first_position, d.positions));
  add_encoder_norm(tables, "token_embd_norm", d.width);
  for (std::size_t i = 0; i < d.layers; ++i) add_encoder_layer(c.layer(i, "encoder.layer."), d);
  // The heads of pretraining, and a buffer that older versions of transformers saved.
  for (const char* start : {"pooler.", "cls.", "lm_head.", "embeddings.token_type_ids"})
    c.ignore(start);

  if (const std::vector<std::string> labels = classifier_labels(c.config); !labels.empty()) {
    c.copy_with_bias(layout.hidden_layer, "cls", {d.width, d.width});
    c.copy_with_bias(layout.output_layer, "cls.output", {labels.size(), d.width});
    describe_classifier(c, labels);
  } else if (!SentenceModules(c.config).pooling) {
    set_pooling(c, Pooling::Mean);
    c.warn("no modules.json names the pooling, so it is the mean, as in sentence-transformers");
  }
}

}  // namespace bitlathe::families
