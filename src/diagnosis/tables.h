// The tables that --report adds to a report, whatever kind of model fills them.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/calibration.h"
#include "bitlathe/error_measures.h"
#include "bitlathe/report.h"

namespace bitlathe {

inline constexpr std::size_t kHistogramsShown = 6;
inline constexpr std::size_t kSuggestionsShown = 3;

/// What loss is counted in. Each adds up over a model's parts, roughly: the errors as squares.
enum class LossMeasure { WeightError, Divergence, OutputError };

/// What the user should change for less loss. Overrides are suggested only with the first: under
/// --size or an error limit, what one gained would be taken from other tensors.
enum class Advice { Overrides, Size, ErrorLimit };

/// For the summary: which measure the other tables use, and the advice.
Record diagnosis_fields(LossMeasure measure, Advice advice);

/// Some of a model's tensors, taken together.
struct ModelPart {
  std::string name;
  std::size_t tensors = 0;
  std::size_t weights = 0;
  std::size_t bytes = 0;
  ErrorMeasures error = {};
  double loss = 0;
};

/// `parts` do not overlap, and cover all of the loss.
Table part_table(std::string key, std::span<const ModelPart> parts, LossMeasure measure);

/// `what` is "weights" or "inputs", and `kept` is how far the quantized values reach.
Record histogram_record(std::string_view name, std::string_view what, std::string_view type,
                        const CalibrationData& values, Range kept);

struct Suggestion {
  /// REGEX=SCHEME
  std::string rule;
  /// Indexes of what it changes.
  std::vector<std::size_t> members;
  std::size_t extra_bytes;
  double share_removed;
};

/// A few that remove much loss for their bytes, the best first, and no two with a member in common.
std::vector<Suggestion> best_suggestions(std::vector<Suggestion> candidates);

Table suggestion_table(std::span<const Suggestion> suggestions);

}  // namespace bitlathe
