#include "models/embedder.h"
#include "models/families/parts/encoder.h"

namespace bitlathe::families::bert {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "max_position_embeddings": 512, "layer_norm_eps": 1e-12,
    "type_vocab_size": 2, "pad_token_id": 0})";

void convert(Conversion& c) {
  convert_encoder(c, {.hidden_layer = "pooler.dense", .output_layer = "classifier"});
  if (c.config.size("type_vocab_size") > 1 && !classifier_labels(c.config).empty()) {
    c.warn(
        "llama.cpp sets every token type to zero, and this model expects a one for a pair's second "
        "text, so its scores for pairs may be far from those of transformers, and in another "
        "order");
  }
}

}  // namespace

Family family() { return {{"bert"}, "bert", kDefaults, convert, "bert."}; }

}  // namespace bitlathe::families::bert
