// The pass that sums the squares of each weight's inputs, and nothing more.
#pragma once

#include <span>
#include <vector>

#include "calibrate/site_inputs.h"
#include "models/imatrix_writer.h"

namespace bitlathe {

struct Importances {
  std::vector<ImatrixEntry> entries;
  Coverage coverage;
};

/// What `memory_limit` has no room for goes to `folder`.
Importances gather_importances(const RunnableModel& model, std::span<const std::vector<Token>> text,
                               std::size_t memory_limit, const std::filesystem::path& folder);

}  // namespace bitlathe
