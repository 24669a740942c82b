// JSON that users supply, read within limits, with errors that name the file and the key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bitlathe/error.h"

namespace bitlathe {

/// One value of a document. Texts that it gives last as long as any value of that document.
/// Asking for a kind that the value is not of is an error.
class Json {
 public:
  using Member = std::pair<std::string_view, Json>;

  /// The top of a document that does not exist.
  Json() = default;
  static Json read(const std::filesystem::path& path);
  /// `source` names the text in messages.
  static Json parse(std::string_view text, std::string source);

  /// False for null, and for what a missing key gives.
  explicit operator bool() const;
  [[nodiscard]] bool is_flag() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_array() const;
  [[nodiscard]] bool is_object() const;

  /// Looks through the object's keys. Of two that are equal the last counts, as in Python.
  /// Null and missing values have no keys, members or items.
  Json operator[](std::string_view key) const;
  /// True also where the key's value is null.
  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] std::vector<Member> members() const;
  [[nodiscard]] std::vector<Json> items() const;

  [[nodiscard]] std::string_view text() const;
  /// Finite.
  [[nodiscard]] double number() const;
  /// Also NaN, Infinity and -Infinity: bare, as Python writes them, or in transformers' own form,
  /// {"__float__": "Infinity"}.
  [[nodiscard]] double any_number() const;
  [[nodiscard]] bool flag() const;
  /// A whole number in [least, most].
  [[nodiscard]] std::size_t count(std::size_t least = 0, std::size_t most = INT64_MAX) const;

  [[nodiscard]] std::string_view text_or(std::string_view otherwise) const {
    return *this ? text() : otherwise;
  }
  [[nodiscard]] double number_or(double otherwise) const { return *this ? number() : otherwise; }
  [[nodiscard]] bool flag_or(bool otherwise) const { return *this ? flag() : otherwise; }

  /// NaN and infinity are written as null, or by name as Python does.
  enum class NonFinite : std::uint8_t { Null, Named };
  /// As JSON on one line, spaced as Python writes it.
  [[nodiscard]] std::string dump(NonFinite non_finite = NonFinite::Null) const;
  /// `FILE: "KEY"`, or the file alone for the top of a document.
  [[nodiscard]] std::string place() const;
  /// Throws `FILE: "KEY" is VALUE; ADVICE`.
  [[noreturn]] void refuse(ErrorCode code, std::string_view advice) const;

 private:
  enum class Kind : std::uint8_t;
  struct Document;
  struct Node;
  class Builder;

  [[nodiscard]] const Node& node() const;
  [[nodiscard]] Json at(std::size_t index) const;
  [[nodiscard]] std::string key_path() const;
  [[nodiscard]] std::string shown() const;

  std::shared_ptr<const Document> document_;
  /// For a missing value: the deepest value on the way that exists, and the keys from there.
  std::size_t index_ = 0;
  std::string missing_;
};

/// `text` as a JSON string, with its quotes.
std::string json_quoted(std::string_view text);

}  // namespace bitlathe
