#include "files/gguf/gguf_metadata.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>
#include <variant>

#include "files/io/byte_cursor.h"
#include "files/io/utf8.h"

namespace bitlathe {
namespace {

using GgufValue = std::variant<std::int64_t, std::uint64_t, float, double, bool, std::string_view>;

template <class Stored, class Wide = Stored>
GgufValue take_number(std::string_view& bytes) {
  const auto value = number_at<Stored>(bytes);
  bytes.remove_prefix(sizeof value);
  return static_cast<Wide>(value);
}

GgufValue take_string(std::string_view& bytes) {
  const std::size_t length = std::get<std::uint64_t>(take_number<std::uint64_t>(bytes));
  const std::string_view text = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return text;
}

struct TypeRow {
  std::string_view name;
  std::size_t bytes;
  /// Decodes the first value of `bytes` and steps past it.
  GgufValue (*take)(std::string_view& bytes);
};

constexpr auto kTypes = std::to_array<TypeRow>({
    {"u8", 1, take_number<std::uint8_t, std::int64_t>},
    {"i8", 1, take_number<std::int8_t, std::int64_t>},
    {"u16", 2, take_number<std::uint16_t, std::int64_t>},
    {"i16", 2, take_number<std::int16_t, std::int64_t>},
    {"u32", 4, take_number<std::uint32_t, std::int64_t>},
    {"i32", 4, take_number<std::int32_t, std::int64_t>},
    {"f32", 4, take_number<float>},
    {"bool", 1, take_number<std::uint8_t, bool>},
    {"string", 8, take_string},
    {"array", 12, nullptr},
    {"u64", 8, take_number<std::uint64_t>},
    {"i64", 8, take_number<std::int64_t>},
    {"f64", 8, take_number<double>},
});

const TypeRow& row_of(GgufType type) { return kTypes.at(static_cast<std::size_t>(type)); }

std::optional<GgufValue> first_value(const GgufEntry* entry) {
  if (entry == nullptr || entry->array_length == 0U) return std::nullopt;
  std::string_view bytes = entry->bytes;
  return row_of(entry->type).take(bytes);
}

/// At most `limit` bytes, cut between UTF-8 characters.
std::string shortened(std::string text, std::size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (static_cast<unsigned char>(text[limit]) & 0xC0U) == 0x80U) --limit;
  text.resize(limit);
  return text + "...";
}

template <class Number>
std::string bytes_of(std::span<const Number> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

std::size_t gguf_type_bytes(GgufType type) { return row_of(type).bytes; }

void append_gguf_string(std::string& bytes, std::string_view text) {
  append_number<std::uint64_t>(bytes, text.size());
  bytes += text;
}

std::string GgufEntry::type_name() const {
  const std::string_view name = row_of(type).name;
  return array_length ? fmt::format("{}[{}]", name, *array_length) : std::string(name);
}

std::string GgufEntry::summary() const {
  constexpr std::size_t kShownItems = 4;
  constexpr std::size_t kShownBytes = 72;
  std::string_view rest = bytes;
  const auto next = [&](std::size_t limit) {
    const auto show = [](const auto& value) { return fmt::to_string(value); };
    return shortened(std::visit(show, row_of(type).take(rest)), limit);
  };
  if (!array_length) return next(kShownBytes);
  std::string text = "[";
  for (std::size_t i = 0; i < std::min(*array_length, kShownItems); ++i) {
    text += (i == 0 ? "" : ", ") + next(kShownBytes / kShownItems);
  }
  return text + (*array_length > kShownItems ? ", ...]" : "]");
}

const GgufEntry* GgufMetadata::find(std::string_view key) const {
  const auto entry = std::ranges::find(entries_, key, &GgufEntry::key);
  return entry == entries_.end() ? nullptr : &*entry;
}

std::optional<std::string> GgufMetadata::text(std::string_view key) const {
  const GgufEntry* entry = find(key);
  return entry != nullptr && !entry->array_length ? first_text(key) : std::nullopt;
}

std::optional<std::int64_t> GgufMetadata::integer(std::string_view key) const {
  const GgufEntry* entry = find(key);
  return entry != nullptr && !entry->array_length ? first_integer(key) : std::nullopt;
}

std::optional<std::string> GgufMetadata::first_text(std::string_view key) const {
  const auto value = first_value(find(key));
  const auto* text = value ? std::get_if<std::string_view>(&*value) : nullptr;
  return text != nullptr ? std::optional(std::string(*text)) : std::nullopt;
}

std::optional<std::int64_t> GgufMetadata::first_integer(std::string_view key) const {
  const auto value = first_value(find(key));
  if (!value) return std::nullopt;
  if (const auto* number = std::get_if<std::int64_t>(&*value)) return *number;
  const auto* wide = std::get_if<std::uint64_t>(&*value);
  if (wide == nullptr || !std::in_range<std::int64_t>(*wide)) return std::nullopt;
  return static_cast<std::int64_t>(*wide);
}

void GgufMetadata::set(std::string_view key, std::string_view value) {
  std::string bytes;
  append_gguf_string(bytes, valid_utf8(value));
  put({std::string(key), GgufType::String, {}, std::move(bytes)});
}

void GgufMetadata::set(std::string_view key, std::uint32_t value) {
  put({std::string(key), GgufType::U32, {}, bytes_of<std::uint32_t>({&value, 1})});
}

void GgufMetadata::set(std::string_view key, float value) {
  put({std::string(key), GgufType::F32, {}, bytes_of<float>({&value, 1})});
}

void GgufMetadata::set_flag(std::string_view key, bool value) {
  put({std::string(key), GgufType::Bool, {}, bytes_of<bool>({&value, 1})});
}

void GgufMetadata::set_signed(std::string_view key, std::int32_t value) {
  put({std::string(key), GgufType::I32, {}, bytes_of<std::int32_t>({&value, 1})});
}

void GgufMetadata::set_short(std::string_view key, std::uint16_t value) {
  put({std::string(key), GgufType::U16, {}, bytes_of<std::uint16_t>({&value, 1})});
}

void GgufMetadata::set_bytes(std::string_view key, std::string_view bytes) {
  put({std::string(key), GgufType::U8, bytes.size(), std::string(bytes)});
}

void GgufMetadata::set_array(std::string_view key, std::span<const std::string_view> values) {
  std::string bytes;
  for (const std::string_view value : values) append_gguf_string(bytes, value);
  put({std::string(key), GgufType::String, values.size(), std::move(bytes)});
}

void GgufMetadata::set_array(std::string_view key, std::span<const std::int32_t> values) {
  put({std::string(key), GgufType::I32, values.size(), bytes_of(values)});
}

void GgufMetadata::set_array(std::string_view key, std::span<const float> values) {
  put({std::string(key), GgufType::F32, values.size(), bytes_of(values)});
}

void GgufMetadata::set_flags(std::string_view key, const std::vector<bool>& values) {
  put({std::string(key), GgufType::Bool, values.size(), {values.begin(), values.end()}});
}

void GgufMetadata::erase(std::string_view key) {
  std::erase_if(entries_, [&](const GgufEntry& entry) { return entry.key == key; });
}

void GgufMetadata::put(GgufEntry entry) {
  const auto old = std::ranges::find(entries_, entry.key, &GgufEntry::key);
  if (old == entries_.end()) {
    entries_.push_back(std::move(entry));
  } else {
    *old = std::move(entry);
  }
}

}  // namespace bitlathe
