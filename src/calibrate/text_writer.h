// Has a model write text of its own, many sequences at a time, within a memory limit.
#pragma once

#include <cstddef>

#include "calibrate/runnable_model.h"

namespace bitlathe {

/// `bytes` is what it may use. The more there is, the fewer times the weights are read.
TextWriter text_writer(const RunnableModel& model, std::size_t bytes);

/// With one sequence at a time.
std::size_t least_writing_bytes(const RunnableModel& model);
/// With all the weights at hand, and as many sequences as so many tokens take.
std::size_t most_writing_bytes(const RunnableModel& model, std::size_t tokens);

}  // namespace bitlathe
