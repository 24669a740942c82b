#pragma once

#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <cstddef>

namespace tbb {

template <class Work>
void parallel_for(std::size_t first, std::size_t end, const Work& work) {
  std::atomic<std::size_t> next = first;
  on_two_threads([&] {
    // A stronger order would hide races between the items.
    for (std::size_t item = 0; (item = next.fetch_add(1, std::memory_order_relaxed)) < end;)
      work(item);
  });
}

}  // namespace tbb
