// A language model's tokenizer and chat template, as llama.cpp runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtimes/chat_template.h"

namespace bitlathe {

using Token = std::int32_t;

/// Several threads may use it at once.
class LlamaVocabulary {
 public:
  virtual ~LlamaVocabulary() = default;

  [[nodiscard]] virtual std::size_t size() const = 0;
  /// What the model expects every text to start with.
  [[nodiscard]] virtual std::optional<Token> leading_token() const = 0;
  /// BOS and EOS, whether or not the model expects them around every text.
  [[nodiscard]] virtual std::optional<Token> start_token() const = 0;
  [[nodiscard]] virtual std::optional<Token> end_token() const = 0;
  /// Whether the model says with this token that it has finished.
  [[nodiscard]] virtual bool ends_turn(Token token) const = 0;

  /// Adds no token of its own. Special tokens that the UTF-8 `text` spells out are parsed as such.
  [[nodiscard]] virtual std::vector<Token> tokenize(std::string_view text) const = 0;

  /// Null if the model has none. Throws ErrorCode::Unsupported if it has one that cannot be run.
  [[nodiscard]] virtual std::unique_ptr<ChatTemplate> chat_template() const = 0;
};

}  // namespace bitlathe
