// What the `bitlathe` command does, as functions. docs/command.md describes the options and
// reports.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/report.h"

namespace bitlathe {

struct QuantizeFileOptions {
  /// A file, a checkpoint's folder, or hf://ORG/NAME.
  std::string input;
  /// Its ending picks the container.
  std::filesystem::path output;
  /// Empty for the container's default.
  std::string scheme = {};
  /// Each is "REGEX=SCHEME". The first whose expression is found in a tensor's name decides.
  std::vector<std::string> overrides = {};
  /// An importance matrix from llama-imatrix, for GGUF output.
  std::filesystem::path imatrix = {};
  /// Report the plan and write nothing.
  bool dry_run = false;
};

Report quantize_file(const QuantizeFileOptions& options,
                     const Context& context = Context::shared());

/// What a model file holds, from its header alone.
Report inspect_file(const std::string& input, const Context& context = Context::shared());

/// Every name that `scheme` takes.
Report list_schemes();

}  // namespace bitlathe
