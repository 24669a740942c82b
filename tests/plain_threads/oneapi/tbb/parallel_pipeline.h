#pragma once

#include <oneapi/tbb/task_arena.h>

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <tuple>

// NOLINTBEGIN(readability-identifier-naming)
namespace tbb {

enum class filter_mode { serial_in_order, parallel };

struct flow_control {
  void stop() { stopped = true; }
  bool stopped = false;
};

template <class... Stages>
struct Filters {
  std::tuple<Stages...> stages;

  template <class Next>
  Filters<Stages..., Next> operator&(const Filters<Next>& next) const {
    return {std::tuple_cat(stages, next.stages)};
  }
};

template <class In, class Out, class Stage>
Filters<Stage> make_filter(filter_mode, const Stage& stage) {
  return {{stage}};
}

/// The first and the last stage take the items in order. Only the last may throw.
template <class Start, class Work, class Finish>
void parallel_pipeline(std::size_t /*slots*/, const Filters<Start, Work, Finish>& filters) {
  std::mutex starting;
  flow_control control;
  std::size_t started = 0;
  std::mutex finishing;
  std::condition_variable turn_changed;
  std::size_t turn = 0;
  bool failed = false;
  on_two_threads([&] {
    while (true) {
      std::unique_lock lock(starting);
      if (control.stopped) return;
      const auto item = std::get<0>(filters.stages)(control);
      if (control.stopped) return;
      const std::size_t ticket = started++;
      lock.unlock();

      const auto result = std::get<1>(filters.stages)(item);

      lock = std::unique_lock(finishing);
      turn_changed.wait(lock, [&] { return turn == ticket; });
      ++turn;
      turn_changed.notify_all();
      if (failed) return;
      failed = true;
      std::get<2>(filters.stages)(result);
      failed = false;
    }
  });
}

}  // namespace tbb
// NOLINTEND(readability-identifier-naming)
