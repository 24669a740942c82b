// Mistral's tekken.json: the special tokens, then strings of bytes by rank, as in tiktoken. It has
// no merges: any two neighbours that make a token may merge, the lowest rank first.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>
#include <tuple>
#include <unordered_map>

#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/tokenizers/splitters.h"
#include "models/tokenizers/vocabulary.h"

namespace bitlathe {
namespace {

/// The special tokens of the files that list none.
constexpr std::string_view kFirstSpecials[] = {"<unk>",
                                               "<s>",
                                               "</s>",
                                               "[INST]",
                                               "[/INST]",
                                               "[AVAILABLE_TOOLS]",
                                               "[/AVAILABLE_TOOLS]",
                                               "[TOOL_RESULTS]",
                                               "[/TOOL_RESULTS]",
                                               "[TOOL_CALLS]",
                                               "[IMG]",
                                               "<pad>",
                                               "[IMG_BREAK]",
                                               "[IMG_END]",
                                               "[PREFIX]",
                                               "[MIDDLE]",
                                               "[SUFFIX]",
                                               "[SYSTEM_PROMPT]",
                                               "[/SYSTEM_PROMPT]",
                                               "[TOOL_CONTENT]"};

/// In UTF-8. Byte-level BPE spells a byte as its Latin-1 character if that is visible, and the
/// others as the characters from U+0100 on.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  unsigned spare = 0x100;
  for (unsigned byte = 0; byte < spellings.size(); ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = visible ? byte : spare++;
    if (code >= 0x80) spellings[byte] += static_cast<char>(0xC0 | code >> 6);
    spellings[byte] += static_cast<char>(code < 0x80 ? code : 0x80 | (code & 0x3F));
  }
  return spellings;
}

void list_merges(std::span<const TokenEntry> ranked, std::vector<std::string>& merges) {
  std::unordered_map<std::string_view, std::size_t> ranks(ranked.size());
  for (const TokenEntry& token : ranked) ranks.emplace(token.text, ranks.size());
  for (const TokenEntry& token : ranked) {
    const std::string_view text = token.text;
    // The ranks of the two halves, and where they meet.
    std::vector<std::tuple<std::size_t, std::size_t, std::size_t>> ways;
    for (std::size_t cut = 1; cut < text.size(); ++cut) {
      const auto left = ranks.find(text.substr(0, cut));
      const auto right = left == ranks.end() ? left : ranks.find(text.substr(cut));
      if (right != ranks.end()) ways.emplace_back(left->second, right->second, cut);
    }
    std::ranges::sort(ways);
    for (const auto& way : ways) merges.emplace_back(text).insert(std::get<2>(way), " ");
    check_limit("tekken.json", merges.size(), limits::kVocabulary, "merges");
  }
}

}  // namespace

void read_tekken(const Json& tekken, Vocabulary& vocabulary) {
  const Json config = tekken["config"];
  const std::size_t specials =
      config["default_num_special_tokens"].count(0, vocabulary.tokens.size());
  for (std::size_t id = 0; id < specials; ++id) {
    const bool is_named = !tekken["special_tokens"] && id < std::size(kFirstSpecials);
    vocabulary.tokens[id] = {
        is_named ? std::string(kFirstSpecials[id]) : fmt::format("<SPECIAL_{}>", id),
        TokenType::Control};
  }
  for (const Json& special : tekken["special_tokens"].items()) {
    vocabulary.put(special["rank"].count(),
                   {std::string(special["token_str"].text()), TokenType::Control}, "tekken.json");
  }

  // The file lists more tokens than the model uses.
  const std::vector<Json> entries = tekken["vocab"].items();
  const std::size_t used =
      std::min(entries.size(), config["default_vocab_size"].count(specials) - specials);
  const std::array<std::string, 256> spellings = byte_spellings();
  for (std::size_t rank = 0; rank < used; ++rank) {
    TokenEntry token = {"", TokenType::Normal};
    for (const char byte : decode_base64(entries[rank]["token_bytes"])) {
      token.text += spellings[static_cast<std::uint8_t>(byte)];
    }
    check_limit("tekken.json", token.text.size(), limits::kTokenBytes, "bytes in a token");
    vocabulary.put(specials + rank, std::move(token), "tekken.json");
  }
  list_merges(std::span(vocabulary.tokens).subspan(specials, used), vocabulary.merges);
  if (vocabulary.merges.empty()) tekken["vocab"].refuse(ErrorCode::BadFile, "BPE needs merges");
  vocabulary.splitter = find_splitter(describe_split(config["pattern"].text()).append(kBytesStep),
                                      true, vocabulary, config["pattern"]);
}

}  // namespace bitlathe
