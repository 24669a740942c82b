#include "files/numpy/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/numpy/zip.h"
#include "files/stored/checks.h"
#include "files/stored/column_major.h"

namespace bitlathe {
namespace {

/// Such as "f4", or empty. NumPy's letters are those that our names start with.
std::string numpy_code(const Codec& codec) {
  if (!codec.is_plain() || codec.dtype == DType::BF16) return "";
  return fmt::format("{}{}", codec.name[0], codec.block_bytes);
}

struct Header {
  const Codec* codec = nullptr;
  bool big_endian = false;
  std::optional<bool> column_major;
  std::optional<Shape> shape;
};

/// Reads the few Python literals that a header is made of.
class HeaderParser {
 public:
  HeaderParser(std::string_view text, const std::string& source) : rest_(text), source_(source) {}

  Header parse() {
    Header header;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        read_type(header);
      } else if (key == "fortran_order") {
        header.column_major = accept("True");
        if (!*header.column_major) expect("False");
      } else if (key == "shape") {
        header.shape = shape();
      } else {
        refuse();
      }
      accept(",");
    }
    if (header.codec == nullptr || !header.column_major || !header.shape) refuse();
    return header;
  }

 private:
  [[noreturn]] void refuse() const {
    fail(ErrorCode::BadFile, "{} is damaged: its header does not give a type, an order and a shape",
         source_);
  }

  bool accept(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) refuse();
  }

  std::string_view take_until(std::size_t end) {
    if (end == std::string_view::npos) refuse();
    return std::exchange(rest_, rest_.substr(end)).substr(0, end);
  }

  std::string_view quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = take_until(rest_.find(quote));
    expect(quote);
    return text;
  }

  Shape shape() {
    Shape sizes;
    expect("(");
    while (!accept(")")) {
      const auto size =
          parse_number<std::size_t>(take_until(rest_.find_first_not_of("0123456789")));
      if (!size) refuse();
      sizes.push_back(*size);
      check_limit(source_, sizes.size(), limits::kNpyRank, "or more dimensions");
      // Python 2 marked its long integers.
      accept("L");
      accept(",");
    }
    return sizes;
  }

  void read_type(Header& header) {
    const std::string_view type = accept("[") ? "a structured type" : quoted();
    const std::string_view code = type.substr(type.find_first_of("<>|=") == 0 ? 1 : 0);
    if (code.starts_with('O')) {
      fail(ErrorCode::Unsupported,
           "{} holds Python objects as a pickle, which can run code when loaded and so is not "
           "read; save arrays of numbers instead, several of them with numpy.savez",
           source_);
    }
    const auto codec = std::ranges::find(all_codecs(), code, numpy_code);
    if (code.empty() || codec == all_codecs().end()) {
      fail(ErrorCode::Unsupported,
           "{} holds elements of {}; bitlathe reads real floats up to 64 bits, integers and "
           "booleans, so convert it with astype",
           source_, type.substr(0, 40));
    }
    header.codec = &*codec;
    header.big_endian = type.starts_with('>');
  }

  std::string_view rest_;
  const std::string& source_;
};

StoredTensor read_array(const ZipMember& member, const std::string& source) {
  const auto refuse_short = [&](std::size_t needed) {
    fail(ErrorCode::BadFile,
         "{} is cut short: it has {} bytes and needs at least {}; download or copy it again",
         source, member.size, needed);
  };
  constexpr std::size_t kLongestStart = 12;
  const std::string start = member.head(kLongestStart);
  if (!start.starts_with(kNpyMagic)) fail(ErrorCode::BadFile, "{} is not a NumPy array", source);
  if (start.size() < kLongestStart) refuse_short(kLongestStart);
  const int version = static_cast<unsigned char>(start[6]);
  if (version < 1 || version > 3) {
    fail(ErrorCode::Unsupported, "{} is of .npy version {}; bitlathe reads 1 to 3", source,
         version);
  }
  const std::size_t length = version == 1 ? number_at<std::uint16_t>(start.substr(8))
                                          : number_at<std::uint32_t>(start.substr(8));
  check_limit(source, length, limits::kNpyHeaderBytes, "bytes of header");
  const std::size_t data = (version == 1 ? 10 : 12) + length;
  if (data > member.size) refuse_short(data);
  const Header header = HeaderParser(member.head(data).substr(data - length), source).parse();

  check_shape(source, member.name, *header.shape);
  StoredTensor tensor = {
      member.name, TensorMeta::from_shape(*header.shape, header.codec->dtype), {}};
  const std::size_t end = data + tensor.meta.byte_size();
  if (end > member.size) refuse_short(end);
  if (end < member.size) {
    fail(ErrorCode::BadFile,
         "{} has {} bytes after its array; if several arrays were saved into it, use numpy.savez",
         source, member.size - end);
  }
  const std::ptrdiff_t swapped = header.big_endian ? std::ptrdiff_t(header.codec->block_bytes) : 0;
  tensor.read = [read = member.read, data, swapped](std::size_t offset, std::span<std::byte> out) {
    read(data + offset, out);
    for (auto element = out.begin(); swapped != 0 && element != out.end(); element += swapped) {
      std::reverse(element, element + swapped);
    }
  };
  return *header.column_major ? from_column_major(std::move(tensor)) : tensor;
}

}  // namespace

StoredTensor read_npy(const std::shared_ptr<const InputFile>& file) {
  return read_array({std::string(kUnnamedArray), file->size(),
                     std::bind_front(&InputFile::head, file), file_range_reader(file, 0)},
                    file->path().string());
}

std::vector<StoredTensor> read_npz(const std::shared_ptr<const InputFile>& file,
                                   NonNumbers non_numbers) {
  constexpr std::string_view kEnding = ".npy";
  std::vector<StoredTensor> tensors;
  for (ZipMember& member : read_zip(file)) {
    if (member.name.ends_with(".pkl")) fail_pickle(file->path());
    if (member.name.ends_with(kEnding)) member.name.resize(member.name.size() - kEnding.size());
    try {
      tensors.push_back(
          read_array(member, fmt::format("\"{}\" in {}", member.name, file->path().string())));
    } catch (const Error& error) {
      if (non_numbers == NonNumbers::Refuse || error.code() != ErrorCode::Unsupported) throw;
    }
  }
  check_unique_names(file->path(), tensors);
  return tensors;
}

bool numpy_has(DType dtype) { return !numpy_code(codec_of(dtype)).empty(); }

std::string npy_header(const TensorMeta& meta) {
  constexpr std::size_t kAlignment = 64;
  constexpr std::size_t kStartBytes = 10;
  check_limit("the output", meta.shape().size(), limits::kNpyRank, "dimensions");
  const Codec& codec = codec_of(meta.dtype());
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  codec.block_bytes == 1 ? '|' : '<', numpy_code(codec),
                  fmt::join(meta.shape(), ", "), meta.shape().size() == 1 ? "," : "");
  text.resize(round_up(kStartBytes + text.size() + 1, kAlignment) - kStartBytes - 1, ' ');
  std::string header(kNpyMagic);
  append_number<std::uint16_t>(header, 1);
  append_number<std::uint16_t>(header, text.size() + 1);
  return header + text + '\n';
}

}  // namespace bitlathe
