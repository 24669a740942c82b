#include "commands/language_commands.h"

#include <algorithm>

#include "calibrate/divergence.h"
#include "calibrate/input_sites.h"
#include "calibrate/probe.h"
#include "commands/options.h"
#include "core/fail.h"
#include "files/tensor_file/tensor_file.h"
#include "models/imatrix_writer.h"
#include "models/open_model.h"
#include "outputs/gguf/runnable_file.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// A model opened, loaded, and given its text.
struct ModelAndText {
  /// Each copy gets room for `companions` more of its size.
  ModelAndText(const std::string& input, const CalibrationRecipe& recipe, std::size_t companions,
               const Context& context)
      : source(recipe.data, recipe.tokens, recipe.chunk_tokens),
        model(open_language_model(input, context)),
        file(model, std::filesystem::temp_directory_path(), context),
        pool(file.path(), context) {
    const std::size_t half = recipe.memory_limit / 2;
    pool.resize(pool.copies_within(half, (1 + companions) * pool.bytes_per_copy()));
    text = prepare_text(source, pool[0].vocabulary(), pool[0].chunk_tokens(), 0, pool.writer(half));
  }

  TextSource source;
  GgufModel model;
  RunnableFile file;
  ModelPool pool;
  Text text;
};

}  // namespace

Report calibrate_language_model(const CalibrateFileOptions& options, const Context& context) {
  if (options.inputs.size() != 1 || options.output.empty() || !options.scheme.empty() ||
      container_for(options.output).value_or(Container::Gguf) != Container::Gguf ||
      options.bins != 0) {
    fail(ErrorCode::InvalidArgument,
         "calibrating a language model takes one model and -o IMATRIX.gguf, and neither --scheme "
         "nor --bins");
  }
  const std::string& input = options.inputs.front();
  const std::filesystem::path& output = options.output;
  const std::filesystem::path text_path = options.data;
  refuse_to_replace({&text_path, 1}, output);
  OutputFile file(output);
  const ModelAndText run(input, calibration_recipe(options), 0, context);
  refuse_to_replace(run.model.files, output);

  std::vector<InputSite> sites = find_input_sites(run.pool[0]);
  std::vector<InputSite*> all(sites.size());
  std::ranges::transform(sites, all.begin(), [](InputSite& site) { return &site; });
  gather_hessians(run.pool, run.text.chunks, all, Hessian::Form::Diagonal, "calibrating", context);

  Coverage coverage;
  std::vector<ImatrixEntry> entries;
  for (const InputSite& site : sites) {
    coverage.add(site);
    for (const std::string& weight : site.weights) entries.push_back({weight, site.hessians});
  }
  write_imatrix(entries, text_path.filename().string(), run.text.chunks.size(),
                run.pool[0].chunk_tokens(), file);
  file.commit();

  Report report{.command = "calibrate", .warnings = run.model.warnings};
  report.summary = {
      text_field("input", "input", input), text_field("output", "imatrix", output.string()),
      text_field("data", "run on", options.data),
      count_field("tokens", "tokens", run.text.chunks.size() * run.pool[0].chunk_tokens()),
      count_field("entries", "tensors covered", entries.size())};
  append(report.summary, coverage.fields());
  report.warnings.insert(report.warnings.end(), run.text.warnings.begin(), run.text.warnings.end());
  coverage.warn(report.warnings);
  return report;
}

void compare_language_models(const CompareFilesOptions& options, std::span<Outcome> outcomes,
                             const Context& context, Report& report) {
  const RunnableFile file(open_language_model(options.quantized, context),
                          std::filesystem::temp_directory_path(), context);
  const ModelAndText run(options.original, calibration_recipe(options), 1, context);
  const ModelPool other(file.path(), context, run.pool.size());
  const std::string sample = "Both must cut this text, 1234 naïve words, alike.\n";
  if (other[0].vocabulary_size() != run.pool[0].vocabulary_size() ||
      other[0].chunk_tokens() != run.pool[0].chunk_tokens() ||
      other[0].vocabulary().leading_token() != run.pool[0].vocabulary().leading_token() ||
      other[0].vocabulary().tokenize(sample) != run.pool[0].vocabulary().tokenize(sample)) {
    fail(ErrorCode::ShapeMismatch,
         "{} and {} have different tokenizers or context lengths; compare a model with its own "
         "quantized form",
         options.original, options.quantized);
  }
  report.summary.push_back(text_field("data", "run on", options.data));
  append(report.summary, compare_predictions(run.pool, other, run.text.chunks, context));
  if (!outcomes.empty()) measure_divergences(run.pool, run.text.chunks, outcomes, context);
  report.warnings.insert(report.warnings.end(), run.text.warnings.begin(), run.text.warnings.end());
  // Hundreds of weight errors would bury the figures that matter more.
  report.tables.front().title.clear();
}

}  // namespace bitlathe
