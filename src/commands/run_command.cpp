#include "commands/run_command.h"

#include <chrono>

#include "core/fail.h"
#include "files/io/output_file.h"
#include "files/io/paths.h"
#include "report/page/page.h"

namespace bitlathe {
namespace {

std::filesystem::path chart_beside(std::filesystem::path markdown) {
  return markdown.replace_extension(".svg");
}

void check_page(const PageRequest& page) {
  std::vector<std::filesystem::path> paths = {page.path};
  if (has_ending(page.path, ".md")) {
    paths.push_back(chart_beside(page.path));
  } else if (!is_web_page(page.path)) {
    fail(ErrorCode::InvalidArgument,
         "--report writes a web page or Markdown, so \"{}\" should end in .html or .md; --json "
         "prints the figures",
         page.path.string());
  }
  for (const std::filesystem::path& path : paths) {
    refuse_to_replace(page.inputs, path);
    require_writable(path);
  }
}

void write_text(const std::filesystem::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.commit();
}

void write_page(const PageRequest& page, const Report& report) {
  if (is_web_page(page.path)) return write_text(page.path, render_page(report));
  const std::filesystem::path chart = chart_beside(page.path);
  const Card card = render_card(report, page.command, chart.filename().string());
  if (!card.chart.empty()) write_text(chart, card.chart);
  write_text(page.path, card.markdown);
}

}  // namespace

bool is_web_page(const std::filesystem::path& path) {
  return has_ending(path, ".html") || has_ending(path, ".htm");
}

Report run_command(const std::function<Report()>& work, const PageRequest& page) {
  const auto start = std::chrono::steady_clock::now();
  if (!page.path.empty()) check_page(page);
  Report report = work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  report.summary.push_back({"seconds", "time", elapsed.count(), Unit::Seconds});
  if (page.path.empty()) return report;
  write_page(page, report);
  report.summary.push_back({"report", "report", page.path.string()});
  return report;
}

}  // namespace bitlathe
