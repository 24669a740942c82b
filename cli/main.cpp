#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <exception>
#include <new>

#include "arguments.h"
#include "bitlathe/error.h"
#include "terminal.h"

namespace bitlathe::cli {
namespace {

std::atomic<Context*> running_context = nullptr;
std::atomic<int> received_signal = 0;

/// While it lives, a signal cancels the work, which then removes its temporary files. A second
/// signal of the same kind ends the process at once.
class CancelOnSignal {
 public:
  explicit CancelOnSignal(Context& context) {
    running_context = &context;
    struct sigaction action = {};
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    action.sa_handler = [](int signal) {
      received_signal = signal;
      if (Context* running = running_context) running->cancel();
    };
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      // A signal that the caller ignores, as nohup does, stays ignored.
      struct sigaction previous = {};
      ::sigaction(signal, nullptr, &previous);
      if (previous.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
    }
    // A limit on file sizes then shows as a failed write.
    std::signal(SIGXFSZ, SIG_IGN);
  }
  ~CancelOnSignal() { running_context = nullptr; }
  CancelOnSignal(const CancelOnSignal&) = delete;
  CancelOnSignal& operator=(const CancelOnSignal&) = delete;
};

/// Every part of every file of a ladder is open at once.
void allow_many_open_files() {
  rlimit limit = {};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

void run(const Invocation& invocation, Terminal& terminal) {
  allow_many_open_files();
  ContextOptions options{.threads = invocation.threads};
  if (!invocation.quiet) {
    options.on_progress = [&](const Progress& progress) { terminal.show_progress(progress); };
    options.on_notice = [&](std::string_view notice) { terminal.print("", notice); };
  }
  Context context(options);
  const CancelOnSignal cancel_on_signal(context);
  const Report report = invocation.command(context);

  terminal.clear_progress();
  for (const std::string& warning : report.warnings) terminal.print("warning: ", warning);
  const std::string text = invocation.json    ? report.to_json()
                           : invocation.quiet ? ""
                                              : report.to_text();
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw Error(ErrorCode::Io, "cannot write the report to standard output");
  }
}

int run_command_line(int argc, char** argv) {
  Terminal terminal;
  try {
    const auto parsed = parse_arguments(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    run(std::get<Invocation>(parsed), terminal);
    return 0;
  } catch (const Error& error) {
    terminal.print("error: ", error.what());
    // A shell stops its script only if the program dies of the signal.
    if (received_signal != 0) std::raise(received_signal);
    return error.code() == ErrorCode::InvalidArgument ? kUsageError : kFailure;
  } catch (const std::bad_alloc&) {
    terminal.print("error: ", "out of memory");
  } catch (const std::exception& error) {
    terminal.print("error: ", error.what());
  }
  return kFailure;
}

}  // namespace
}  // namespace bitlathe::cli

int main(int argc, char** argv) { return bitlathe::cli::run_command_line(argc, argv); }
