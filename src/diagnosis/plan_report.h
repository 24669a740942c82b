#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bitlathe/error_measures.h"
#include "diagnosis/outcomes.h"
#include "engine/plan.h"

namespace bitlathe {

/// The report of `quantize`. `measures` has an entry for each tensor, and a dry run has none.
Report report_plan(std::string_view input, const std::filesystem::path& output, const Plan& plan,
                   std::size_t input_bytes, std::optional<std::span<const ErrorMeasures>> measures);

/// For diagnose(). `written` has the output's tensors, if it can be read back.
std::vector<Outcome> outcomes_of(const Plan& plan, std::span<const ErrorMeasures> measures,
                                 std::span<const StoredTensor> written);

}  // namespace bitlathe
