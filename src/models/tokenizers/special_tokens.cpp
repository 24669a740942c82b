#include "models/tokenizers/special_tokens.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

using TokenId = std::optional<std::uint32_t>;

/// Whatever the file says, llama.cpp stops at a token with one of these texts.
constexpr std::string_view kKnownStops[] = {"<|endoftext|>",
                                            "<|end_of_text|>",
                                            "<|eot_id|>",
                                            "<|eom_id|>",
                                            "<|im_end|>",
                                            "<|end|>",
                                            "<|return|>",
                                            "<|call|>",
                                            "<end_of_turn>",
                                            "<eos>",
                                            "<turn|>",
                                            "<|tool_response>",
                                            "</s>",
                                            "[e~[",
                                            "<\uFF5Cend\u2581of\u2581sentence\uFF5C>"};

/// GLM's chat template starts with this token, and its models end a turn by opening the next.
constexpr std::string_view kGlmStart = "[gMASK]";
constexpr std::string_view kGlmStops[] = {"<|user|>", "<|observation|>"};

/// Gemma 4 marks its thoughts and tool calls with these. llama.cpp leaves control tokens out of a
/// reply, and its parser must see them.
constexpr std::string_view kVisibleMarkers[] = {
    "<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", "<|\"|>"};

/// What a tokenizer puts around a text.
struct Frame {
  TokenId before;
  TokenId after;
  /// Whether two tokens part the texts of a pair, as in RoBERTa, and not one.
  bool doubles_separator = false;
};

class SpecialTokens {
 public:
  SpecialTokens(TokenizerFiles& files, const TokenIds& ids, Vocabulary& vocabulary,
                GgufMetadata& metadata)
      : files_(files),
        ids_(ids),
        vocabulary_(vocabulary),
        metadata_(metadata),
        special_map_(files.json_if_present("special_tokens_map.json")) {}

  void describe(const Framing& framing) {
    const Frame frame = read_frame(framing);
    const TokenId named_eos = named("eos", framing.adds_bos ? "</s>" : "");
    // llama.cpp appends no other token than its EOS.
    const TokenId eos = frame.after ? frame.after : named_eos;
    const TokenId bos = frame.before ? frame.before : named("bos", kGlmStart);
    if (!eos) {
      vocabulary_.warnings.emplace_back("the checkpoint names no end-of-text token (eos_token)");
    }
    // Without a BOS, llama.cpp would take some ordinary token for it.
    set("bos", bos ? bos : eos);
    set("eos", eos);
    set("unknown", unknown());
    set("padding", named("pad"));
    metadata_.set_flag("tokenizer.ggml.add_bos_token", frame.before.has_value());
    metadata_.set_flag("tokenizer.ggml.add_eos_token", frame.after.has_value());
    if (frame.before && frame.after) {
      // llama.cpp spells it so. It parts a pair by the EOS, and then by this if it is to be added.
      set("seperator", frame.after);
      set("mask",
          named("mask", vocabulary_.algorithm == Algorithm::WordPiece ? "[MASK]" : "<mask>"));
      metadata_.set_flag("tokenizer.ggml.add_sep_token", frame.doubles_separator);
    }
    if (!framing.is_encoder) describe_other_stops(eos, named_eos);
    mark_listed_tokens();
  }

 private:
  [[nodiscard]] TokenId id_of(std::string_view text) const {
    const auto found = ids_.find(text);
    return found == ids_.end() ? std::nullopt : TokenId(found->second);
  }

  [[nodiscard]] TokenId id_of(const Json& token) const {
    if (!token) return std::nullopt;
    return id_of(token.is_object() ? token["content"].text() : token.text());
  }

  /// Configs also hold ids that mean "none", such as -1.
  [[nodiscard]] std::vector<std::uint32_t> ids_in(const Json& numbers) const {
    std::vector<std::uint32_t> ids;
    for (const Json& number : one_or_many(numbers)) {
      if (number.number() >= 0 && number.count() < vocabulary_.tokens.size()) {
        ids.push_back(static_cast<std::uint32_t>(number.count()));
      }
    }
    return ids;
  }

  /// `role` is such as "bos". `usual` is the text that the tokenizer's class gives it.
  [[nodiscard]] TokenId named(const std::string& role, std::string_view usual = {}) const {
    if (const TokenId id = id_of(files_.settings()[role + "_token"])) return id;
    if (const TokenId id = id_of(special_map_[role + "_token"])) return id;
    const std::vector<std::uint32_t> ids = ids_in(files_.config[role + "_token_id"]);
    return ids.empty() ? id_of(usual) : ids[0];
  }

  [[nodiscard]] TokenId unknown() const {
    const Algorithm algorithm = vocabulary_.algorithm;
    if (algorithm != Algorithm::WordPiece && algorithm != Algorithm::Unigram) return named("unk");
    const std::vector<TokenEntry>& tokens = vocabulary_.tokens;
    const auto marked = std::ranges::find(tokens, TokenType::Unknown, &TokenEntry::type);
    if (marked != tokens.end()) return static_cast<std::uint32_t>(marked - tokens.begin());
    if (const TokenId id = named("unk", "[UNK]")) return id;
    fail(ErrorCode::BadFile, "{}: the tokenizer needs a token for unknown text (unk_token)",
         files_.config.tokenizer_folder().string());
  }

  Frame read_frame(const Framing& framing) {
    const bool is_word_piece = vocabulary_.algorithm == Algorithm::WordPiece;
    std::optional<Frame> frame = frame_of_processor(framing.post_processor);
    if (framing.is_encoder && !(frame && frame->before && frame->after)) {
      // Their classes in transformers add these, whatever the files say.
      frame = {named("cls", is_word_piece ? "[CLS]" : "<s>"),
               named("sep", is_word_piece ? "[SEP]" : "</s>"), !is_word_piece};
    }
    if (is_word_piece && !(frame && frame->before && frame->after)) {
      fail(ErrorCode::Unsupported,
           "{}: llama.cpp puts WordPiece's tokens between a cls_token and a sep_token, and the "
           "tokenizer lacks them",
           files_.config.tokenizer_folder().string());
    }
    if (frame) return *frame;
    const Json& settings = files_.settings();
    return {settings["add_bos_token"].flag_or(framing.adds_bos) ? named("bos", "<s>") : TokenId(),
            settings["add_eos_token"].flag_or(false) ? named("eos") : TokenId()};
  }

  std::optional<Frame> frame_of_processor(const Json& processor) {
    const auto token_of = [&](const Json& pair) {
      const std::vector<Json> text_and_id = pair.items();
      return text_and_id.empty() ? TokenId() : id_of(text_and_id[0]);
    };
    for (const Json& step : steps_of(processor, "processors")) {
      if (step["cls"]) {
        return Frame{token_of(step["cls"]), token_of(step["sep"]),
                     step["type"].text() == "RobertaProcessing"};
      }
      const std::vector<Json> parts = step["single"].items();
      if (parts.empty()) continue;
      // A pair has two texts and three tokens, or else four.
      const Frame frame = {id_of(parts.front()["SpecialToken"]["id"]),
                           id_of(parts.back()["SpecialToken"]["id"]),
                           step["pair"].items().size() == 6};
      if (parts.size() != 1U + frame.before.has_value() + frame.after.has_value()) {
        vocabulary_.warnings.emplace_back(
            "the tokenizer puts tokens around a text that llama.cpp will not: it adds only one "
            "before and one after");
      }
      return frame;
    }
    return std::nullopt;
  }

  /// Chat models often stop at more tokens than one, and GGUF has two more keys for them.
  void describe_other_stops(TokenId eos, TokenId named_eos) {
    const Json listed = files_.model_json_if_present("generation_config.json")["eos_token_id"];
    std::vector<std::uint32_t> stops;
    for (const std::string_view text : kGlmStops) {
      if (const TokenId id = id_of(text); id && id_of(kGlmStart)) stops.push_back(*id);
    }
    std::ranges::copy(ids_in(listed ? listed : files_.config["eos_token_id"]),
                      std::back_inserter(stops));
    for (const TokenId id : {named_eos, id_of(files_.settings()["eot_token"])}) {
      if (id) stops.push_back(*id);
    }
    std::vector<std::string_view> free_keys = {"eom", "eot"};
    std::vector<TokenId> done = {eos};
    for (const std::uint32_t id : stops) {
      const TokenEntry& token = vocabulary_.tokens[id];
      // An ordinary token here is a config's default, left from another vocabulary.
      const bool is_added =
          token.type == TokenType::Control || token.type == TokenType::UserDefined;
      if (!is_added || std::ranges::count(done, id) != 0 ||
          std::ranges::count(kKnownStops, token.text) != 0) {
        continue;
      }
      if (free_keys.empty()) {
        vocabulary_.warn_of_token("some tokens of eos_token_id", token.text,
                                  "find no key in GGUF, so llama.cpp will not stop at them");
        return;
      }
      set(free_keys.back(), id);
      free_keys.pop_back();
      done.emplace_back(id);
    }
  }

  void set(std::string_view role, TokenId id) {
    if (!id) return;
    metadata_.set(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
    make_special(id);
  }

  /// In transformers, naming a token makes it special. A borrowed word or letter is left be.
  void make_special(TokenId id) {
    if (!id) return;
    TokenEntry& token = vocabulary_.tokens[*id];
    const bool is_bracketed = (token.text.starts_with('<') && token.text.ends_with('>')) ||
                              (token.text.starts_with('[') && token.text.ends_with(']'));
    if (token.type == TokenType::Normal && is_bracketed) token.type = TokenType::Control;
  }

  void mark_listed_tokens() {
    for (const Json& source : {files_.settings(), special_map_}) {
      for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
        const Json list = source[key];
        if (list.is_object()) {
          for (const auto& [role, token] : list.members()) make_special(id_of(token));
        } else {
          for (const Json& token : one_or_many(list)) make_special(id_of(token));
        }
      }
    }
    for (const std::string_view marker : kVisibleMarkers) {
      const TokenId id = id_of(marker);
      if (id && vocabulary_.tokens[*id].type == TokenType::Control) {
        vocabulary_.tokens[*id].type = TokenType::UserDefined;
      }
    }
  }

  TokenizerFiles& files_;
  const TokenIds& ids_;
  Vocabulary& vocabulary_;
  GgufMetadata& metadata_;
  Json special_map_;
};

}  // namespace

void describe_special_tokens(TokenizerFiles& files, const Framing& framing, const TokenIds& ids,
                             Vocabulary& vocabulary, GgufMetadata& metadata) {
  SpecialTokens(files, ids, vocabulary, metadata).describe(framing);
}

}  // namespace bitlathe
