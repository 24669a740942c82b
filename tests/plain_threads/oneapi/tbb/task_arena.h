// These four headers stand in for oneTBB under ThreadSanitizer, which cannot see how the installed
// library orders its threads, and would report every loop. They have only what context.cpp uses.
#pragma once

#include <functional>
#include <future>

namespace tbb {

class task_arena {  // NOLINT(readability-identifier-naming)
 public:
  explicit task_arena(int /*threads*/) {}
  static void execute(const std::function<void()>& work) { work(); }
};

/// Two threads are enough to show a race.
inline void on_two_threads(const std::function<void()>& work) {
  std::future<void> other = std::async(std::launch::async, work);
  work();
  other.get();
}

}  // namespace tbb
