#include "files/io/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "core/parallel.h"

namespace bitlathe {
namespace {

/// A program whose output comes through a pipe. It does not outlive this object.
class ChildProcess {
 public:
  ChildProcess() = default;
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  ~ChildProcess() {
    if (pipe_ >= 0) ::close(pipe_);
    if (process_ == 0) return;
    ::kill(process_, SIGKILL);
    succeeded();
  }

  /// Returns 0, or an errno.
  int start(std::span<const char* const> programs, std::vector<std::string> words,
            bool shares_stderr) {
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    std::array<int, 2> ends = {};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) return errno;
    pipe_ = ends[0];

    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (!shares_stderr) ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    int error = ENOENT;
    for (const char* program : programs) {
      if (error != ENOENT) break;
      error = ::posix_spawnp(&process_, program, &actions, nullptr, arguments.data(), environ);
    }
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);
    if (error != 0) process_ = 0;
    return error;
  }

  [[nodiscard]] std::string read_output(const Context& context) const {
    constexpr int kPollMilliseconds = 50;
    constexpr std::size_t kKeptBytes = 16384;
    std::string output;
    std::array<char, 4096> buffer = {};
    for (pollfd watched = {pipe_, POLLIN, 0};;) {
      throw_if_cancelled(context);
      if (::poll(&watched, 1, kPollMilliseconds) <= 0) continue;
      const ssize_t count = ::read(pipe_, buffer.data(), buffer.size());
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) return output;
      output.append(buffer.data(), static_cast<std::size_t>(count));
      if (output.size() > kKeptBytes) output.erase(0, output.size() - kKeptBytes);
    }
  }

  /// Waits for it to end.
  bool succeeded() noexcept {
    int status = 0;
    while (::waitpid(process_, &status, 0) < 0 && errno == EINTR) continue;
    process_ = 0;
    return status == 0;
  }

 private:
  pid_t process_ = 0;
  int pipe_ = -1;
};

}  // namespace

bool stderr_is_terminal() { return ::isatty(STDERR_FILENO) != 0; }

ProcessResult run_process(std::span<const char* const> programs, std::vector<std::string> words,
                          bool shares_stderr, const Context& context) {
  ChildProcess child;
  if (const int error = child.start(programs, std::move(words), shares_stderr); error != 0)
    return {.start_error = {error, std::generic_category()}};
  std::string output = child.read_output(context);
  const bool succeeded = child.succeeded();
  throw_if_cancelled(context);
  return {.succeeded = succeeded, .output = std::move(output)};
}

}  // namespace bitlathe
