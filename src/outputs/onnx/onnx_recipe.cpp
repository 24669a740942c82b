#include "outputs/onnx/onnx_recipe.h"

#include <bit>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe::onnx {
namespace {

/// A signal-to-noise ratio of 20 dB.
constexpr double kUsualErrorLimit = 0.1;

void require(bool condition, std::string_view otherwise) {
  if (!condition) fail(ErrorCode::InvalidArgument, "{}", otherwise);
}

}  // namespace

Recipe::Recipe(const QuantizeFileOptions& options)
    : scheme(options.scheme.empty() ? "int8" : lower_case(options.scheme)),
      methods({RangeMethod::mse(), RangeMethod::min_max(), RangeMethod::percentile(99.999),
               RangeMethod::percentile(), RangeMethod::entropy(), RangeMethod::std_dev(6)}),
      error_limit(options.max_error.value_or(kUsualErrorLimit)),
      overrides(options.overrides) {
  const bool is_calibrated = !options.calibration.empty();
  if (scheme == "int8") {
    form = is_calibrated ? Form::Static : Form::Dynamic;
  } else if (scheme == "int4" || scheme == "f16") {
    form = scheme == "int4" ? Form::Blocks : Form::Half;
  } else {
    fail(ErrorCode::InvalidArgument, "ONNX output has no scheme \"{}\"; use int8, int4 or f16",
         options.scheme);
  }
  if (!options.granularity.empty()) {
    const Granularity wanted = Granularity::parse(options.granularity);
    block_size = wanted.group_size;
    require(
        form == Form::Blocks
            ? wanted == Granularity::per_group(block_size) && std::has_single_bit(block_size) &&
                  block_size >= 16 && block_size <= 256
            : scheme == "int8" && wanted == Granularity::per_channel(),
        "in ONNX, --granularity is channel for int8, and group:16, 32, 64, 128 or 256 for int4");
  }
  if (!options.range.empty()) {
    methods = {RangeMethod::parse(options.range)};
    require(form == Form::Static, "--range is for static int8, which needs --calibration");
  }
  require(error_limit >= 0,
          "--max-error is a share of the output, such as 0.05, or inf for no limit");
  require(!options.max_error || is_calibrated || !options.validation.empty(),
          "--max-error needs samples to measure on; pass --calibration or --validation");
  require(options.calibration != "auto",
          "an ONNX model cannot make its own samples; pass a file or a folder to --calibration");
  require(
      options.imatrix.empty() && options.size.empty() && options.max_memory.empty() &&
          options.tokens == 0,
      "--imatrix, --size, --tokens and --max-memory are for language models, not for ONNX output");
  for (const Overrides::Rule& rule : overrides.rules()) {
    if (lower_case(rule.scheme) == "f32" || means_keep(rule.scheme)) continue;
    fail(ErrorCode::InvalidArgument,
         "in ONNX, an override keeps nodes in float: write REGEX=f32, not \"{}\"", rule.text);
  }
}

}  // namespace bitlathe::onnx
