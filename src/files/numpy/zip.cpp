// Each member is a local header and its data. A directory of all members follows, then records that
// say where the directory is. Sizes past 32 bits are in "zip64" extra fields, which we always
// write.
#include "files/numpy/zip.h"

#include <zlib.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/io/output_file.h"
#include "files/stored/checks.h"

namespace bitlathe {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr std::string_view kLocalMark = "PK\3\4";
constexpr std::string_view kEntryMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6";
constexpr std::string_view kLocatorMark = "PK\6\7";
// The fixed parts of those records.
constexpr std::size_t kLocalBytes = 30;
constexpr std::size_t kEntryBytes = 46;
constexpr std::size_t kEndBytes = 22;
constexpr std::size_t kEnd64Bytes = 56;
constexpr std::size_t kLocatorBytes = 20;
// The extra fields that we write: a tag, a length, both sizes, and in the directory an offset.
constexpr std::size_t kLocalExtraBytes = 20;
constexpr std::size_t kEntryExtraBytes = 28;

constexpr U16 kZip64Tag = 1;
constexpr U16 kZip64Version = 45;
constexpr U16 kDeflated = 8;
constexpr std::size_t kBufferBytes = std::size_t{1} << 18;
/// No deflate stream grows more than this.
constexpr std::size_t kMostExpansion = 1032;

[[noreturn]] void fail_damaged(const InputFile& file, std::string_view what) {
  fail(ErrorCode::BadFile, "{} is damaged or cut short: {}; download or copy it again",
       file.path().string(), what);
}

std::string bytes_at(const InputFile& file, std::size_t offset, std::size_t count) {
  if (offset > file.size() || count > file.size() - offset) {
    fail_damaged(file, "a record lies past its end");
  }
  std::string bytes(count, '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

template <class Number>
Number field(std::string_view record, std::size_t offset) {
  return number_at<Number>(record.substr(offset));
}

U32 add_to_crc(U32 crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

U32 crc_of_range(U32 crc, const InputFile& file, std::size_t start, std::size_t size) {
  for (std::size_t done = 0; done < size; done += kBufferBytes) {
    crc = add_to_crc(crc, bytes_at(file, start + done, std::min(kBufferBytes, size - done)));
  }
  return crc;
}

/// Room on disk for inflated members, which can then be read in any order and in little memory.
struct Spill {
  /// Gives where the next `size` bytes go.
  std::size_t claim(std::size_t size) {
    const std::scoped_lock lock(mutex);
    if (!file)
      file.emplace(std::filesystem::temp_directory_path() / "inflated", OutputFile::Use::Private);
    return std::exchange(end, end + size);
  }

  std::mutex mutex;
  std::optional<OutputFile> file;
  std::size_t end = 0;
};

struct Contents {
  std::shared_ptr<const InputFile> file;
  std::shared_ptr<Spill> spill;
  std::string name;
  bool deflated = false;
  U32 crc = 0;
  std::size_t start = 0;
  std::size_t stored_size = 0;
  std::size_t size = 0;

  std::mutex preparing;
  bool prepared = false;
  std::size_t spilled_at = 0;

  /// Hands `take` the first `count` bytes, in pieces.
  void inflate_to(std::size_t count, const std::function<void(std::string_view)>& take) const {
    z_stream stream = {};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
    const std::unique_ptr<z_stream, int (*)(z_stream*)> ender(&stream, inflateEnd);
    std::string in;
    std::string out(std::min(count, kBufferBytes), '\0');
    while (stream.total_out < count) {
      if (stream.avail_in == 0) {
        in = bytes_at(*file, start + stream.total_in,
                      std::min(out.size() + 4096, stored_size - stream.total_in));
        stream.next_in = reinterpret_cast<Bytef*>(in.data());
        stream.avail_in = in.size();
      }
      const std::size_t room = std::min(out.size(), count - stream.total_out);
      stream.next_out = reinterpret_cast<Bytef*>(out.data());
      stream.avail_out = room;
      const int status = inflate(&stream, Z_NO_FLUSH);
      if (status != Z_OK && (status != Z_STREAM_END || stream.total_out < count)) {
        fail_damaged(*file, "\"" + name + "\" does not inflate");
      }
      take(std::string_view(out).substr(0, room - stream.avail_out));
    }
  }

  [[nodiscard]] std::string head(std::size_t count) const {
    if (!deflated) return bytes_at(*file, start, std::min(count, size));
    std::string bytes;
    inflate_to(std::min(count, size), [&](std::string_view piece) { bytes += piece; });
    return bytes;
  }

  void prepare() {
    const std::scoped_lock lock(preparing);
    if (prepared) return;
    U32 found = 0;
    if (deflated) {
      std::size_t at = spilled_at = spill->claim(size);
      inflate_to(size, [&](std::string_view piece) {
        found = add_to_crc(found, piece);
        spill->file->write(std::exchange(at, at + piece.size()), std::as_bytes(std::span(piece)));
      });
    } else {
      found = crc_of_range(0, *file, start, size);
    }
    if (found != crc) fail_damaged(*file, "\"" + name + "\" does not match its checksum");
    prepared = true;
  }

  void read(std::size_t offset, std::span<std::byte> out) {
    prepare();
    if (deflated) {
      spill->file->read(spilled_at + offset, out);
    } else {
      file->read(start + offset, out);
    }
  }
};

std::string read_directory(const InputFile& file) {
  // A comment of up to 64 KiB may follow the last record.
  const std::size_t reach = std::min(file.size(), kLocatorBytes + kEndBytes + UINT16_MAX);
  const std::string tail = bytes_at(file, file.size() - reach, reach);
  const std::size_t end = tail.rfind(kEndMark, reach - kEndBytes);
  if (reach < kEndBytes || end == std::string::npos)
    fail_damaged(file, "its list of members is missing");
  std::size_t size = field<U32>(tail, end + 12);
  std::size_t offset = field<U32>(tail, end + 16);
  if (end >= kLocatorBytes && tail.substr(end - kLocatorBytes, 4) == kLocatorMark) {
    const std::string end64 =
        bytes_at(file, field<U64>(tail, end - kLocatorBytes + 8), kEnd64Bytes);
    size = field<U64>(end64, 40);
    offset = field<U64>(end64, 48);
  }
  check_limit(file.path(), size, limits::kZipDirectoryBytes, "bytes in its list of members");
  return bytes_at(file, offset, size);
}

/// Replaces each of `numbers` that did not fit 32 bits with the next in the zip64 extra field.
void widen_numbers(std::string_view extra, std::initializer_list<std::size_t*> numbers) {
  while (extra.size() >= 4) {
    std::string_view body = extra.substr(4, field<U16>(extra, 2));
    const bool is_zip64 = field<U16>(extra, 0) == kZip64Tag;
    extra.remove_prefix(4 + body.size());
    for (std::size_t* number : numbers) {
      if (!is_zip64 || *number != UINT32_MAX || body.size() < 8) continue;
      *number = field<U64>(body, 0);
      body.remove_prefix(8);
    }
  }
}

/// Takes the next entry off `directory`. Gives where the member's header starts.
std::size_t read_entry(std::string_view& directory, Contents& member) {
  const InputFile& file = *member.file;
  if (directory.size() < kEntryBytes || !directory.starts_with(kEntryMark)) {
    fail_damaged(file, "its list of members is broken");
  }
  const std::string_view entry = directory;
  const std::size_t name_bytes = field<U16>(entry, 28);
  const std::size_t extra_bytes = field<U16>(entry, 30);
  const std::size_t entry_bytes = kEntryBytes + name_bytes + extra_bytes + field<U16>(entry, 32);
  if (entry_bytes > entry.size()) fail_damaged(file, "its list of members is broken");
  directory.remove_prefix(entry_bytes);
  check_limit(file.path(), name_bytes, limits::kNameBytes, "bytes in a member's name");

  member.name = entry.substr(kEntryBytes, name_bytes);
  const U16 method = field<U16>(entry, 10);
  if ((field<U16>(entry, 8) & 1) != 0 || (method != 0 && method != kDeflated)) {
    fail(ErrorCode::Unsupported,
         "\"{}\" in {} is encrypted, or compressed in a way that NumPy does not write; save it "
         "with numpy.savez or savez_compressed",
         member.name, file.path().string());
  }
  member.deflated = method == kDeflated;
  member.crc = field<U32>(entry, 16);
  member.stored_size = field<U32>(entry, 20);
  member.size = field<U32>(entry, 24);
  std::size_t header = field<U32>(entry, 42);
  widen_numbers(entry.substr(kEntryBytes + name_bytes, extra_bytes),
                {&member.size, &member.stored_size, &header});

  const std::string local = bytes_at(file, header, kLocalBytes);
  member.start = header + kLocalBytes + field<U16>(local, 26) + field<U16>(local, 28);
  const bool sizes_agree = member.deflated ? member.size / kMostExpansion <= member.stored_size
                                           : member.size == member.stored_size;
  if (!local.starts_with(kLocalMark) || !sizes_agree || member.stored_size > file.size() ||
      member.start + member.stored_size > file.size()) {
    fail_damaged(file, "\"" + member.name + "\" is not where its list says");
  }
  return header;
}

template <class... Number>
void append_numbers(std::string& bytes, Number... numbers) {
  (append_number(bytes, numbers), ...);
}

/// What a local header and a directory entry have in common.
void append_description(std::string& bytes, U32 crc, std::size_t name_bytes, std::size_t extra) {
  constexpr U16 kUtf8Names = 1 << 11;
  constexpr U16 kFirstDayOf1980 = 0x21;
  append_numbers(bytes, kZip64Version, kUtf8Names, U16{0}, U16{0}, kFirstDayOf1980, crc,
                 U32{UINT32_MAX}, U32{UINT32_MAX}, U16(name_bytes), U16(extra));
}

}  // namespace

std::vector<ZipMember> read_zip(const std::shared_ptr<const InputFile>& file) {
  const std::string directory = read_directory(*file);
  const auto spill = std::make_shared<Spill>();
  std::vector<ZipMember> members;
  std::vector<std::pair<std::size_t, std::size_t>> extents;
  for (std::string_view rest = directory; !rest.empty();) {
    check_limit(file->path(), members.size() + 1, limits::kTensors, "or more members");
    const auto contents = std::make_shared<Contents>();
    contents->file = file;
    contents->spill = spill;
    const std::size_t header = read_entry(rest, *contents);
    extents.emplace_back(header, contents->start + contents->stored_size);
    members.push_back({contents->name, contents->size, std::bind_front(&Contents::head, contents),
                       std::bind_front(&Contents::read, contents)});
  }
  // Members that share bytes could make a small file take any time to read.
  std::ranges::sort(extents);
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].first < extents[i - 1].second) fail_damaged(*file, "its members overlap");
  }
  return members;
}

std::size_t ZipLayout::add(std::string name, std::string prefix, std::size_t size) {
  check_limit("the output", name.size(), limits::kNameBytes, "bytes in a member's name");
  const std::size_t start = end_ + kLocalBytes + name.size() + kLocalExtraBytes + prefix.size();
  directory_size_ += kEntryBytes + name.size() + kEntryExtraBytes;
  members_.push_back({std::move(name), std::move(prefix), size, std::exchange(end_, start + size)});
  return start;
}

// NumPy knows an archive without members only by a plain last record at its very start.
std::size_t ZipLayout::file_size() const {
  return end_ + directory_size_ + (members_.empty() ? 0 : kEnd64Bytes + kLocatorBytes) + kEndBytes;
}

void ZipLayout::seal(OutputFile& output) const {
  std::string tail;
  for (const auto& [name, prefix, rest, offset] : members_) {
    const U64 size = prefix.size() + rest;
    const std::size_t start = offset + kLocalBytes + name.size() + kLocalExtraBytes + prefix.size();
    // Opened anew, because the last header has changed the file.
    const InputFile written(output.temporary_path());
    const U32 crc = crc_of_range(add_to_crc(0, prefix), written, start, rest);
    std::string local(kLocalMark);
    append_description(local, crc, name.size(), kLocalExtraBytes);
    append_numbers(local += name, kZip64Tag, U16{kLocalExtraBytes - 4}, size, size);
    output.write(offset, std::as_bytes(std::span(local += prefix)));

    append_number(tail += kEntryMark, kZip64Version);
    append_description(tail, crc, name.size(), kEntryExtraBytes);
    append_numbers(tail, U16{0}, U16{0}, U16{0}, U32{0}, U32{UINT32_MAX});
    append_numbers(tail += name, kZip64Tag, U16{kEntryExtraBytes - 4}, size, size, U64{offset});
  }
  const U64 count = members_.size();
  if (count != 0) {
    append_numbers(tail += kEnd64Mark, U64{kEnd64Bytes - 12}, kZip64Version, kZip64Version, U32{0},
                   U32{0}, count, count, U64{directory_size_}, U64{end_});
    append_numbers(tail += kLocatorMark, U32{0}, U64{end_ + directory_size_}, U32{1});
  }
  const auto short_count = static_cast<U16>(std::min<U64>(count, UINT16_MAX));
  append_numbers(tail += kEndMark, U16{0}, U16{0}, short_count, short_count, U32(directory_size_),
                 U32(std::min<U64>(end_, UINT32_MAX)), U16{0});
  output.write(end_, std::as_bytes(std::span(tail)));
}

}  // namespace bitlathe
