#include "commands/run_command.h"

#include <chrono>

#include "core/fail.h"
#include "files/io/output_file.h"
#include "files/io/paths.h"
#include "report/page/page.h"

namespace bitlathe {

Report run_command(const std::function<Report()>& work, const PageRequest& page) {
  const auto start = std::chrono::steady_clock::now();
  if (!page.path.empty()) {
    if (!has_ending(page.path, ".html") && !has_ending(page.path, ".htm")) {
      fail(ErrorCode::InvalidArgument,
           "--report writes a web page, so \"{}\" should end in .html; --json prints the figures",
           page.path.string());
    }
    refuse_to_replace(page.inputs, page.path);
    require_writable(page.path);
  }
  Report report = work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  report.summary.push_back({"seconds", "time", elapsed.count(), Unit::Seconds});
  if (page.path.empty()) return report;
  const std::string html = render_page(report);
  OutputFile file(page.path);
  file.write(0, std::as_bytes(std::span(html)));
  file.commit();
  report.summary.push_back({"report", "report", page.path.string()});
  return report;
}

}  // namespace bitlathe
