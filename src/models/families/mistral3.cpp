// Mistral 3 joins a Pixtral vision tower to a text model of type mistral or ministral3. The latter
// is Mistral with queries that grow with their position, and also stands alone.
#include <fmt/format.h>

#include <vector>

#include "core/fail.h"
#include "models/families/parts/rope.h"
#include "models/families/parts/vision.h"
#include "models/tokenizers/tokenizer.h"

namespace bitlathe::families::mistral3 {
namespace {

/// Those of a text_config of type mistral.
constexpr std::string_view kDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6, "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2})";

/// For a config with no text_config at all.
constexpr std::string_view kSmallDefaults = R"({
    "vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40,
    "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": null})";

constexpr std::string_view kMinistralDefaults = R"({
    "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128,
    "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": null,
    "pad_token_id": 11,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
                        "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
                        "llama_4_scaling_beta": 0.1}})";

constexpr std::string_view kOuterDefaults = R"({
    "spatial_merge_size": 2, "vision_feature_layer": -1})";

constexpr std::string_view kVisionDefaults = R"({
    "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
    "num_attention_heads": 16, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"})";

constexpr std::string_view kProcessorDefaults = R"({
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711], "size": {"longest_edge": 1024}})";

/// Queries are multiplied by 1 + beta * ln(1 + floor(position / original length)).
void describe_query_growth(const Conversion& c, const Rope& rope) {
  if (!rope.parameters) rope.parameters.refuse(ErrorCode::BadFile, "an object is needed");
  const Json beta = rope.parameters["llama_4_scaling_beta"];
  if (beta.number_or(0) == 0) return;
  c.set_number("attention.temperature_scale", positive(beta));
  c.set_size("rope.scaling.original_context_length",
             rope.parameters["original_max_position_embeddings"].count(1, kLargestSize));
}

void convert(Conversion& c) {
  const bool is_ministral = c.config["model_type"].text_or("") == "ministral3";
  if (is_ministral) {
    c.config.add_defaults(kMinistralDefaults);
  } else if (!c.config.top()["text_config"]) {
    c.config.add_defaults(kSmallDefaults);
  } else if (c.config["model_type"].text_or("mistral") != "mistral") {
    c.config["model_type"].refuse(
        ErrorCode::Unsupported,
        fmt::format("bitlathe reads mistral and ministral3 here; for any other, {}",
                    kConverterRoute));
  }
  Decoder d = read_decoder(c.config);
  d.rotates_neighbours = true;
  require_silu(c.config);
  warn_of_sliding_window(c, d);
  describe_decoder(c, d);
  const Rope rope = read_rope(c.config, d.head_size);
  describe_rope(c, rope, {.frequency_factors = true, .yarn_betas = true});
  if (is_ministral) describe_query_growth(c, rope);

  add_embedding(c, d);
  add_norm(c, d, "norm", "output_norm");
  add_head(c, d);
  for (std::size_t i = 0; i < d.layers; ++i) add_dense_layer(c.layer(i), d);
}

/// How many layers come before the one state that the projector takes.
std::size_t layers_in_use(const Json& setting, std::size_t layers) {
  const std::vector<Json> taken = setting.is_array() ? setting.items() : std::vector{setting};
  const auto all = static_cast<double>(layers);
  const double index = taken.size() == 1 ? taken[0].number() : 0;
  const double used = index < 0 ? all + 1 + index : index;
  if (used < 1 || used > all) refuse_setting(setting, "the output of one of the tower's layers");
  return static_cast<std::size_t>(used);
}

void add_pixtral_layer(const Scope& layer, const VisionTower& tower) {
  const Shape square = {tower.width, tower.width};
  const std::size_t head_size = tower.width / tower.heads;
  layer.copy("attention_norm.weight", "ln1.weight", {tower.width});
  const Scope attention = layer.in("attention.", "attn_");
  attention.add("q.weight", with_paired_rows(attention.take("q_proj.weight", square), head_size));
  attention.add("k.weight", with_paired_rows(attention.take("k_proj.weight", square), head_size));
  attention.copy("v_proj.weight", "v.weight", square);
  attention.copy("o_proj.weight", "out.weight", square);
  layer.copy("ffn_norm.weight", "ln2.weight", {tower.width});
  add_feed_forward(layer.in("feed_forward."), tower.width, tower.feed_forward);
}

/// llama.cpp ends each row of an image with this token's embedding, which the projector must hold.
void add_row_break(const Conversion& c, std::size_t width) {
  if (!c.has_weights()) return;
  const auto id = find_token(*c.text_keys, "[IMG_BREAK]");
  if (!id) {
    fail(ErrorCode::BadFile, "{}: the tokenizer has no token [IMG_BREAK], which images need",
         c.config.tokenizer_folder().string());
  }
  const StoredTensor table =
      c.take(c.has("embed_tokens.weight") ? "embed_tokens.weight" : "lm_head.weight",
             {c.config.vocabulary_size(), width});
  c.add("v.token_embd.img_break", selected(table, 0, *id));
}

void convert_projector(Conversion& c) {
  const Settings outer(c.config.top(), kOuterDefaults);
  const Settings vision(c.config.top()["vision_config"], kVisionDefaults);
  vision.require_text("model_type", {"pixtral"});
  vision.require_text("hidden_act", {"silu", "gelu", "gelu_new", "gelu_pytorch_tanh"});
  outer.require_text("projector_hidden_act", {"gelu", "gelu_new", "gelu_pytorch_tanh"});
  require_axial_rope(vision, 10000);
  VisionTower tower = read_tower(c, vision, "pixtral", 1e-5F);
  if (tower.width % (4 * tower.heads) != 0) {
    refuse_setting(vision["num_attention_heads"], "heads whose size is a multiple of 4");
  }
  const std::size_t stored_layers = tower.layers;
  tower.layers = layers_in_use(outer["vision_feature_layer"], stored_layers);
  const std::size_t merged = outer.size("spatial_merge_size", tower.image_size / tower.patch_size);

  const Settings processor =
      read_image_processor(c, kProcessorDefaults,
                           fmt::format(R"({{"size": {{"longest_edge": {}}}}})", tower.image_size));
  describe_vision(c, tower, processor);
  c.set_flag(vision["hidden_act"].text() == "silu" ? "use_silu" : "use_gelu", true);
  c.set_size("vision.spatial_merge_size", merged);
  const Json size = processor["size"];
  if (size.is_object() && size["longest_edge"]) {
    c.set_size("vision.preproc_image_size", size["longest_edge"].count(1, kLargestImage));
  } else {
    c.warn(
        "the image processor's size has no longest_edge, so llama.cpp scales images its own way");
  }

  const std::size_t width = tower.width;
  const Scope v = c.in("vision_tower.", "v.");
  v.add_f32("patch_embd.weight",
            v.take("patch_conv.weight", {width, 3, tower.patch_size, tower.patch_size}));
  v.copy("ln_pre.weight", "pre_ln.weight", {width});
  for (std::size_t i = 0; i < stored_layers; ++i) {
    const Scope layer = v.layer(i, "transformer.layers.");
    if (i < tower.layers) {
      add_pixtral_layer(layer, tower);
    } else {
      layer.ignore("");
    }
  }

  const Scope mm = c.in("multi_modal_projector.", "mm.");
  mm.copy("norm.weight", "input_norm.weight", {width});
  mm.copy("patch_merger.merging_layer.weight", "patch_merger.weight",
          {width, width * merged * merged});
  const bool biased = outer.flag("multimodal_projector_bias");
  add_linear(mm, "linear_1", "1", {tower.output_width, width}, biased);
  add_linear(mm, "linear_2", "2", {tower.output_width, tower.output_width}, biased);
  add_row_break(c, tower.output_width);
}

}  // namespace

Family family() {
  return {.model_types = {"mistral3", "ministral3"},
          .architecture = "mistral3",
          .defaults = kDefaults,
          .convert = convert,
          .tower = {"vision_tower.", "multi_modal_projector."},
          .convert_projector = convert_projector};
}

}  // namespace bitlathe::families::mistral3
