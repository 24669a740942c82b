// Which option of `quantize` applies to which output. The options go no further than this.
#pragma once

#include "bitlathe/commands.h"
#include "outputs/recipe.h"

namespace bitlathe {

/// Of an option that has a member for one value and another for all.
std::vector<std::string> all_values(const std::string& first, std::vector<std::string> all);

/// Throws InvalidArgument for an option that does not apply to the output, or to the other options.
Recipe recipe_for(const QuantizeFileOptions& options);

/// What `compare` and `calibrate` are to run a language model on, and how.
CalibrationRecipe calibration_recipe(const CompareFilesOptions& options);
CalibrationRecipe calibration_recipe(const CalibrateFileOptions& options);

/// Refuses the options for that where no text is run, and values that they cannot have.
void check_text_options(const CompareFilesOptions& options, bool runs_on_text);
void check_text_options(const CalibrateFileOptions& options, bool runs_on_text);

}  // namespace bitlathe
