#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "calibrate/input_sites.h"
#include "codecs/codec.h"
#include "engine/plan.h"
#include "rounding/feedback_factor.h"

namespace bitlathe {

/// Rounds the weights of one input site with error feedback. It keeps the last factor, which
/// weights of the same input can often share.
class TensorRounder {
 public:
  /// Without a site, as for an embedding that is only looked up, each block is rounded on its own.
  TensorRounder(const InputSite* site, const Context& context) : site_(site), context_(context) {}

  /// The most memory that rounding such a site takes, beside its Hessians.
  static std::size_t bytes_for(std::size_t columns, int threads);

  /// Is given encoded rows, from value `first` of the tensor on, by several threads at once.
  using Sink = std::function<void(std::size_t first, std::span<const std::byte> encoded)>;
  void round(const PlannedTensor& tensor, const Codec& codec, const ActOrder& order,
             const Sink& sink);

  /// What each of `codecs` would lose, in one arbitrary unit, judged on some of the rows.
  std::vector<double> sample_losses(const PlannedTensor& tensor,
                                    std::span<const Codec* const> codecs, const ActOrder& order);

  /// The worst of the factors made so far.
  [[nodiscard]] FeedbackFactor::Quality quality() const { return quality_; }

 private:
  /// Null if calibration did not reach this matrix.
  const FeedbackFactor* factor_for(const PlannedTensor& tensor, std::size_t matrix,
                                   const ActOrder& order);

  struct FactorKey {
    std::size_t matrix;
    ActOrder order;
    float plain_share;
    bool operator==(const FactorKey&) const = default;
  };

  const InputSite* site_;
  const Context& context_;
  std::optional<FactorKey> key_;
  std::optional<FeedbackFactor> factor_;
  FeedbackFactor::Quality quality_ = FeedbackFactor::Quality::Full;
};

}  // namespace bitlathe
