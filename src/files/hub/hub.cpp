#include "files/hub/hub.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/text.h"

namespace bitlathe {
namespace {

/// A running `hf` whose output comes through a pipe. It does not outlive this object.
class HubCommand {
 public:
  HubCommand(std::vector<std::string> words, bool shares_stderr) {
    std::array<int, 2> ends = {};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_to_start(errno);
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (!shares_stderr) ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    // The second is the one in the environment that this was built in.
    int error = ENOENT;
    for (const char* program : {"hf", BITLATHE_HF_PROGRAM}) {
      if (error != ENOENT) break;
      error = ::posix_spawnp(&process_, program, &actions, nullptr, arguments.data(), environ);
    }
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);
    pipe_ = ends[0];
    if (error != 0) {
      ::close(pipe_);
      fail_to_start(error);
    }
  }

  ~HubCommand() {
    ::close(pipe_);
    if (process_ == 0) return;
    ::kill(process_, SIGKILL);
    succeeded();
  }

  HubCommand(const HubCommand&) = delete;
  HubCommand& operator=(const HubCommand&) = delete;

  /// The last part of all that it writes.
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
  [[noreturn]] static void fail_to_start(int error) {
    fail(
        ErrorCode::Io,
        "cannot run the Hub's `hf` command ({}); install it with `pip install huggingface_hub`, or "
        "download the model and name its folder",
        std::generic_category().message(error));
  }

  pid_t process_ = 0;
  int pipe_ = -1;
};

/// Versions of `hf` print the folder bare, or after "path: " or "path=".
std::string folder_in(std::string_view output) {
  const std::size_t inside = output.rfind("/snapshots/");
  if (inside == std::string_view::npos) return "";
  std::string_view line = output.substr(output.find_last_of("\r\n", inside) + 1);
  line = line.substr(0, line.find_first_of("\r\n"));
  for (const std::string_view label : {"  path: ", "path="}) {
    if (line.starts_with(label)) line.remove_prefix(label.size());
  }
  return std::string(line);
}

/// The last few lines, on one.
std::string last_words(std::string_view output) {
  constexpr std::size_t kShownBytes = 600;
  output = output.substr(0, output.find_last_not_of(" \r\n") + 1);
  if (output.size() > kShownBytes) {
    output.remove_prefix(output.size() - kShownBytes);
    output.remove_prefix(output.find('\n') + 1);
  }
  return replaced(output, "\n", " ");
}

}  // namespace

std::filesystem::path hub_download(const HubAddress& address,
                                   const std::vector<std::string>& patterns,
                                   const Context& context) {
  std::vector<std::string> words = {"hf", "download", address.repository};
  if (address.type != "model") words.push_back("--repo-type=" + address.type);
  if (!address.revision.empty()) words.push_back("--revision=" + address.revision);
  for (const std::string& pattern : patterns) words.push_back("--include=" + pattern);
  const bool shows_progress = wants_progress(context) && ::isatty(STDERR_FILENO) != 0;
  if (!shows_progress) words.emplace_back("--quiet");

  HubCommand command(std::move(words), shows_progress);
  const std::string output = command.read_output(context);
  const bool succeeded = command.succeeded();
  throw_if_cancelled(context);
  std::filesystem::path folder = folder_in(output);
  if (!succeeded || folder.empty()) {
    fail(ErrorCode::Io,
         "cannot download hf://{}; check its name and the network, and for a private or gated "
         "model run `hf auth login`{}{}",
         address.repository, output.empty() ? "" : ". hf said: ", last_words(output));
  }
  return folder;
}

std::string literal_pattern(std::string_view name) {
  return replaced(replaced(replaced(name, "[", "[[]"), "*", "[*]"), "?", "[?]");
}

}  // namespace bitlathe
