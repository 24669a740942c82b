// A report as Markdown, for a model card: a table of the files, a chart and the command.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/report.h"

namespace bitlathe {

/// A command's words after `bitlathe`, in groups that belong together: {"--scheme", "q4_k_m"}.
using CommandLine = std::vector<std::vector<std::string>>;

struct Card {
  std::string markdown;
  /// An SVG, or empty if there is nothing to draw.
  std::string chart;
};

/// The Markdown finds the chart beside it, under `chart_name`.
Card render_card(const Report& report, const CommandLine& command, std::string_view chart_name);

}  // namespace bitlathe
