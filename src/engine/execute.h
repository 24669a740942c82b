#pragma once

#include <span>
#include <string_view>
#include <vector>

#include <cstdint>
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

/// Streams every tensor of the plan into `output`, in bounded memory. Returns what each one lost,
/// measured on the bytes written.
std::vector<ErrorMeasures> execute(const Plan& plan, OutputFile& output, const Context& context);

}  // namespace bitlathe
