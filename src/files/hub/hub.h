// Models on the Hugging Face Hub, fetched into its cache by its own `hf` command.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"

namespace bitlathe {

/// hf://[TYPE/]ORG/NAME[@REVISION][/FILE], or the URL of such a page on the Hub's site.
struct HubAddress {
  std::string repository = {};
  std::string revision = {};
  /// A folder ends in a slash.
  std::string file = {};
  std::string type = "model";

  /// Empty if `input` is a path. For a missing path that looks like ORG/NAME, throws a hint.
  static std::optional<HubAddress> parse(std::string_view input);
};

/// Fetches the files that match `patterns`, in which * stands for anything, and returns the
/// repository's folder in the cache. A pattern that matches nothing is no error. `hf` shows its
/// own progress if stderr is a terminal and the context has a progress callback.
std::filesystem::path hub_download(const HubAddress& address,
                                   const std::vector<std::string>& patterns,
                                   const Context& context);

/// The pattern that matches `name` alone.
std::string literal_pattern(std::string_view name);

}  // namespace bitlathe
