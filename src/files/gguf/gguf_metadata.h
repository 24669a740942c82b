// GGUF's keys and typed values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

/// Numbered as in the file.
enum class GgufType : std::uint32_t {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  Bool,
  String,
  Array,
  U64,
  I64,
  F64,
};

/// The size of one value; for a string, of the u64 length before its bytes.
std::size_t gguf_type_bytes(GgufType type);

/// Appends a u64 length, then the bytes.
void append_gguf_string(std::string& bytes, std::string_view text);

/// One value or an array of them, kept as the file has it, so that a vocabulary costs one copy.
struct GgufEntry {
  std::string key;
  /// Never Array: for an array, this is the type of its items.
  GgufType type = GgufType::U8;
  /// Empty for a single value.
  std::optional<std::size_t> array_length;
  std::string bytes;

  /// Such as "u32" or "string[49152]".
  [[nodiscard]] std::string type_name() const;
  /// A number, the start of a text, or an array's first items. Control bytes are not escaped.
  [[nodiscard]] std::string summary() const;
};

/// Keys and typed values, in file order. Values that are not set again are written back unchanged.
class GgufMetadata {
 public:
  GgufMetadata() = default;
  /// The keys are all different.
  explicit GgufMetadata(std::vector<GgufEntry> entries) : entries_(std::move(entries)) {}

  [[nodiscard]] std::span<const GgufEntry> entries() const { return entries_; }
  [[nodiscard]] const GgufEntry* find(std::string_view key) const;

  /// Each is empty if the key is missing or of another kind. `integer` takes any width.
  [[nodiscard]] std::optional<std::string> text(std::string_view key) const;
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view key) const;
  /// These take one value or an array, and give the first.
  [[nodiscard]] std::optional<std::string> first_text(std::string_view key) const;
  [[nodiscard]] std::optional<std::int64_t> first_integer(std::string_view key) const;

  void set(std::string_view key, std::string_view value);
  void set(std::string_view key, std::uint32_t value);
  void set(std::string_view key, float value);
  /// Not an overload of `set`, which string literals would then choose.
  void set_flag(std::string_view key, bool value);
  void set_signed(std::string_view key, std::int32_t value);
  void set_short(std::string_view key, std::uint16_t value);
  /// An array of u8.
  void set_bytes(std::string_view key, std::string_view bytes);
  void set_array(std::string_view key, std::span<const std::string_view> values);
  void set_array(std::string_view key, std::span<const std::int32_t> values);
  void set_array(std::string_view key, std::span<const float> values);
  void set_flags(std::string_view key, const std::vector<bool>& values);
  void put(GgufEntry entry);
  void erase(std::string_view key);

 private:
  std::vector<GgufEntry> entries_;
};

}  // namespace bitlathe
