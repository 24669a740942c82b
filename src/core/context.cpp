#include "bitlathe/context.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/parallel_pipeline.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <utility>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {

struct Context::Workers {
  tbb::task_arena arena;
};

struct ContextAccess {
  static tbb::task_arena& arena(const Context& context) { return context.workers_->arena; }
  static const ContextOptions& options(const Context& context) { return context.options_; }
};

Context::Context(ContextOptions options) : options_(std::move(options)) {
  if (options_.threads < 0) {
    fail(ErrorCode::InvalidArgument, "{} threads were asked for; give a count, or 0 for every core",
         options_.threads);
  }
  // Threads beyond the cores would only take turns.
  const int cores = tbb::info::default_concurrency();
  options_.threads = options_.threads == 0 ? cores : std::min(options_.threads, cores);
  workers_ = std::make_unique<Workers>(tbb::task_arena(options_.threads));
}

Context::~Context() = default;

const Context& Context::shared() {
  static const Context context;
  return context;
}

void throw_if_cancelled(const Context& context) {
  if (context.cancelled()) fail(ErrorCode::Cancelled, "interrupted");
}

bool wants_progress(const Context& context) {
  return static_cast<bool>(ContextAccess::options(context).on_progress);
}

void report_progress(const Context& context, const Progress& progress) {
  if (const auto& callback = ContextAccess::options(context).on_progress) callback(progress);
  throw_if_cancelled(context);
}

void report_notice(const Context& context, std::string_view notice) {
  if (const auto& callback = ContextAccess::options(context).on_notice) callback(notice);
}

void parallel_for(const Context& context, std::size_t count, std::size_t grain,
                  const std::function<void(std::size_t, std::size_t)>& work) {
  const std::size_t pieces = divide_up(count, grain);
  const auto run_piece = [&](std::size_t piece) {
    throw_if_cancelled(context);
    work(piece * grain, piece * grain + std::min(grain, count - piece * grain));
  };
  if (pieces <= 1 || context.threads() == 1) {
    for (std::size_t piece = 0; piece < pieces; ++piece) run_piece(piece);
    return;
  }
  if (const auto& run_on_threads = ContextAccess::options(context).run_on_threads) {
    std::atomic<std::size_t> next = 0;
    std::atomic_flag failed;
    std::exception_ptr failure;
    run_on_threads(context.threads(), [&] {
      try {
        for (std::size_t piece = next++; piece < pieces; piece = next++) run_piece(piece);
      } catch (...) {
        next = pieces;
        if (!failed.test_and_set()) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
    return;
  }
  ContextAccess::arena(context).execute(
      [&] { tbb::parallel_for(std::size_t{0}, pieces, run_piece); });
}

void for_each_on_workers(const Context& context, std::string_view stage, std::size_t count,
                         std::size_t workers,
                         const std::function<void(std::size_t, std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  Progress progress{stage, 0, count};
  std::exception_ptr failure;
  const auto report = [&] {
    stage.empty() ? throw_if_cancelled(context) : report_progress(context, progress);
  };
  report();
  // No exception leaves a task: TBB would cancel the loops inside other items, which then return
  // as if they had finished.
  const auto run_worker = [&](std::size_t worker) {
    try {
      for (std::size_t item = next++; item < count; item = next++) {
        work(item, worker);
        const std::scoped_lock lock(mutex);
        ++progress.done;
        report();
      }
    } catch (...) {
      const std::scoped_lock lock(mutex);
      next = count;
      if (!failure) failure = std::current_exception();
    }
  };
  ContextAccess::arena(context).execute(
      [&] { tbb::parallel_for(std::size_t{0}, workers, run_worker); });
  if (failure) std::rethrow_exception(failure);
}

std::size_t pipeline_slots(const Context& context) {
  return 2 * static_cast<std::size_t>(context.threads());
}

void ordered_pipeline(const Context& context, std::size_t count, const PipelineStage& work,
                      const PipelineStage& finish) {
  struct Item {
    std::size_t index = 0;
    std::exception_ptr failure;
  };
  const std::size_t slots = pipeline_slots(context);
  std::size_t next = 0;
  const auto start = [&](tbb::flow_control& control) {
    if (next == count) control.stop();
    return Item{next++, nullptr};
  };
  const auto run = [&](Item item) {
    try {
      throw_if_cancelled(context);
      work(item.index, item.index % slots);
    } catch (...) {
      item.failure = std::current_exception();
    }
    return item;
  };
  const auto end = [&](const Item& item) {
    if (item.failure) std::rethrow_exception(item.failure);
    finish(item.index, item.index % slots);
  };
  ContextAccess::arena(context).execute([&] {
    using tbb::filter_mode;
    tbb::parallel_pipeline(slots,
                           tbb::make_filter<void, Item>(filter_mode::serial_in_order, start) &
                               tbb::make_filter<Item, Item>(filter_mode::parallel, run) &
                               tbb::make_filter<Item, void>(filter_mode::serial_in_order, end));
  });
}

}  // namespace bitlathe
