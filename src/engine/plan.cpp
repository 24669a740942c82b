#include "engine/plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "codecs/codec.h"

namespace bitlathe {

std::size_t Plan::file_size() const {
  std::size_t total = 0;
  for (const PlannedPart& part : parts) total += part.size;
  return total;
}

void warn_of_large_parts(std::size_t part_bytes, Plan& plan) {
  const std::size_t largest = std::ranges::max(plan.parts, {}, &PlannedPart::size).size;
  if (part_bytes == 0 || largest <= part_bytes) return;
  plan.warnings.push_back(fmt::format(
      "a part has {} bytes, more than --split-size, because a tensor or the metadata cannot be cut",
      largest));
}

void warn_of_requantizing(Plan& plan) {
  const auto count = std::ranges::count_if(plan.tensors, [](const PlannedTensor& tensor) {
    return !tensor.copied() && !codec_of(tensor.source_type()).is_plain();
  });
  if (count == 0) return;
  plan.warnings.push_back(
      fmt::format("{} tensors are already quantized; the loss reported here comes on top of "
                  "theirs, so start from the model in f16, bf16 or f32 if you can",
                  count));
}

}  // namespace bitlathe
