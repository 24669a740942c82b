#include <fmt/base.h>

#include "bitlathe/version.h"

int main() { fmt::println("bitlathe {} ({})", bitlathe::version(), bitlathe::simd_target()); }
