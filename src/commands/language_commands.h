// `calibrate` and `compare` on language models and text.
#pragma once

#include <span>

#include "bitlathe/commands.h"
#include "diagnosis/outcomes.h"

namespace bitlathe {

/// Writes an imatrix.
Report calibrate_language_model(const CalibrateFileOptions& options, const Context& context);

/// Adds how the predictions differ to the report on each file's tensors. Only a single file has
/// `outcomes`, which get their divergences.
void compare_language_models(const CompareFilesOptions& options, std::span<const std::string> files,
                             std::span<Outcome> outcomes, const Context& context,
                             std::span<Report> reports);

}  // namespace bitlathe
