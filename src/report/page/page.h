// A report as one HTML page: four answers, then the evidence for them.
#pragma once

#include <string>

#include "bitlathe/report.h"

namespace bitlathe {

/// It loads nothing, and shows what it can of a report that lacks the tables of --report.
std::string render_page(const Report& report);

}  // namespace bitlathe
