// --size: the types that lose least within a number of bytes.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "calibrate/cost_pass.h"
#include "outputs/gguf/gguf_plan.h"

namespace bitlathe {

class SizeTarget {
 public:
  /// `size` is in bytes ("90MB") or in bits per weight of the whole file ("4.2bpw"). It is refused
  /// if the model cannot be made that small.
  SizeTarget(std::string_view size, const GgufJob& job);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Every tensor at its smallest.
  [[nodiscard]] const Plan& smallest() const { return smallest_; }
  /// The block types that each tensor may get; none if its type is settled. It may also stay float.
  /// They are the same for every size.
  [[nodiscard]] const Candidates& candidates() const { return candidates_; }

  [[nodiscard]] Plan choose(Costs costs) const;

 private:
  [[nodiscard]] Plan cheapest(const Costs& costs) const;
  [[nodiscard]] DType widest_type(std::size_t tensor) const;
  /// What splitting may add beyond the smallest plan's.
  [[nodiscard]] std::size_t reserve_for_parts() const;
  [[nodiscard]] double cost_of(const Plan& plan, const Costs& costs) const;

  const GgufJob& job_;
  const GgufModel& model_;
  std::size_t bytes_;
  Plan smallest_;
  Candidates candidates_;
};

}  // namespace bitlathe
