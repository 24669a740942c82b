// The one way from a recipe to a quantized model. An output is a class with these steps, each of
// which takes the value that the one before gave:
//
//   Output(recipe)   refuses a scheme that the format cannot hold, before anything is read
//   open             gives the model, whose `files` are all that was read
//   plan             settles each tensor's type and place
//   calibrate        if the output has it: runs the model, and gives the final plan
//
// `execute` and `report_on` go by the type of that plan. Nothing is in place until the commit.
#pragma once

#include "core/parallel.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// Throws if the output cannot be written, or would replace one of `inputs`.
void check_destination(const Recipe& recipe, std::vector<std::filesystem::path> inputs);

template <class Output>
Report drive(const Recipe& recipe, const Context& context) {
  // What can be wrong with the command shows before a long download.
  const Output output(recipe);
  check_destination(recipe, {});
  auto model = output.open(context);
  check_destination(recipe, model.files);
  const auto plan = [&] {
    if constexpr (requires { &Output::calibrate; }) {
      return output.calibrate(output.plan(std::move(model)), context);
    } else {
      return output.plan(std::move(model));
    }
  }();
  auto written = execute(plan, recipe, context);
  Report report = report_on(plan, written, recipe, context);
  throw_if_cancelled(context);
  if (!recipe.dry_run) written.commit();
  return report;
}

}  // namespace bitlathe
