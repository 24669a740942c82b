// Streaming a tensor into a scaled type. A strip that shares no scale with another chooses its own.
// Otherwise a first pass over the tensor finds every range, and the parameters stay in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bitlathe/error_measures.h"
#include "codecs/ranges.h"
#include "codecs/scales.h"
#include "engine/plan.h"
#include "engine/strips.h"
#include "files/io/output_file.h"
#include "tensor/scale_layout.h"

namespace bitlathe {

/// Of each tensor, which must be finite.
std::vector<float> largest_magnitudes(std::span<const StoredTensor> tensors,
                                      const Context& context);

/// What all the strips of one tensor share.
class ScaledTarget {
 public:
  ScaledTarget(const PlannedTensor& tensor, OutputFile& output);

  /// Runs the first pass of those that need one, and writes the parameters that it settles.
  static void prepare(std::span<std::optional<ScaledTarget>> targets, const Context& context);

  /// For Strips::add.
  [[nodiscard]] std::size_t rows_together() const { return rows_together_; }

 private:
  friend class ScaledTranscoder;

  void write(const QuantizationParams& params, std::size_t first) const;
  /// Those of scales [first, end), from the file of a tensor that is encoded already.
  [[nodiscard]] QuantizationParams read_params(std::size_t first, std::size_t end) const;

  const PlannedTensor& tensor_;
  OutputFile& output_;
  ScaleRule rule_;
  StoredTensor values_;
  ScaleLayout layout_;
  std::size_t rows_together_ = 1;
  /// Set if strips share scales, and filled by the first pass.
  std::optional<QuantizationParams> shared_;
};

/// One strip on its way from the input to the output.
class ScaledTranscoder {
 public:
  void run(const ScaledTarget& target, const Strip& strip);
  [[nodiscard]] const ErrorMeasures& measures() const { return measures_; }

 private:
  std::vector<float> values_;
  std::vector<float> restored_;
  std::vector<std::uint8_t> codes_;
  std::vector<std::byte> packed_;
  Extremes extremes_;
  std::vector<Range> ranges_;
  ErrorMeasures measures_;
};

}  // namespace bitlathe
