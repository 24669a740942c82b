// What makes a model an embedder or a reranker, in any family. See docs/embedders.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/conversion.h"

namespace bitlathe {

/// Numbered as in GGUF.
enum class Pooling : std::uint8_t { Mean = 1, First, Last, Rank };

/// What sentence-transformers runs after the model: its modules.json, and the settings beside it.
struct SentenceModules {
  /// Refuses a module that llama.cpp cannot run. All is empty if there is no modules.json.
  explicit SentenceModules(const ModelConfig& config);

  std::optional<Pooling> pooling;
  bool pools_prompt = true;
  /// The config of a LogitScore module, which scores by the logits of one or two tokens.
  Json logit_score;
  /// config_sentence_transformers.json.
  Json settings;
  std::vector<std::filesystem::path> files;
};

void set_pooling(const Conversion& c, Pooling pooling);

/// The labels of a ForSequenceClassification model, by number. Empty for other classes, and where
/// sentence-transformers pools instead.
std::vector<std::string> classifier_labels(const ModelConfig& config);
/// Sets the keys for a head in cls.output, which has a row for each label.
void describe_classifier(const Conversion& c, const std::vector<std::string>& labels);

/// Once the family has run: sets the pooling and the attention's direction, and warns of what
/// sentence-transformers does besides.
void describe_embedder(const Conversion& c);

}  // namespace bitlathe
