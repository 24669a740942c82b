// A checkpoint's README.md, whose front matter the Hub reads as YAML.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "files/gguf/gguf.h"

namespace bitlathe {

/// Reads the keys at the top level whose value is a text or a list of texts. All else is passed
/// over, and a card that is missing, malformed or unreadable is as good as empty.
class ModelCard {
 public:
  explicit ModelCard(const std::filesystem::path& folder);

  /// The items of a list, or the value alone.
  [[nodiscard]] std::vector<std::string_view> values(const std::string& key) const;
  /// The whole file, or the start of a long one.
  [[nodiscard]] const std::string& text() const { return text_; }

  /// Adds the licence, base models, data sets, tags and languages, and the file.
  void describe_in(GgufModel& model) const;

 private:
  std::filesystem::path path_;
  std::string text_;
  std::map<std::string, std::vector<std::string>> fields_;
};

}  // namespace bitlathe
