#include "bitlathe/version.h"

namespace bitlathe {

std::string_view version() { return BITLATHE_VERSION; }

}  // namespace bitlathe
