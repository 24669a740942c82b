#pragma once

#include <functional>
#include <variant>

#include "bitlathe/context.h"
#include "bitlathe/report.h"

namespace bitlathe::cli {

inline constexpr int kFailure = 1;
inline constexpr int kUsageError = 2;

struct Invocation {
  std::function<Report(const Context&)> command;
  int threads = 0;
  bool json = false;
  bool quiet = false;
};

/// What to run, or an exit status once help, the version or a usage error has been printed.
std::variant<Invocation, int> parse_arguments(int argc, char** argv);

}  // namespace bitlathe::cli
