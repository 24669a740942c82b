#include "files/io/json.h"

#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>

#include "core/fail.h"
#include "files/io/input_file.h"
#include "files/io/limits.h"

namespace bitlathe {
namespace {

struct NonFiniteWord {
  std::string_view word;
  double value;
};

/// Python writes these as bare words, which JSON lacks.
constexpr NonFiniteWord kNonFiniteWords[] = {
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()}};

/// A text with null in place of each of those words, so that the parser takes it.
struct StrictText {
  explicit StrictText(std::string_view original) {
    std::size_t copied = 0;
    std::size_t nulls = 0;
    bool in_string = false;
    for (std::size_t i = 0; i < original.size(); ++i) {
      const char letter = original[i];
      if (letter == '"') in_string = !in_string;
      if (in_string && letter == '\\') ++i;
      if (in_string || (letter != 'n' && letter != 'N' && letter != 'I' && letter != '-')) continue;
      if (letter == 'n') ++nulls;
      for (const auto& [word, value] : kNonFiniteWords) {
        // Past the limit on values, the text is refused in any case.
        if (!original.substr(i).starts_with(word) || nulls > limits::kJsonValues) continue;
        text.append(original.substr(copied, i - copied)).append("null");
        numbers.emplace_back(nulls++, value);
        copied = i + word.size();
        i = copied - 1;
        break;
      }
    }
    if (copied != 0) text.append(original.substr(copied));
  }

  /// Empty if the original had no such word.
  std::string text;
  /// Which of the text's nulls, counted from 0, stand for numbers.
  std::vector<std::pair<std::size_t, double>> numbers;
};

}  // namespace

enum class Json::Kind : std::uint8_t { Null, Flag, Count, Negative, Real, Text, Array, Object };

// Values lie in one list in document order, each of an object's values after its key. For a
// vocabulary this is several times quicker and smaller than a tree of maps.
struct Json::Node {
  Kind kind = Kind::Null;
  /// The index after this value and everything in it.
  std::uint32_t end = 0;
  /// A flag, an integer, the bits of a double, or a text's offset << 32 | length.
  std::uint64_t payload = 0;
};

struct Json::Document {
  std::string source;
  std::vector<Node> nodes;
  std::string texts;

  [[nodiscard]] std::string_view text_at(std::size_t index) const {
    const std::uint64_t payload = nodes[index].payload;
    return std::string_view(texts).substr(payload >> 32U, payload & UINT32_MAX);
  }
};

/// Takes the events of nlohmann's parser.
class Json::Builder {
 public:
  Builder(Document& document, const StrictText& strict)
      : document_(document), non_finite_(strict.numbers) {}

  bool null() {
    const std::size_t index = nulls_++;
    if (non_finite_.empty() || non_finite_.front().first != index) return add(Kind::Null, 0);
    const double value = non_finite_.front().second;
    non_finite_ = non_finite_.subspan(1);
    return add(Kind::Real, std::bit_cast<std::uint64_t>(value));
  }
  bool boolean(bool value) { return add(Kind::Flag, value ? 1 : 0); }
  bool number_unsigned(std::uint64_t value) { return add(Kind::Count, value); }
  bool number_integer(std::int64_t value) {
    return add(Kind::Negative, static_cast<std::uint64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) {
    return add(Kind::Real, std::bit_cast<std::uint64_t>(value));
  }
  bool string(const std::string& text) {
    const std::uint64_t offset = document_.texts.size();
    document_.texts += text;
    return add(Kind::Text, offset << 32U | text.size());
  }
  bool key(const std::string& text) { return string(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Kind::Object); }
  bool start_array(std::size_t /*size*/) { return open(Kind::Array); }
  bool end_object() { return end_array(); }
  bool end_array() {
    document_.nodes[open_.back()].end = static_cast<std::uint32_t>(document_.nodes.size());
    open_.pop_back();
    return true;
  }
  [[noreturn]] bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                                const std::exception& error) const {
    // Leaves out the library's own tag, and its copy of bytes that may not be text.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    fail(ErrorCode::BadFile, "{} is not valid UTF-8 JSON: {:.200}", document_.source,
         reason.substr(0, reason.find("; last read")));
  }

 private:
  bool add(Kind kind, std::uint64_t payload) {
    std::vector<Node>& nodes = document_.nodes;
    if (nodes.size() == limits::kJsonValues) {
      fail(ErrorCode::LimitExceeded, "{} has more than {} values, which is the limit",
           document_.source, limits::kJsonValues);
    }
    nodes.push_back({kind, static_cast<std::uint32_t>(nodes.size() + 1), payload});
    return true;
  }

  bool open(Kind kind) {
    if (open_.size() == limits::kJsonDepth) {
      fail(ErrorCode::LimitExceeded, "{} is nested more than {} deep, which is the limit",
           document_.source, limits::kJsonDepth);
    }
    open_.push_back(document_.nodes.size());
    return add(kind, 0);
  }

  Document& document_;
  std::vector<std::size_t> open_;
  std::span<const std::pair<std::size_t, double>> non_finite_;
  std::size_t nulls_ = 0;
};

Json Json::read(const std::filesystem::path& path) {
  return parse(InputFile(path).contents(limits::kJsonBytes), path.string());
}

Json Json::parse(std::string_view text, std::string source) {
  if (text.size() > limits::kJsonBytes) {
    fail(ErrorCode::LimitExceeded, "{} has {} bytes of JSON; the limit is {}", source, text.size(),
         limits::kJsonBytes);
  }
  auto document = std::make_shared<Document>();
  document->source = std::move(source);
  const StrictText strict(text);
  if (!strict.text.empty()) text = strict.text;
  Builder builder(*document, strict);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &builder);
  Json top;
  top.document_ = std::move(document);
  return top;
}

const Json::Node& Json::node() const {
  static constexpr Node kAbsent;
  return document_ && missing_.empty() ? document_->nodes[index_] : kAbsent;
}

Json Json::at(std::size_t index) const {
  Json value = *this;
  value.index_ = index;
  return value;
}

Json::operator bool() const { return node().kind != Kind::Null; }
bool Json::is_flag() const { return node().kind == Kind::Flag; }
bool Json::is_text() const { return node().kind == Kind::Text; }
bool Json::is_array() const { return node().kind == Kind::Array; }
bool Json::is_object() const { return node().kind == Kind::Object; }

Json Json::operator[](std::string_view key) const {
  if (*this && !is_object()) refuse(ErrorCode::BadFile, "an object is needed");
  std::size_t found = 0;
  for (std::size_t i = index_ + 1; i < node().end; i = document_->nodes[i + 1].end) {
    if (document_->text_at(i) == key) found = i + 1;
  }
  if (found != 0) return at(found);
  Json missing = *this;
  missing.missing_.append(".").append(key);
  return missing;
}

bool Json::has(std::string_view key) const { return (*this)[key].missing_.empty(); }

std::vector<Json::Member> Json::members() const {
  if (*this && !is_object()) refuse(ErrorCode::BadFile, "an object is needed");
  std::vector<Member> members;
  for (std::size_t i = index_ + 1; i < node().end; i = document_->nodes[i + 1].end) {
    members.emplace_back(document_->text_at(i), at(i + 1));
  }
  return members;
}

std::vector<Json> Json::items() const {
  if (*this && !is_array()) refuse(ErrorCode::BadFile, "a list is needed");
  std::vector<Json> items;
  for (std::size_t i = index_ + 1; i < node().end; i = document_->nodes[i].end) {
    items.push_back(at(i));
  }
  return items;
}

std::string_view Json::text() const {
  if (!is_text()) refuse(ErrorCode::BadFile, "a string is needed");
  return document_->text_at(index_);
}

double Json::number() const {
  const double value = any_number();
  if (!std::isfinite(value)) refuse(ErrorCode::BadFile, "a finite number is needed");
  return value;
}

double Json::any_number() const {
  if (is_object() && (*this)["__float__"].is_text()) {
    for (const auto& [word, value] : kNonFiniteWords) {
      if ((*this)["__float__"].text() == word) return value;
    }
  }
  if (node().kind == Kind::Count) return static_cast<double>(node().payload);
  if (node().kind == Kind::Negative) {
    return static_cast<double>(static_cast<std::int64_t>(node().payload));
  }
  if (node().kind != Kind::Real) refuse(ErrorCode::BadFile, "a number is needed");
  return std::bit_cast<double>(node().payload);
}

bool Json::flag() const {
  if (node().kind != Kind::Flag) refuse(ErrorCode::BadFile, "true or false is needed");
  return node().payload != 0;
}

std::size_t Json::count(std::size_t least, std::size_t most) const {
  if (node().kind != Kind::Count || node().payload < least) {
    refuse(ErrorCode::BadFile, fmt::format("a whole number of at least {} is needed", least));
  }
  if (node().payload > most) refuse(ErrorCode::LimitExceeded, fmt::format("the limit is {}", most));
  return node().payload;
}

std::string Json::key_path() const {
  std::string path;
  for (std::size_t parent = 0; parent != index_;) {
    const std::vector<Node>& nodes = document_->nodes;
    const std::size_t key_nodes = nodes[parent].kind == Kind::Object ? 1 : 0;
    std::size_t child = parent + 1 + key_nodes;
    std::size_t position = 0;
    for (; nodes[child].end <= index_; child = nodes[child].end + key_nodes) ++position;
    path += key_nodes != 0 ? fmt::format(".{:.100}", document_->text_at(child - 1))
                           : fmt::format("[{}]", position);
    parent = child;
  }
  path += missing_;
  return path.starts_with('.') ? path.substr(1) : path;
}

std::string Json::shown() const {
  switch (node().kind) {
    case Kind::Null:
      return missing_.empty() ? "null" : "missing";
    case Kind::Flag:
      return node().payload != 0 ? "true" : "false";
    case Kind::Count:
      return fmt::to_string(node().payload);
    case Kind::Negative:
      return fmt::to_string(static_cast<std::int64_t>(node().payload));
    case Kind::Real:
      for (const auto& [word, value] : kNonFiniteWords) {
        if (node().payload == std::bit_cast<std::uint64_t>(value)) return std::string(word);
      }
      return nlohmann::json(std::bit_cast<double>(node().payload)).dump();
    case Kind::Text:
      return json_quoted(fmt::format("{:.100}", document_->text_at(index_)));
    case Kind::Array:
      return "a list";
    case Kind::Object:
      break;
  }
  return "an object";
}

std::string Json::dump(NonFinite non_finite) const {
  std::vector<std::string> inner;
  if (is_array()) {
    for (const Json& item : items()) inner.push_back(item.dump(non_finite));
    return fmt::format("[{}]", fmt::join(inner, ", "));
  }
  if (is_object()) {
    for (const auto& [key, value] : members())
      inner.push_back(fmt::format("{}: {}", json_quoted(key), value.dump(non_finite)));
    return fmt::format("{{{}}}", fmt::join(inner, ", "));
  }
  if (is_text()) return json_quoted(text());
  if (!*this) return "null";
  if (node().kind != Kind::Real || std::isfinite(any_number())) return shown();
  if (non_finite == NonFinite::Null) return "null";
  return std::isnan(any_number()) ? "NaN" : any_number() < 0 ? "-Infinity" : "Infinity";
}

std::string Json::place() const {
  const std::string path = key_path();
  const std::string source = document_ ? document_->source : "JSON";
  return path.empty() ? source : fmt::format("{}: {}", source, json_quoted(path));
}

void Json::refuse(ErrorCode code, std::string_view advice) const {
  const std::string path = key_path();
  fail(code, "{}: {} is {}; {}", document_ ? document_->source : "JSON",
       path.empty() ? "the whole" : json_quoted(path), shown(), advice);
}

std::string json_quoted(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace bitlathe
