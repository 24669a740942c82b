// What every command does around its own work.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "bitlathe/report.h"
#include "files/io/output_file.h"
#include "report/page/card.h"

namespace bitlathe {

/// Tries it, so that a mistake shows before long work.
inline void require_writable(const std::filesystem::path& path) { const OutputFile trial(path); }

/// The page that --report asks for, if its path is not empty. It must not replace an input.
struct PageRequest {
  std::filesystem::path path = {};
  std::vector<std::filesystem::path> inputs = {};
  /// For Markdown.
  CommandLine command = {};
};

/// Otherwise --report writes Markdown, or nothing.
bool is_web_page(const std::filesystem::path& path);

/// Adds the time that `work` took to its report, and writes the page. A page that cannot be written
/// is refused before the work.
Report run_command(const std::function<Report()>& work, const PageRequest& page = {});

}  // namespace bitlathe
