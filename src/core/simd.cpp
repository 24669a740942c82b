#include "core/simd.h"

#include <fmt/ranges.h>
#include <hwy/highway.h>
#include <hwy/targets.h>

#include <cstdint>

#include "bitlathe/version.h"
#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

// Remembered, because Highway reports only the forced target while one is forced.
const std::vector<std::int64_t>& available_targets() {
  static const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

}  // namespace

std::vector<std::string_view> simd_targets() {
  std::vector<std::string_view> names;
  for (const std::int64_t target : available_targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_simd_target(std::string_view name) {
  for (const std::int64_t target : available_targets()) {
    if (lower_case(hwy::TargetName(target)) == lower_case(name)) {
      hwy::SetSupportedTargetsForTest(target);
      return;
    }
  }
  fail(ErrorCode::InvalidArgument, "this CPU and build have no SIMD target \"{}\"; they have {}",
       name, fmt::join(simd_targets(), ", "));
}

std::string_view simd_target() {
  return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front());
}

}  // namespace bitlathe
