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
  SizeTarget(std::string_view size, const GgufModel& model, const GgufRecipe& recipe);

  /// Throws if `size` is not written as a size.
  static void check_syntax(std::string_view size);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Every tensor at its smallest.
  [[nodiscard]] const Plan& smallest() const { return smallest_; }
  /// The block types that each tensor may get; none if its type is settled. It may also stay float.
  [[nodiscard]] const Candidates& candidates() const { return candidates_; }

  [[nodiscard]] Plan choose(const Costs& costs) const;

 private:
  [[nodiscard]] DType lossless_type(std::size_t tensor) const;
  [[nodiscard]] double cost_of(const Plan& plan, const Costs& costs) const;

  const GgufModel& model_;
  GgufRecipe recipe_;
  std::size_t bytes_;
  Plan smallest_;
  Candidates candidates_;
};

}  // namespace bitlathe
