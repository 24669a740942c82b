#pragma once

#include <string>

#include "bitlathe/report.h"

namespace bitlathe {

/// A field's value as people read it, in its unit: "105.5 MB", "7.2%".
std::string display(const Field& field);

}  // namespace bitlathe
