#include "models/metadata/sampling.h"

#include <fmt/ranges.h>

#include <cmath>
#include <string>
#include <vector>

#include "files/io/paths.h"

namespace bitlathe {
namespace {

struct SamplingKey {
  std::string_view setting;
  /// Within general.sampling.
  std::string_view key;
  bool is_whole = false;
};

/// Those after the first five are llama.cpp's own, which some publishers add.
constexpr SamplingKey kSamplingKeys[] = {
    {"temperature", "temp"},
    {"top_k", "top_k", true},
    {"top_p", "top_p"},
    {"min_p", "min_p"},
    {"repetition_penalty", "penalty_repeat"},
    {"penalty_repeat", "penalty_repeat"},
    {"penalty_last_n", "penalty_last_n", true},
    {"xtc_probability", "xtc_probability"},
    {"xtc_threshold", "xtc_threshold"},
    {"mirostat", "mirostat", true},
    {"mirostat_tau", "mirostat_tau"},
    {"mirostat_eta", "mirostat_eta"},
};

/// Settings that change what a model says and have no key, each with the value that does nothing.
constexpr std::string_view kSettingsWithoutKeys = R"({
    "num_beams": 1, "typical_p": 1, "top_h": 1, "epsilon_cutoff": 0, "eta_cutoff": 0,
    "penalty_alpha": 0, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0,
    "forced_bos_token_id": -1, "forced_eos_token_id": -1, "bad_words_ids": [], "sequence_bias": [],
    "begin_suppress_tokens": [], "stop_strings": [], "exponential_decay_length_penalty": []})";

void describe_setting(const Json& value, const SamplingKey& row, GgufMetadata& metadata) {
  const std::string key = fmt::format("general.sampling.{}", row.key);
  const double number = value.number();
  if (std::abs(number) > double{kLargestSize}) value.refuse(ErrorCode::BadFile, "it is too large");
  if (row.is_whole) {
    metadata.set_signed(key, static_cast<std::int32_t>(number));
  } else {
    metadata.set(key, static_cast<float>(number));
  }
}

void describe_suppressed(const Json& list, GgufMetadata& metadata) {
  std::vector<std::int32_t> ids;
  for (const Json& id : list.items())
    ids.push_back(static_cast<std::int32_t>(id.count(0, kLargestSize)));
  if (!ids.empty()) metadata.set_array("tokenizer.ggml.suppress_tokens", ids);
}

}  // namespace

void describe_sampling(const ModelConfig& config, GgufModel& model) {
  const std::filesystem::path path = config.folder() / "generation_config.json";
  if (!is_present(path)) return;
  const Json settings = Json::read(path);
  std::vector<std::string_view> dropped;
  // A default of the wrong kind is no reason to refuse a model.
  const auto carry = [&](std::string_view name, const auto& describe) {
    const Json value = settings[name];
    try {
      if (value) describe(value);
    } catch (const Error&) {
      dropped.push_back(name);
    }
  };
  for (const SamplingKey& row : kSamplingKeys) {
    carry(row.setting, [&](const Json& value) { describe_setting(value, row, model.metadata); });
  }
  carry("do_sample", [&](const Json& value) {
    if (!value.flag()) model.metadata.set("general.sampling.temp", 0.0F);
  });
  carry("suppress_tokens", [&](const Json& value) { describe_suppressed(value, model.metadata); });

  const Json idle_values = Json::parse(kSettingsWithoutKeys, "the settings without keys");
  for (const Json::Member& idle : idle_values.members()) {
    carry(idle.first, [&](const Json& value) {
      if (idle.second.is_array() ? !value.items().empty()
                                 : value.number() != idle.second.number()) {
        dropped.push_back(idle.first);
      }
    });
  }
  if (dropped.empty()) return;
  model.warnings.push_back(
      fmt::format("GGUF cannot hold these settings of generation_config.json, so give them to the "
                  "runtime yourself: {}",
                  fmt::join(dropped, ", ")));
}

}  // namespace bitlathe
