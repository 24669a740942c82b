#include "commands/language_commands.h"

#include <algorithm>

#include "calibrate/budget.h"
#include "calibrate/divergence.h"
#include "calibrate/importance_pass.h"
#include "calibrate/text_writer.h"
#include "commands/options.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "files/tensor_file/tensor_file.h"
#include "models/imatrix_writer.h"
#include "models/open_model.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// A model opened, and given its text.
struct ModelAndText {
  ModelAndText(const std::string& input, const CalibrationRecipe& recipe, const Context& context)
      : source(recipe),
        stored(open_language_model(input, context)),
        model(stored, recipe.device, context),
        chunk_tokens(model.chunk_tokens(recipe)),
        text(prepare_text(source, model.llama().vocabulary(), chunk_tokens, 0,
                          text_writer(model, Budget(model).left_of(recipe.memory_limit)))) {}

  TextSource source;
  GgufModel stored;
  RunnableModel model;
  std::size_t chunk_tokens;
  ChunkedText text;
};

void require_same_tokens(const ModelAndText& run, const GgufModel& quantized,
                         std::string_view original_name, std::string_view quantized_name) {
  const RunnableModel other(quantized, run.model.device(), run.model.context());
  const LlamaVocabulary& before = run.model.llama().vocabulary();
  const LlamaVocabulary& after = other.llama().vocabulary();
  const std::string sample = "Both must cut this text, 1234 naïve words, alike.\n";
  if (after.size() != before.size() || other.llama().longest_text() < run.chunk_tokens ||
      after.leading_token() != before.leading_token() ||
      after.tokenize(sample) != before.tokenize(sample)) {
    fail(ErrorCode::ShapeMismatch,
         "{} and {} have different tokenizers or context lengths; compare a model with its own "
         "quantized form",
         original_name, quantized_name);
  }
}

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
  const CalibrationRecipe recipe = calibration_recipe(options);
  const ModelAndText run(input, recipe, context);
  refuse_to_replace(run.stored.files, output);
  const auto [entries, coverage] = gather_importances(
      run.model, run.text.chunks, recipe.memory_limit, std::filesystem::temp_directory_path());
  write_imatrix(entries, text_path.filename().string(), run.text.chunks.size(), run.chunk_tokens,
                file);
  file.commit();

  Report report{.command = "calibrate", .warnings = run.stored.warnings};
  report.summary = {text_field("input", "input", input),
                    text_field("output", "imatrix", output.string()),
                    text_field("data", "run on", options.data),
                    count_field("tokens", "tokens", run.text.chunks.size() * run.chunk_tokens),
                    count_field("entries", "tensors covered", entries.size())};
  append(report.summary, coverage.fields());
  report.warnings.insert(report.warnings.end(), run.text.warnings.begin(), run.text.warnings.end());
  coverage.warn(report.warnings);
  return report;
}

void compare_language_models(const CompareFilesOptions& options, std::span<const std::string> files,
                             std::span<Outcome> outcomes, const Context& context,
                             std::span<Report> reports) {
  const CalibrationRecipe recipe = calibration_recipe(options);
  std::vector<GgufModel> others;
  for (const std::string& file : files) others.push_back(open_language_model(file, context));
  const ModelAndText run(options.original, recipe, context);
  for (std::size_t i = 0; i < files.size(); ++i)
    require_same_tokens(run, others[i], options.original, files[i]);
  const TextChunks& text = run.text.chunks;
  Budget budget(run.model);
  budget.add_comparison(
      *run.model.trace(std::span(text).first(1), scored_outputs(run.chunk_tokens)), text.size(),
      !outcomes.empty());
  const Resources resources =
      budget.share_out(recipe.memory_limit, std::filesystem::temp_directory_path());
  const std::vector<Record> figures =
      compare_predictions(run.model, others, text, resources, !outcomes.empty());
  if (!outcomes.empty() && !is_packed_checkpoint(others.front()))
    measure_divergences(run.model, text, outcomes, recipe.memory_limit);
  for (std::size_t i = 0; i < reports.size(); ++i) {
    reports[i].summary.push_back(text_field("data", "run on", options.data));
    append(reports[i].summary, figures[i]);
    std::ranges::copy(run.text.warnings, std::back_inserter(reports[i].warnings));
    // Hundreds of weight errors would bury the figures that matter more.
    reports[i].tables.front().title.clear();
  }
}

}  // namespace bitlathe
