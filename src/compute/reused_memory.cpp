#include "compute/reused_memory.h"

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

namespace bitlathe {
namespace {

/// The allocator keeps smaller pieces by itself.
constexpr std::size_t kSmallestReused = std::size_t{1} << 16;
constexpr std::size_t kMostIdleBytes = std::size_t{1} << 28;

/// Never waits for its lock, which after a fork may be held for good.
class IdleMemory {
 public:
  /// The one that was used last is the likeliest to be in the cache.
  TensorData take(std::size_t bytes) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      const auto found = std::ranges::find_if(pieces_, [&](const TensorData& piece) {
        return piece.num_elements() >= bytes && piece.num_elements() / 2 <= bytes;
      });
      if (found != pieces_.end()) {
        TensorData piece = std::move(*found);
        pieces_.erase(found);
        bytes_ -= piece.num_elements();
        return piece;
      }
    }
    return TensorData::uninitialized(TensorMeta::from_shape({bytes}, DType::U8));
  }

  void give(TensorData piece) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    bytes_ += pieces_.emplace_front(std::move(piece)).num_elements();
    for (; bytes_ > kMostIdleBytes; pieces_.pop_back()) bytes_ -= pieces_.back().num_elements();
  }

 private:
  std::mutex mutex_;
  std::list<TensorData> pieces_;
  std::size_t bytes_ = 0;
};

}  // namespace

TensorData reused_tensor(Shape shape, DType dtype) {
  TensorMeta meta = TensorMeta::from_shape(std::move(shape), dtype);
  const std::size_t bytes = meta.byte_size();
  if (bytes < kSmallestReused || bytes > kMostIdleBytes / 2)
    return TensorData::uninitialized(std::move(meta));
  // Never destroyed, as tensors may outlive statics.
  static auto* const idle = new IdleMemory;
  const std::shared_ptr<TensorData> piece(new TensorData(idle->take(bytes)), [](TensorData* it) {
    idle->give(std::move(*it));
    delete it;
  });
  return TensorData::borrow_mut(piece->as_mut_bytes().first(bytes), std::move(meta), piece);
}

}  // namespace bitlathe
