#include "models/model_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "core/fail.h"
#include "files/io/limits.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

/// llama.cpp keeps sizes in 32 bits.
constexpr std::size_t kLargestSize = INT32_MAX;

float positive(const Json& value) {
  const double number = value.number();
  if (number < 1e-30 || number > 1e30) {
    value.refuse(ErrorCode::BadFile, "a number above 0 that fits in a float is needed");
  }
  return static_cast<float>(number);
}

[[noreturn]] void refuse_setting(const Json& setting, std::string_view runs) {
  setting.refuse(ErrorCode::Unsupported,
                 fmt::format("llama.cpp runs this family only with {}, so a GGUF file would be "
                             "another model",
                             runs));
}

Json read_config(const std::filesystem::path& folder) {
  if (is_present(folder / "config.json")) return Json::read(folder / "config.json");
  if (is_present(folder / "adapter_config.json")) {
    fail(ErrorCode::Unsupported,
         "{} holds an adapter, not a whole model; merge it into its base model (PEFT's "
         "merge_and_unload) and save that",
         folder.string());
  }
  fail(ErrorCode::BadFile,
       "{} has no config.json; a GGUF file is made from a whole checkpoint, with its config and "
       "tokenizer, or from another GGUF file",
       folder.string());
}

}  // namespace

ModelConfig::ModelConfig(const std::filesystem::path& folder)
    : config_(read_config(folder)), family_(find_family(config_["model_type"].text_or(""))) {
  if (family_ == nullptr) {
    config_["model_type"].refuse(ErrorCode::Unsupported,
                                 fmt::format("bitlathe reads {} checkpoints; for any other, {}",
                                             family_names(), kConverterRoute));
  }
  if (const Json quantization = config_["quantization_config"]) {
    (quantization["quant_method"] ? quantization["quant_method"] : quantization)
        .refuse(ErrorCode::Unsupported,
                "this checkpoint is already quantized, so start from the F32, F16 or BF16 one");
  }
  defaults_ = Json::parse(family_->defaults, "the defaults");

  const ModelConfig& config = *this;
  const ConfigKeys& keys = family_->design->keys;
  const auto size_or = [&](std::string_view name, std::size_t otherwise) {
    return config[name] ? config[name].count(1, kLargestSize) : otherwise;
  };
  layers_ = config[keys.layers].count(1, limits::kLayers);
  vocabulary_ = config["vocab_size"].count(1, limits::kVocabulary);
  positions_ = config[keys.positions].count(1, kLargestSize);
  width_ = config[keys.width].count(1, limits::kWidth);
  heads_ = config[keys.heads].count(1, limits::kWidth);
  feed_forward_ = size_or(keys.feed_forward, 4 * width_);
  const bool rotary = family_->design->rotary;
  key_heads_ = rotary ? size_or("num_key_value_heads", heads_) : heads_;
  head_size_ =
      rotary && config["head_dim"] ? config["head_dim"].count(1, limits::kWidth) : width_ / heads_;

  if (heads_ % key_heads_ != 0) {
    config[keys.heads].refuse(ErrorCode::BadFile,
                              fmt::format("a multiple of the {} key heads is needed", key_heads_));
  }
  if (head_size_ == 0 || (rotary && head_size_ % 2 != 0) ||
      (family_->heads_fill_width && heads_ * head_size_ != width_)) {
    config[keys.heads].refuse(ErrorCode::Unsupported,
                              fmt::format("llama.cpp cannot run heads of size {} in a {} model of "
                                          "width {}",
                                          head_size_, family_->model_type, width_));
  }
}

Json ModelConfig::operator[](std::string_view key) const {
  return config_.has(key) || !defaults_.has(key) ? config_[key] : defaults_[key];
}

std::size_t ModelConfig::size_of(Dim dim) const {
  switch (dim) {
    case Dim::Tokens:
      return vocabulary_;
    case Dim::Positions:
      return positions_;
    case Dim::Width:
      return width_;
    case Dim::FusedQkv:
      return (heads_ + 2 * key_heads_) * head_size_;
    case Dim::Queries:
      return heads_ * head_size_;
    case Dim::Keys:
      return key_heads_ * head_size_;
    case Dim::Head:
      return head_size_;
    case Dim::FeedForward:
      return feed_forward_;
    case Dim::None:
      break;
  }
  return 1;
}

std::string ModelConfig::key(std::string_view name) const {
  return fmt::format("{}.{}", family_->architecture, name);
}

void ModelConfig::describe_in(GgufModel& model) const {
  check_settings(model);
  const Design& design = *family_->design;
  const auto set_size = [&](std::string_view name, std::size_t size) {
    model.metadata.set(key(name), static_cast<std::uint32_t>(size));
  };
  set_size("block_count", layers_);
  set_size("context_length", positions_);
  set_size("embedding_length", width_);
  set_size("feed_forward_length", feed_forward_);
  set_size("vocab_size", vocabulary_);
  set_size("attention.head_count", heads_);
  model.metadata.set(key(design.gguf_epsilon_key), positive((*this)[design.keys.epsilon]));
  if (!design.rotary) return;
  set_size("attention.head_count_kv", key_heads_);
  set_size("attention.key_length", head_size_);
  set_size("attention.value_length", head_size_);
  set_size("rope.dimension_count", head_size_);
  describe_rotation(model);
}

void ModelConfig::check_settings(GgufModel& model) const {
  const ModelConfig& config = *this;
  const Design& design = *family_->design;
  const Json activation = config[design.keys.activation];
  if (activation && std::ranges::count(design.activations, activation.text()) == 0) {
    refuse_setting(activation, design.activations[0]);
  }
  const Json fixed = Json::parse(family_->fixed_flags, "the fixed flags");
  for (const auto& [name, value] : fixed.members()) {
    if (config[name].flag_or(value.flag()) != value.flag()) {
      refuse_setting(config[name], fmt::to_string(value.flag()));
    }
  }

  const bool slides =
      defaults_.has("sliding_window") && config["sliding_window"] &&
      (!defaults_.has("use_sliding_window") || config["use_sliding_window"].flag_or(false));
  if (slides && config["sliding_window"].count() < positions_) {
    model.warnings.push_back(fmt::format(
        "llama.cpp ignores this model's sliding_window, so its results differ past {} tokens",
        config["sliding_window"].count()));
  }
  if (config["auto_map"]["AutoModelForCausalLM"]) {
    model.warnings.push_back(
        fmt::format("the checkpoint brings its own Python code (auto_map), and is converted as a "
                    "plain {} model",
                    family_->model_type));
  }
}

void ModelConfig::describe_rotation(GgufModel& model) const {
  // Older configs have rope_scaling, with the base beside it; newer ones have rope_parameters.
  const Json scaling = config_["rope_scaling"];
  const Json rope = scaling.members().empty() ? config_["rope_parameters"] : scaling;
  const auto setting = [&](std::string_view name) {
    return rope[name] ? rope[name] : config_[name];
  };

  if (setting("partial_rotary_factor").number_or(1) != 1) {
    refuse_setting(setting("partial_rotary_factor"), "whole heads rotated");
  }
  if (rope["full_attention"]) refuse_setting(rope, "one rotation for all layers");
  const float base = setting("rope_theta") ? positive(setting("rope_theta")) : 10000.0F;
  model.metadata.set(key("rope.freq_base"), base);

  const Json type = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  const std::string_view kind = type.text_or("default");
  if (kind == "linear") {
    model.metadata.set(key("rope.scaling.type"), kind);
    model.metadata.set(key("rope.scaling.factor"), positive(rope["factor"]));
  } else if (kind == "yarn") {
    describe_yarn(rope, model);
  } else if (kind == "llama3" && family_->architecture == "llama") {
    model.tensors.push_back(llama3_frequencies(rope, base));
  } else if (kind == "dynamic") {
    model.warnings.push_back(fmt::format(
        "llama.cpp has no dynamic rope scaling, so its results differ past {} tokens", positions_));
  } else if (kind != "default") {
    refuse_setting(type, "default, linear or yarn rope (and llama3 for Llama and Mistral)");
  }
}

std::size_t ModelConfig::original_positions(const Json& rope) const {
  constexpr std::string_view kName = "original_max_position_embeddings";
  const Json original = config_[kName] ? config_[kName] : rope[kName];
  return original ? original.count(1, kLargestSize) : positions_;
}

void ModelConfig::describe_yarn(const Json& rope, GgufModel& model) const {
  if (rope["beta_fast"].number_or(32) != 32) refuse_setting(rope["beta_fast"], "32");
  if (rope["beta_slow"].number_or(1) != 1) refuse_setting(rope["beta_slow"], "1");
  if (!rope["truncate"].flag_or(true)) refuse_setting(rope["truncate"], "true");

  const std::size_t original = original_positions(rope);
  const float factor = rope["factor"]
                           ? positive(rope["factor"])
                           : static_cast<float>(positions_) / static_cast<float>(original);
  if (factor < 1) refuse_setting(rope["factor"], "a factor of 1 or more");
  model.metadata.set(key("rope.scaling.type"), "yarn");
  model.metadata.set(key("rope.scaling.factor"), factor);
  model.metadata.set(key("rope.scaling.original_context_length"),
                     static_cast<std::uint32_t>(original));

  // llama.cpp always applies gain(1), so the file holds what is wanted beyond that.
  const auto gain = [&](double slope) { return 1 + 0.1 * slope * std::log(double{factor}); };
  double wanted = gain(1);
  if (rope["attention_factor"]) {
    wanted = positive(rope["attention_factor"]);
  } else if (rope["mscale"].number_or(0) != 0 && rope["mscale_all_dim"].number_or(0) != 0) {
    wanted = gain(positive(rope["mscale"])) / gain(positive(rope["mscale_all_dim"]));
  }
  if (wanted != gain(1)) {
    model.metadata.set(key("rope.scaling.attn_factor"), static_cast<float>(wanted / gain(1)));
  }
}

/// What each frequency is divided by: 1 for short waves, `factor` for long, and a blend between.
StoredTensor ModelConfig::llama3_frequencies(const Json& rope, double base) const {
  const double factor = positive(rope["factor"]);
  const double low = positive(rope["low_freq_factor"]);
  const double high = positive(rope["high_freq_factor"]);
  const auto original = static_cast<double>(original_positions(rope));
  std::vector<float> divisors(head_size_ / 2);
  for (std::size_t pair = 0; pair < divisors.size(); ++pair) {
    const double exponent = static_cast<double>(pair) / static_cast<double>(divisors.size());
    const double turns = original / (2 * std::numbers::pi * std::pow(base, exponent));
    const double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    divisors[pair] = static_cast<float>(1 / ((1 - kept) / factor + kept));
  }
  return {"rope_freqs.weight", TensorMeta::from_shape({divisors.size()}, DType::F32),
          [divisors](std::size_t offset, std::span<std::byte> out) {
            std::memcpy(out.data(), std::as_bytes(std::span(divisors)).data() + offset, out.size());
          }};
}

}  // namespace bitlathe
