// Where in a file of tensors the loss is, and what would lessen it.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/error_measures.h"
#include "bitlathe/report.h"
#include "diagnosis/tables.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// One tensor, before and after.
struct Outcome {
  StoredTensor original;
  /// Empty if it cannot be read back. Its scales then cover every value.
  std::optional<StoredTensor> written;
  DType dtype;
  std::size_t bytes;
  ErrorMeasures error;
  /// The KL divergence of a model in which this tensor alone is quantized, if that was measured.
  std::optional<double> divergence = {};

  /// Tensors with NaN or infinity have a warning of their own.
  [[nodiscard]] bool is_lossy() const;
  /// In the divergence if there is one, and otherwise in the weights.
  [[nodiscard]] double loss() const;
};

/// Adds the tables of --report. `outcomes` are in the order of the report's `tensors`.
void diagnose(std::span<const Outcome> outcomes, Advice advice, const Context& context,
              Report& report);

}  // namespace bitlathe
