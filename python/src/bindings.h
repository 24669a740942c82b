// bitlathe._core: the library as it is, for the Python package to make convenient.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>

#include "bitlathe/context.h"
#include "bitlathe/error.h"

namespace bitlathe::python {

namespace nb = nanobind;

/// While it lives, other Python threads run, and a signal handler that raises stops the work.
class LongCall {
 public:
  LongCall();
  ~LongCall();
  LongCall(const LongCall&) = delete;
  LongCall& operator=(const LongCall&) = delete;

  /// For ContextOptions::should_stop. Leaves the handler's exception set.
  static bool interrupted();

 private:
  LongCall* outer_;
  std::chrono::steady_clock::time_point next_check_;
  bool interrupted_ = false;
  PyThreadState* thread_;
};

using Long = nb::call_guard<LongCall>;

void bind_tensors(nb::module_& module);
void bind_commands(nb::module_& module);

}  // namespace bitlathe::python
