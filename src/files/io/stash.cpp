#include "files/io/stash.h"

#include <algorithm>

namespace bitlathe {

Stash::Stash(std::size_t size, const std::filesystem::path& folder) {
  if (folder.empty()) {
    memory_ = std::make_unique_for_overwrite<std::byte[]>(size);
  } else {
    file_.emplace(folder / "stash", OutputFile::Use::Private).reserve(size);
  }
}

void Stash::write(std::size_t offset, std::span<const std::byte> bytes) {
  file_ ? file_->write(offset, bytes) : void(std::ranges::copy(bytes, memory_.get() + offset));
}

void Stash::read(std::size_t offset, std::span<std::byte> out) const {
  file_ ? file_->read(offset, out)
        : void(std::copy_n(memory_.get() + offset, out.size(), out.data()));
}

}  // namespace bitlathe
