#include "files/stored/checks.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_set>

#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"

namespace bitlathe {

void check_limit(const std::filesystem::path& path, std::size_t count, std::size_t limit,
                 std::string_view what) {
  if (count > limit) {
    fail(ErrorCode::LimitExceeded, "{} claims {} {}; the limit is {}", path.string(), count, what,
         limit);
  }
}

void check_shape(const std::filesystem::path& path, std::string_view name, const Shape& shape) {
  constexpr std::size_t kMostElements = std::size_t{1} << 56;
  std::size_t product = 1;
  for (const std::size_t size : shape) {
    product = checked_multiply(product, std::max<std::size_t>(size, 1)).value_or(SIZE_MAX);
  }
  if (product > kMostElements) {
    fail(ErrorCode::BadFile, "{} is damaged: the shape of \"{}\" is impossibly large",
         path.string(), name);
  }
}

void check_unique_names(const std::filesystem::path& path, std::span<const StoredTensor> tensors) {
  std::unordered_set<std::string_view> names;
  for (const StoredTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      fail(ErrorCode::BadFile, "{} is damaged: two tensors are named \"{}\"", path.string(),
           tensor.name);
    }
  }
}

void fail_wrong_format(const InputFile& file, std::string_view expected) {
  const std::string path = file.path().string();
  const std::string head = file.head(512);
  if (head.empty()) fail(ErrorCode::BadFile, "{} is empty; download or copy it again", path);
  // torch.save writes a zip that starts with data.pkl, and once wrote a bare pickle.
  if ((head.starts_with("PK") && contains(head, ".pkl")) || head.starts_with("\x80\x02") ||
      head.starts_with("\x80\x04\x95") || head.starts_with("\x80\x05\x95")) {
    fail_pickle(file.path());
  }
  if (contains(lower_case(head), "<!doctype html") || contains(lower_case(head), "<html")) {
    fail(ErrorCode::BadFile,
         "{} is a web page, not {}; download the file itself, not the page about it", path,
         expected);
  }
  fail(ErrorCode::BadFile, "{} is not {}", path, expected);
}

void fail_pickle(const std::filesystem::path& path) {
  fail(ErrorCode::Unsupported,
       "{} is a pickle, which can run code when loaded and so is not read; load it in PyTorch and "
       "save it as safetensors (save_pretrained does, as does safetensors.torch.save_file)",
       path.string());
}

}  // namespace bitlathe
