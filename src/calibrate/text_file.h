// A file of text as the user has it: plain, or JSON records of texts and conversations.
#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "runtimes/chat_template.h"

namespace bitlathe {

struct TextRecord {
  /// Where it starts, counted from 1.
  std::size_t line;
  std::variant<std::string, Conversation> content;
  /// Images, sound and the like, which are left out.
  std::size_t other_parts = 0;
};

struct TextFile {
  std::string name;
  /// Then it has one record, without a BOM and with "\n" for every line end.
  bool is_plain;
  std::vector<TextRecord> records = {};
  /// Of what was read.
  std::size_t hash = 0;
};

/// Reads from the start, until it has about `bytes` of text.
TextFile read_text_file(const std::string& path, std::size_t bytes);

}  // namespace bitlathe
