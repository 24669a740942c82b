#include "models/embedder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "models/known_architectures.h"

namespace bitlathe {
namespace {

struct PoolingMode {
  std::string_view name;
  /// The flag that older releases of sentence-transformers write instead.
  std::string_view flag;
  Pooling pooling;
};

constexpr PoolingMode kPoolingModes[] = {
    {"mean", "pooling_mode_mean_tokens", Pooling::Mean},
    {"cls", "pooling_mode_cls_token", Pooling::First},
    {"lasttoken", "pooling_mode_lasttoken", Pooling::Last},
};

/// Those whose layers all attend to the whole text, so that dropping the causal mask is enough.
constexpr std::string_view kMayLookAhead =
    "bert llama mistral3 qwen2 qwen3 qwen3moe qwen3vl qwen3vlmoe";

Pooling read_pooling(const Json& settings) {
  // Each mode that is asked for, and the value that asks.
  std::vector<Json::Member> modes;
  if (const Json named = settings["pooling_mode"]) {
    for (const Json& mode : named.is_array() ? named.items() : std::vector{named}) {
      modes.emplace_back(mode.text(), mode);
    }
  } else {
    for (const Json::Member& member : settings.members()) {
      if (member.first.starts_with("pooling_mode_") && member.second.flag_or(false)) {
        modes.push_back(member);
      }
    }
  }
  if (modes.empty()) return Pooling::Mean;
  for (const PoolingMode& mode : kPoolingModes) {
    const std::string_view asked = modes[0].first;
    if (modes.size() == 1 && (asked == mode.name || asked == mode.flag)) return mode.pooling;
  }
  modes.back().second.refuse(ErrorCode::Unsupported,
                             "llama.cpp pools in just one way: mean, cls or lasttoken");
}

Json read_module(const ModelConfig& config, const Json& module,
                 std::vector<std::filesystem::path>& files) {
  const std::string_view name = module["path"].text();
  const std::filesystem::path path = config.folder() / name / "config.json";
  if (name.empty() || name.starts_with('.') || contains(name, "/") || !is_present(path)) {
    module["path"].refuse(ErrorCode::BadFile,
                          "the checkpoint must have that subfolder, with the module's config.json");
  }
  return Json::read(files.emplace_back(path));
}

void warn_of_sentence_settings(const Conversion& c, const SentenceModules& modules) {
  std::vector<std::string> prompts;
  for (const auto& [name, prompt] : modules.settings["prompts"].members()) {
    if (prompt.text_or("").empty()) continue;
    prompts.push_back(fmt::format("{} is {}", json_quoted(name), json_quoted(prompt.text())));
  }
  if (!prompts.empty()) {
    c.warn(fmt::format("GGUF holds no prompts, so put them before your texts yourself: {}",
                       fmt::join(prompts, ", ")));
  }
  if (!modules.pools_prompt) {
    c.warn("the pooling turns off include_prompt, and llama.cpp pools a prompt's tokens too");
  }
  if (const Json width = modules.settings["truncate_dim"]) {
    c.warn(fmt::format("llama.cpp has no truncate_dim, so keep the first {} values of each vector",
                       width.count()));
  }
}

}  // namespace

SentenceModules::SentenceModules(const ModelConfig& config) {
  const std::filesystem::path list = config.folder() / "modules.json";
  if (!is_present(list)) return;
  for (const Json& module : Json::read(files.emplace_back(list)).items()) {
    // The classes have moved between packages of the library.
    const std::string_view type = module["type"].text();
    const std::string_view name =
        type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (name == "Pooling") {
      const Json own = read_module(config, module, files);
      pooling = read_pooling(own);
      pools_prompt = own["include_prompt"].flag_or(true);
    } else if (name == "LogitScore") {
      logit_score = read_module(config, module, files);
    } else if (name != "Transformer" && name != "Normalize" && name != "Dropout") {
      module["type"].refuse(ErrorCode::Unsupported,
                            "llama.cpp cannot run that module; to get what goes into it, take it "
                            "and those after it out of the list");
    }
  }
  const std::filesystem::path beside = config.folder() / "config_sentence_transformers.json";
  if (is_present(beside)) settings = Json::read(files.emplace_back(beside));
}

void set_pooling(const Conversion& c, Pooling pooling) {
  c.set_size("pooling_type", static_cast<std::size_t>(pooling));
}

std::vector<std::string> classifier_labels(const ModelConfig& config) {
  const std::vector<Json> classes = config.top()["architectures"].items();
  if (classes.empty() || !classes[0].text().ends_with("ForSequenceClassification") ||
      SentenceModules(config).pooling) {
    return {};
  }
  const std::vector<Json::Member> named = config.top()["id2label"].members();
  const Json count = config.top()["num_labels"];
  // transformers leaves its default of two labels unsaid.
  const std::size_t unnamed = count ? count.count(1, limits::kWidth) : 2;
  std::vector<std::string> labels(named.empty() ? unnamed : named.size());
  for (std::size_t i = 0; i < labels.size(); ++i) labels[i] = fmt::format("LABEL_{}", i);
  for (const auto& [key, label] : named) {
    const std::size_t number = parse_number<std::size_t>(key).value_or(SIZE_MAX);
    if (number >= labels.size()) label.refuse(ErrorCode::BadFile, "labels must count from 0");
    if (label.is_text()) labels[number] = label.text();
  }
  return labels;
}

void describe_classifier(const Conversion& c, const std::vector<std::string>& labels) {
  set_pooling(c, Pooling::Rank);
  GgufMetadata& metadata = c.model().metadata;
  metadata.set_array(*metadata.text("general.architecture") + ".classifier.output_labels",
                     std::vector<std::string_view>(labels.begin(), labels.end()));
}

void describe_embedder(const Conversion& c) {
  GgufModel& model = c.model();
  const std::string architecture = *model.metadata.text("general.architecture");
  if (!c.config["is_causal"].flag_or(true)) {
    if (!lists_word(kMayLookAhead, architecture)) refuse_setting(c.config["is_causal"], "true");
    c.set_flag("attention.causal", false);
  }
  const SentenceModules modules(c.config);
  if (c.has_weights()) {
    model.files.insert(model.files.end(), modules.files.begin(), modules.files.end());
  }
  if (modules.pooling) {
    set_pooling(c, *modules.pooling);
    warn_of_sentence_settings(c, modules);
  } else if (modules.logit_score && !model.metadata.integer(architecture + ".pooling_type")) {
    c.warn(
        "llama.cpp cannot run the LogitScore module for this family, so the file is a plain "
        "language model; take the score from its logits");
  }
}

}  // namespace bitlathe
