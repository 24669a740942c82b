// Pictures of the tables in diagnosis/tables.h, as markup that needs no script.
#pragma once

#include <string>

#include "bitlathe/report.h"

namespace bitlathe::page {

/// A row of bars for each error that was measured, and one for the bits.
std::string layer_chart(const Table& layers);

/// The share of the loss beside the share of the bytes, for the first few.
std::string role_chart(const Table& roles);

std::string histogram_chart(const Record& histogram);

}  // namespace bitlathe::page
