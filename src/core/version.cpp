#include "bitlathe/version.h"

namespace bitlathe {

std::string_view version() { return BITLATHE_VERSION; }

std::string_view runtimes() { return BITLATHE_RUNTIMES; }

}  // namespace bitlathe
