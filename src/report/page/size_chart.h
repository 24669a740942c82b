#pragma once

#include <string>
#include <vector>

#include "bitlathe/report.h"

namespace bitlathe::page {

/// For each row of a files_table: the file's name without its folders, unless two are then alike.
std::vector<std::string> short_names(const Table& files);

/// KL divergence against size, as an SVG that can stand alone. Empty unless two files have one.
std::string size_chart(const Table& files);

}  // namespace bitlathe::page
