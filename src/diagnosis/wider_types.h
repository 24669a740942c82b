#pragma once

#include <span>
#include <vector>

#include "diagnosis/outcomes.h"
#include "diagnosis/tables.h"

namespace bitlathe {

/// The next wider type for each tensor, and for the tensors of each role together. What that would
/// remove is found by quantizing a piece of each.
std::vector<Suggestion> suggest_wider_types(std::span<const Outcome> outcomes,
                                            const Context& context);

}  // namespace bitlathe
