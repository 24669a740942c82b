#include "models/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "models/conversion.h"
#include "models/embedder.h"
#include "models/metadata/model_card.h"
#include "models/metadata/sampling.h"
#include "models/metadata/size_label.h"
#include "models/sources/weight_source.h"
#include "models/tokenizers/tokenizer.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// The Hub's cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
std::string model_name(const fs::path& folder) {
  std::error_code ignored;
  const fs::path whole = (fs::absolute(folder, ignored) / "").lexically_normal().parent_path();
  const std::string repository = whole.parent_path().parent_path().filename().string();
  const bool cached = repository.starts_with("models--");
  return cached ? repository.substr(repository.rfind("--") + 2) : whole.filename().string();
}

GgufModel empty_model(const fs::path& folder, std::string_view architecture,
                      std::string_view type) {
  GgufModel model = {.metadata = {}, .tensors = {}, .files = {folder / "config.json"}};
  model.metadata.set("general.architecture", architecture);
  model.metadata.set("general.type", type);
  model.metadata.set("general.name", model_name(folder));
  return model;
}

void require_tower(const ModelConfig& config) {
  if (config.family().convert_projector != nullptr && config.top()["vision_config"]) return;
  fail(ErrorCode::InvalidArgument,
       "{} is a {} model with no vision tower that bitlathe converts; leave out --mmproj",
       config.folder().string(), config.model_type());
}

void leave_out_tower(const Family& family, CheckpointWeights& weights, GgufModel& model) {
  bool found = false;
  for (const std::string_view start : family.tower) {
    found = found || weights.has_any(std::string(start));
    weights.ignore(std::string(start));
  }
  if (!found) return;
  model.warnings.emplace_back(family.convert_projector != nullptr
                                  ? "the vision tower was left out; --mmproj FILE.gguf writes it"
                                  : "the vision tower was left out; bitlathe cannot convert it");
}

void run_family(ModelConfig& config, CheckpointWeights& weights, LanguageModel& model) {
  model.text.tensors.clear();
  Conversion text(config, weights, model.text);
  config.family().convert(text);
  describe_embedder(text);
  if (!model.projector) {
    leave_out_tower(config.family(), weights, model.text);
    return;
  }
  model.projector->tensors.clear();
  Conversion projector(config, weights, *model.projector);
  projector.text_keys = &model.text.metadata;
  config.family().convert_projector(projector);
}

}  // namespace

LanguageModel read_checkpoint(const fs::path& folder, const CheckpointRequest& request) {
  ModelConfig config(folder);
  const WeightSource source(config, request.adapters);
  LanguageModel model = {empty_model(folder, config.family().architecture, "model")};
  if (request.projector) {
    require_tower(config);
    model.projector = empty_model(folder, "clip", "mmproj");
  }
  GgufModel& text = model.text;
  CheckpointWeights stand_in(config);
  run_family(config, stand_in, model);
  describe_tokenizer(config, text);
  describe_sampling(config, text);
  ModelCard(folder).describe_in(text);

  if (request.fetch_weights) request.fetch_weights();
  CheckpointWeights weights = request.tensors.empty() ? source.read(request.projector, text)
                                                      : CheckpointWeights(config, request.tensors);
  run_family(config, weights, model);
  weights.report(text.warnings);
  describe_size(text);
  const auto is_model = [](const Json::Member& use) { return use.first.starts_with("AutoModel"); };
  if (std::ranges::any_of(config.top()["auto_map"].members(), is_model)) {
    text.warnings.push_back(
        fmt::format("the checkpoint brings its own Python code (auto_map), and is converted as a "
                    "plain {} model",
                    config.model_type()));
  }
  if (model.projector) {
    // A run has one list of each.
    GgufModel& projector = *model.projector;
    text.files.insert(text.files.end(), projector.files.begin() + 1, projector.files.end());
    text.warnings.insert(text.warnings.end(), projector.warnings.begin(), projector.warnings.end());
    projector.files = text.files;
    projector.warnings.clear();
  }
  return model;
}

}  // namespace bitlathe
