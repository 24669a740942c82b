#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bitlathe/commands.h"
#include "bitlathe/error_measures.h"
#include "diagnosis/outcomes.h"
#include "engine/plan.h"

namespace bitlathe {

/// The report of `quantize`. `measures` has an entry for each tensor, or none on a dry run.
Report report_plan(const QuantizeFileOptions& options, const Plan& plan, std::size_t input_bytes,
                   std::span<const ErrorMeasures> measures);

/// For diagnose(). `written` has the output's tensors, if it can be read back.
std::vector<Outcome> outcomes_of(const Plan& plan, std::span<const ErrorMeasures> measures,
                                 std::span<const StoredTensor> written);

}  // namespace bitlathe
