#include "terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "bitlathe/report.h"

namespace bitlathe::cli {
namespace {

constexpr int kBarWidth = 30;
constexpr std::chrono::milliseconds kRedrawAfter(100);

// Unlike fmt::print, this does not throw when nobody is listening.
void write_error(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

void Terminal::show_progress(const Progress& progress) {
  static const bool is_terminal = ::isatty(STDERR_FILENO) != 0;
  if (!is_terminal || progress.total == 0) return;
  const Clock::time_point now = Clock::now();
  if (progress.stage != stage_) {
    stage_ = progress.stage;
    stage_start_ = now;
  } else if (now - last_drawn_ < kRedrawAfter) {
    return;
  }
  last_drawn_ = now;
  drawn_ = true;

  const double share = static_cast<double>(progress.done) / static_cast<double>(progress.total);
  const double seconds = std::chrono::duration<double>(now - stage_start_).count();
  const std::string left =
      seconds > 2 && share > 0 ? fmt::format(", {:.0f} s left", seconds * (1 - share) / share) : "";
  const std::string filled(static_cast<std::size_t>(share * kBarWidth), '#');
  write_error(
      fmt::format("\r{} [{:.<{}}] {:3.0f}%{}\033[K", stage_, filled, kBarWidth, 100 * share, left));
}

void Terminal::clear_progress() {
  if (drawn_) write_error("\r\033[K");
  drawn_ = false;
}

void Terminal::print(std::string_view prefix, std::string_view message) {
  clear_progress();
  write_error(fmt::format("{}{}\n", prefix, printable(message)));
}

}  // namespace bitlathe::cli
