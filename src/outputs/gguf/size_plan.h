// --size: the types that lose least within a number of bytes.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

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
  /// The block types that a tensor may get; none if its type is settled. It may also stay a float.
  [[nodiscard]] const std::vector<const Codec*>& block_options(std::size_t tensor) const {
    return block_options_[tensor];
  }

  /// `costs` has, for each tensor, the KL divergence that each of its block options would add.
  [[nodiscard]] Plan choose(const std::vector<std::vector<double>>& costs) const;

 private:
  [[nodiscard]] DType lossless_type(std::size_t tensor) const;
  [[nodiscard]] double cost_of(const Plan& plan,
                               const std::vector<std::vector<double>>& costs) const;

  const GgufModel& model_;
  GgufRecipe recipe_;
  std::size_t bytes_;
  Plan smallest_;
  std::vector<std::vector<const Codec*>> block_options_;
};

}  // namespace bitlathe
