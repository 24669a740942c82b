// `calibrate` and `compare` on language models and text.
#pragma once

#include "bitlathe/commands.h"

namespace bitlathe {

/// Writes an imatrix.
Report calibrate_language_model(const CalibrateFileOptions& options, const Context& context);

/// Adds how the predictions differ to the report on the two models' tensors.
void compare_language_models(const CompareFilesOptions& options, const Context& context,
                             Report& report);

}  // namespace bitlathe
