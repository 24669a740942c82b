#include "models/families/parts/encoder.h"

namespace bitlathe::families::xlm_roberta {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "max_position_embeddings": 512, "layer_norm_eps": 1e-12,
    "type_vocab_size": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2})";

void convert(Conversion& c) {
  if (c.config.model_type() == "roberta") c.config.add_defaults(R"({"vocab_size": 50265})");
  // Positions count on from the padding token's id.
  convert_encoder(c, {.first_position = c.config["pad_token_id"].count(0, kLargestSize) + 1,
                      .hidden_layer = "classifier.dense",
                      .output_layer = "classifier.out_proj"});
}

}  // namespace

Family family() { return {{"xlm-roberta", "roberta"}, "bert", kDefaults, convert, "roberta."}; }

}  // namespace bitlathe::families::xlm_roberta
