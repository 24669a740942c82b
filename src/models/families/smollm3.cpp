#include <algorithm>
#include <vector>

#include "models/families/parts/rope.h"

namespace bitlathe::families::smollm3 {
namespace {

constexpr std::string_view kDefaults = R"({
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6, "rope_theta": 2e6, "no_rope_layer_interval": 4,
    "tie_word_embeddings": true, "bos_token_id": 128000, "eos_token_id": 128001})";

/// For all its name, no_rope_layers has a 1 for each layer that does rotate.
void require_every_fourth_unrotated(const Settings& config, const Decoder& d) {
  const Json listed = config["no_rope_layers"];
  const Json interval = config["no_rope_layer_interval"];
  const std::vector<Json> items = listed.items();
  if (listed && items.size() < d.layers) {
    listed.refuse(ErrorCode::BadFile, "an entry for each layer is needed");
  }
  for (std::size_t i = 0; i < d.layers; ++i) {
    const bool rotates = listed ? items[i].count() != 0 : (i + 1) % interval.count(1) != 0;
    if (rotates != ((i + 1) % 4 != 0)) {
      refuse_setting(listed ? items[i] : interval, "rope in all but every fourth layer");
    }
  }
}

bool has_sliding_layers(const Settings& config, const Decoder& d) {
  const std::vector<std::size_t> types =
      read_layer_types(config, d.layers, {"full_attention", "sliding_attention"});
  return types.empty() ? config.flag("use_sliding_window") : std::ranges::max(types) != 0;
}

void convert(Conversion& c) {
  Decoder d = read_decoder(c.config);
  d.rotates_neighbours = true;
  require_silu(c.config);
  c.config.require_flag("attention_bias", false);
  c.config.require_flag("mlp_bias", false);
  require_every_fourth_unrotated(c.config, d);
  if (has_sliding_layers(c.config, d)) warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  describe_rope(c, d);

  add_outer_tensors(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) add_dense_layer(c.layer(i), d);
}

}  // namespace

Family family() { return {{"smollm3"}, "smollm3", kDefaults, convert}; }

}  // namespace bitlathe::families::smollm3
