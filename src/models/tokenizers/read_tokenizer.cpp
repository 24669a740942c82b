#include "models/tokenizers/read_tokenizer.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

bool has_class(const TokenizerFiles& files, std::initializer_list<std::string_view> starts) {
  const std::string name = files.class_name();
  return std::ranges::any_of(starts,
                             [&](std::string_view start) { return name.starts_with(start); });
}

bool has_bert_class(const TokenizerFiles& files) {
  return files.class_name() == "bert" ||
         has_class(files, {"berttokenizer", "distilbert", "electra"});
}

/// Without a tokenizer.json, the Python class decides how text is split.
[[noreturn]] void refuse_class(const TokenizerFiles& files) {
  fail(ErrorCode::Unsupported,
       "{} does not say how its \"{}\" tokenizer splits text; load it in transformers and save it "
       "again, which writes a tokenizer.json",
       files.config.tokenizer_folder().string(),
       files.settings()["tokenizer_class"].text_or(files.config.model_type()));
}

std::string_view splitter_of_class(const TokenizerFiles& files) {
  if (files.settings()["add_prefix_space"].flag_or(false)) refuse_class(files);
  if (has_class(files, {"gpt2", "roberta"})) return "gpt-2";
  if (!has_class(files, {"qwen"})) refuse_class(files);
  return has_class(files, {"qwen35"}) ? "qwen35" : "qwen2";
}

void read_tokenizer_json(const Json& tokenizer, Vocabulary& vocabulary) {
  const Json model = tokenizer["model"];
  // The oldest files do not name the type.
  const std::string_view type =
      model["type"].text_or(model["vocab"].is_array()           ? "Unigram"
                            : model["max_input_chars_per_word"] ? "WordPiece"
                                                                : "BPE");
  if (type == "BPE") {
    read_bpe(tokenizer, vocabulary);
  } else if (type == "WordPiece") {
    read_word_piece(tokenizer, vocabulary);
  } else if (type == "Unigram") {
    read_unigram(tokenizer, vocabulary);
  } else {
    refuse_tokenizer(model["type"], "bitlathe reads BPE, WordPiece and Unigram");
  }
}

Framing read_main_file(TokenizerFiles& files, Vocabulary& vocabulary) {
  if (files.has("tokenizer.json")) {
    const Json tokenizer = Json::read(files.use("tokenizer.json"));
    read_tokenizer_json(tokenizer, vocabulary);
    return {.post_processor = tokenizer["post_processor"]};
  }
  if (files.has("tokenizer.model")) {
    read_sentencepiece(files.use("tokenizer.model"), vocabulary);
    return {.adds_bos = true};
  }
  if (files.has("vocab.json") && files.has("merges.txt")) {
    vocabulary.splitter = splitter_of_class(files);
    const Json vocab = Json::read(files.use("vocab.json"));
    read_vocab_and_merges(vocab, files.read_text("merges.txt"), vocabulary);
    return {};
  }
  if (files.has("tekken.json")) {
    read_tekken(Json::read(files.use("tekken.json")), vocabulary);
    return {.adds_bos = true};
  }
  if (files.has("vocab.txt")) {
    if (!has_bert_class(files)) refuse_class(files);
    read_word_list(files.read_text("vocab.txt"), vocabulary);
    return {};
  }
  if (files.has("sentencepiece.bpe.model")) {
    if (!has_class(files, {"xlmroberta"})) refuse_class(files);
    read_fairseq_sentencepiece(files.use("sentencepiece.bpe.model"), vocabulary);
    return {};
  }
  fail(ErrorCode::BadFile,
       "{} has no tokenizer; copy in the model's tokenizer.json and tokenizer_config.json (or its "
       "tokenizer.model, tekken.json, vocab.txt, or vocab.json and merges.txt)",
       files.config.tokenizer_folder().string());
}

void read_listed_tokens(TokenizerFiles& files, Vocabulary& vocabulary) {
  if (!files.has("tokenizer.json")) {
    const Json old_list = files.json_if_present("added_tokens.json");
    for (const auto& [text, id] : old_list.members()) vocabulary.add(id.count(), text, {});
  }
  for (const auto& [number, token] : files.settings()["added_tokens_decoder"].members()) {
    const std::optional<std::size_t> id = parse_number<std::size_t>(number);
    if (!id) token.refuse(ErrorCode::BadFile, "its key must be a token's id");
    vocabulary.add(*id, token["content"].text(), token);
  }
}

void apply_bert_settings(const Json& settings, Vocabulary& vocabulary) {
  Normalization& normalization = vocabulary.normalization;
  if (settings["do_lower_case"]) {
    normalization.lowers_case = normalization.strips_accents = settings["do_lower_case"].flag();
  }
  normalization.strips_accents = settings["strip_accents"].flag_or(normalization.strips_accents);
  if (!settings["tokenize_chinese_chars"].flag_or(true)) {
    vocabulary.warnings.emplace_back(
        "the tokenizer turns off tokenize_chinese_chars, which llama.cpp cannot");
  }
}

/// transformers' classes put some settings of tokenizer_config.json before the main file's.
void apply_settings(TokenizerFiles& files, Vocabulary& vocabulary) {
  const Json& settings = files.settings();
  const Json adds_space = settings["add_prefix_space"];
  Normalization& normalization = vocabulary.normalization;
  switch (vocabulary.algorithm) {
    case Algorithm::ByteLevel:
      if (adds_space.flag_or(false)) {
        vocabulary.warnings.emplace_back(
            "tokenizer_config.json sets add_prefix_space, which llama.cpp cannot do for a "
            "byte-level tokenizer; begin each text with a space");
      }
      if (settings["fix_mistral_regex"].flag_or(false)) vocabulary.splitter = "tekken";
      if (vocabulary.splitter == "llama-bpe" && files.has("tekken.json")) {
        vocabulary.warnings.emplace_back(
            "tokenizer.json splits text as Llama 3 does, and tekken.json does not; to follow the "
            "latter, set fix_mistral_regex in tokenizer_config.json");
      }
      // Older releases of transformers save Qwen3.5's tokenizer with Qwen2's expression.
      if (vocabulary.splitter == "qwen2" && files.config.model_type().starts_with("qwen3_5")) {
        vocabulary.splitter = "qwen35";
      }
      break;
    case Algorithm::SentencePiece:
    case Algorithm::Unigram:
      if (!files.has("tokenizer.json") || has_class(files, {"llama", "xlmroberta"})) {
        normalization.adds_space = adds_space.flag_or(normalization.adds_space);
      }
      break;
    case Algorithm::WordPiece:
      if (has_bert_class(files)) apply_bert_settings(settings, vocabulary);
      break;
    case Algorithm::Gemma4:
      break;
  }
  if (vocabulary.algorithm == Algorithm::Unigram) {
    normalization.merges_spaces |= has_class(files, {"xlmroberta"});
    if (normalization.merges_spaces && !normalization.adds_space) {
      vocabulary.warnings.emplace_back(
          "the tokenizer turns off add_prefix_space, which llama.cpp cannot while it merges "
          "spaces");
    }
  }
  if (files.model_json_if_present("sentence_bert_config.json")["do_lower_case"].flag_or(false)) {
    normalization.lowers_case = true;
    if (vocabulary.algorithm == Algorithm::WordPiece) return;
    vocabulary.warnings.emplace_back(
        "sentence_bert_config.json sets do_lower_case, which llama.cpp cannot do for this "
        "tokenizer; put each text in lower case");
  }
}

}  // namespace

Framing read_tokenizer(TokenizerFiles& files, Vocabulary& vocabulary) {
  Framing framing = read_main_file(files, vocabulary);
  read_listed_tokens(files, vocabulary);
  apply_settings(files, vocabulary);
  framing.is_encoder =
      has_bert_class(files) || has_class(files, {"roberta", "xlmroberta", "camembert"});
  return framing;
}

}  // namespace bitlathe
