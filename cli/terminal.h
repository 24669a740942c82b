#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "bitlathe/context.h"

namespace bitlathe::cli {

/// Standard error: messages, and below them a progress bar if it is a terminal.
class Terminal {
 public:
  void show_progress(const Progress& progress);
  void print(std::string_view prefix, std::string_view message);
  void clear_progress();

 private:
  using Clock = std::chrono::steady_clock;

  std::string stage_;
  Clock::time_point stage_start_;
  Clock::time_point last_drawn_;
  bool drawn_ = false;
};

}  // namespace bitlathe::cli
