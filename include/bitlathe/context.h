#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace bitlathe {

/// How far one stage of a long operation has come. `done` reaches `total` when the stage ends.
struct Progress {
  std::string_view stage;
  std::uint64_t done = 0;
  std::uint64_t total = 0;
};

struct ContextOptions {
  /// 0 uses every core that the process may run on.
  int threads = 0;
  /// Callbacks come from any of the context's threads, one at a time for each operation.
  std::function<void(const Progress&)> on_progress = {};
  /// Lines meant for a person while work goes on, such as what a long job will need.
  std::function<void(std::string_view)> on_notice = {};
  /// Asked often, from any of the threads. True stops the operation as cancel() does, but leaves
  /// the context usable. It must not throw.
  std::function<bool()> should_stop = {};
  /// Lends loops the threads of a host's own pool, where two pools would fight over the cores. It
  /// calls `work`, which does not throw, on up to `threads` threads, and waits for them.
  std::function<void(int threads, const std::function<void()>& work)> run_on_threads = {};
};

/// The threads that operations run on, and the way to watch or stop them. Any number of threads may
/// use one context at once.
class Context {
 public:
  explicit Context(ContextOptions options = {});
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// What operations use when given none: every core, no callbacks.
  static const Context& shared();

  [[nodiscard]] int threads() const noexcept { return options_.threads; }

  /// Makes running and later operations throw ErrorCode::Cancelled. Safe in a signal handler.
  void cancel() noexcept { cancelled_ = true; }
  [[nodiscard]] bool cancelled() const noexcept {
    return cancelled_ || (options_.should_stop && options_.should_stop());
  }

 private:
  friend struct ContextAccess;
  struct Workers;

  ContextOptions options_;
  std::atomic<bool> cancelled_ = false;
  std::unique_ptr<Workers> workers_;
};

}  // namespace bitlathe
