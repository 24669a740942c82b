#pragma once

#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "bitlathe/context.h"

namespace bitlathe {

[[nodiscard]] bool stderr_is_terminal();

struct ProcessResult {
  /// Why the program could not be started, if it could not.
  std::error_code start_error = {};
  bool succeeded = false;
  /// The last part of all that it wrote.
  std::string output = {};
};

/// Runs the first of `programs` that exists, with `words` as its name and arguments, and no shell.
/// Cancelling the context kills it.
ProcessResult run_process(std::span<const char* const> programs, std::vector<std::string> words,
                          bool shares_stderr, const Context& context);

}  // namespace bitlathe
