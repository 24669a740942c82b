// What operations do with a Context: share out work, tell of progress, and stop when asked.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "bitlathe/context.h"

namespace bitlathe {

void throw_if_cancelled(const Context& context);
bool wants_progress(const Context& context);
void report_progress(const Context& context, const Progress& progress);
void report_notice(const Context& context, std::string_view notice);

/// Calls `work(begin, end)` on each piece [i * grain, (i + 1) * grain) of [0, count). The pieces do
/// not depend on the thread count, so sums kept by piece are reproducible.
void parallel_for(const Context& context, std::size_t count, std::size_t grain,
                  const std::function<void(std::size_t begin, std::size_t end)>& work);

/// Calls `work(item, worker)` for items [0, count), starting them in order. Calls with one
/// `worker`, which is below `workers`, never overlap, so each worker can own something large. After
/// a failure no more are started. Progress is reported as `stage`, unless that is empty.
void for_each_on_workers(const Context& context, std::string_view stage, std::size_t count,
                         std::size_t workers,
                         const std::function<void(std::size_t item, std::size_t worker)>& work);

using PipelineStage = std::function<void(std::size_t item, std::size_t slot)>;

/// How many items ordered_pipeline has under way at most.
std::size_t pipeline_slots(const Context& context);

/// Runs `work` on items [0, count) in parallel, and `finish` on each in order, one at a time. An
/// item owns its slot, below pipeline_slots(), until it is finished. Of several failures, the
/// first item's is thrown.
void ordered_pipeline(const Context& context, std::size_t count, const PipelineStage& work,
                      const PipelineStage& finish);

}  // namespace bitlathe
