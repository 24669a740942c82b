#include "files/hub/hub.h"

#include <array>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/text.h"
#include "files/io/child_process.h"

namespace bitlathe {
namespace {

// The second is the one in the environment that this was built in.
constexpr std::array<const char*, 2> kHubPrograms = {"hf", BITLATHE_HF_PROGRAM};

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
  const bool shows_progress = wants_progress(context) && stderr_is_terminal();
  if (!shows_progress) words.emplace_back("--quiet");

  const auto [start_error, succeeded, output] =
      run_process(kHubPrograms, std::move(words), shows_progress, context);
  if (start_error) {
    fail(
        ErrorCode::Io,
        "cannot run the Hub's `hf` command ({}); install it with `pip install huggingface_hub`, or "
        "download the model and name its folder",
        start_error.message());
  }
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
