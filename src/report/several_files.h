// The report of a run that made or compared several files.
#pragma once

#include <span>

#include "bitlathe/report.h"

namespace bitlathe {

/// From the report that each file would have had alone. Each summary becomes a row of `files`, and
/// the rows of the other tables say which `file` they are of.
Report merge_reports(std::span<const Report> reports);

/// Whether it came from merge_reports.
bool is_merged(const Report& report);

/// The table `files`, which for a report on one file is made from its summary. Only the figures
/// that tell files apart have labels, and the first is the file's name.
Table files_table(const Report& report);

}  // namespace bitlathe
