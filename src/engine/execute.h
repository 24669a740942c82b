#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/error_measures.h"
#include "codecs/codec.h"
#include "engine/plan.h"
#include "files/io/output_file.h"

namespace bitlathe {

/// Throws, naming the tensor and the index, unless `target` can encode all of `values`, which
/// start at index `first` of the tensor.
void require_encodable(const StoredTensor& tensor, std::size_t first, std::span<const float> values,
                       const Codec& target);

/// Reads every tensor, and so finds a NaN or infinity before long work is spent on it.
std::uint64_t checksum_of_finite(std::span<const StoredTensor> tensors, const Context& context);

struct PlanAndFiles {
  const Plan* plan;
  /// One for each of its parts.
  std::vector<OutputFile*> files;
};

/// Streams every tensor into its file, in bounded memory. A source that several plans share is read
/// once, and encoded once for each type. Returns what each tensor of each plan lost, measured on
/// the bytes written. A plan with scales must be the only one.
std::vector<std::vector<ErrorMeasures>> execute(std::span<const PlanAndFiles> outputs,
                                                const Context& context);

}  // namespace bitlathe
