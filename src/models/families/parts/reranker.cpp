#include "models/families/parts/reranker.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "models/embedder.h"
#include "models/metadata/model_card.h"
#include "models/tokenizers/tokenizer.h"

namespace bitlathe::families {
namespace {

/// The words that Qwen's rerankers were trained with.
constexpr std::string_view kRerankerTask =
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    "provided. Note that the answer can only be \"yes\" or \"no\".";
constexpr std::string_view kRerankerInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";

/// As first published, their config and weights are those of any language model.
bool is_named_qwen_reranker(const Conversion& c, const ModelCard& card) {
  std::vector<std::string_view> names = card.values("base_model");
  const std::string own = c.model().metadata.text("general.name").value_or("");
  names.emplace_back(own);
  const auto says_so = [](std::string_view name) {
    return contains(lower_case(name), "qwen3-reranker");
  };
  return std::ranges::any_of(names, says_so) || contains(card.text(), "\n# Qwen3-Reranker");
}

/// llama-server fills in {query} and {document}, and renders no Jinja here.
void add_qwen_prompt(const Conversion& c, const Json& settings) {
  const Json instruction = settings["prompts"][settings["default_prompt_name"].text_or("")];
  add_chat_template(
      c.model().metadata, "rerank",
      fmt::format("<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n<Instruct>: {}\n"
                  "<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
                  "<|im_start|>assistant\n<think>\n\n</think>\n\n",
                  kRerankerTask, instruction.text_or(kRerankerInstruction)));
}

void describe_prompt(const Conversion& c, const Json& settings, bool is_named, bool asks_model) {
  const GgufMetadata& metadata = c.model().metadata;
  if (metadata.find("tokenizer.chat_template.rerank") != nullptr) return;
  const bool is_known =
      is_named || contains(metadata.text("tokenizer.chat_template").value_or(""), kRerankerTask);
  if (is_known || asks_model) add_qwen_prompt(c, settings);
  if (is_known) return;
  c.warn(fmt::format(
      "llama-server will {}; for another prompt, write it with {{query}} and {{document}} in the "
      "checkpoint's additional_chat_templates/rerank.jinja",
      asks_model ? "rerank with Qwen3-Reranker's prompt"
                 : "join query and document with no prompt"));
}

/// The softmax of a score and a zero is that score's sigmoid.
StoredTensor with_zero_row(StoredTensor row) {
  StoredTensor zeros = filled(row.meta.shape(), 0);
  return concatenated({std::move(row), std::move(zeros)}, 0);
}

void add_score_head(const Conversion& c, const Decoder& d, std::vector<std::string> labels) {
  StoredTensor head = c.take("score.weight", {labels.size(), d.width});
  if (labels.size() == 1) {
    head = with_zero_row(std::move(head));
    labels.push_back("not " + labels[0]);
  }
  c.add_f32("cls.output.weight", std::move(head));
  describe_classifier(c, labels);
}

/// The head is the rows of the output layer for the two answers.
void add_answer_head(const Conversion& c, const Decoder& d, const Json& logit_score) {
  const Shape shape = {d.vocabulary, d.width};
  const StoredTensor output =
      c.take(c.has("lm_head.weight") ? "lm_head.weight" : "embed_tokens.weight", shape);
  const auto row = [&](std::string_view key, std::string_view word) {
    if (logit_score) return sliced(output, 0, logit_score[key].count(0, d.vocabulary - 1), 1);
    if (const auto id = find_token(c.model().metadata, word)) return sliced(output, 0, *id, 1);
    fail(ErrorCode::BadFile,
         "{} is named as a Qwen3-Reranker, and its tokenizer has no token \"{}\" to answer with",
         c.config.folder().string(), word);
  };
  StoredTensor yes = row("true_token_id", "yes");
  c.add_f32("cls.output.weight",
            logit_score && !logit_score["false_token_id"]
                ? with_zero_row(std::move(yes))
                : concatenated({std::move(yes), row("false_token_id", "no")}, 0));
  describe_classifier(c, {"yes", "no"});
}

}  // namespace

void add_qwen_heads(const Conversion& c, const Decoder& d) {
  const std::vector<std::string> labels = classifier_labels(c.config);
  if (labels.empty()) add_head(c, d);
  const SentenceModules modules(c.config);
  // The first run has no tokenizer yet.
  if (modules.pooling || !c.has_weights()) return;

  const ModelCard card(c.config.folder());
  const bool is_named = is_named_qwen_reranker(c, card);
  if (!labels.empty()) {
    add_score_head(c, d, labels);
  } else if (modules.logit_score || is_named) {
    add_answer_head(c, d, modules.logit_score);
  } else {
    if (std::ranges::count(card.values("pipeline_tag"), "text-ranking") != 0) {
      c.warn(
          "the model card says text-ranking, and no LogitScore module says how the model scores, "
          "so the file is a plain language model");
    }
    return;
  }
  describe_prompt(c, modules.settings, is_named, labels.empty());
}

}  // namespace bitlathe::families
