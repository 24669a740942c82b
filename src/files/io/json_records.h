// A file of many JSON values, read one at a time and no further than they are asked for.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "files/io/input_file.h"
#include "files/io/json.h"

namespace bitlathe {

struct JsonRecord {
  /// Its messages name the file and the line.
  Json value;
  /// Where it starts, counted from 1.
  std::size_t line;
  bool is_in_list;
  bool ends_list;
};

/// The objects and strings of JSON Lines, whether or not each keeps to one line. A list at the top
/// gives its items, which may be lists too.
class JsonRecords {
 public:
  /// `file` must outlive this.
  explicit JsonRecords(const InputFile& file) : file_(file) {}

  /// Empty at the end of the file.
  std::optional<JsonRecord> next();

 private:
  static constexpr int kEnd = -1;

  int peek();
  char take();
  /// Gives the next byte after any white space.
  int skip_space();
  /// Takes the value that starts here, or enough of a broken one for the parser to explain.
  std::string take_value();
  [[nodiscard]] std::string place() const;

  const InputFile& file_;
  std::string buffer_;
  std::size_t taken_ = 0;
  std::size_t offset_ = 0;
  std::size_t line_ = 1;
  bool is_in_list_ = false;
};

}  // namespace bitlathe
