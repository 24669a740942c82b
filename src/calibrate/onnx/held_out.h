#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "calibrate/onnx/output_errors.h"
#include "calibrate/onnx/samples.h"

namespace bitlathe::onnx {

/// The samples that a model's quantized forms are measured on, with its own outputs for them.
class HeldOut {
 public:
  /// Takes them from `validation`, or else from `calibration`, or else makes one up. Either may be
  /// null.
  HeldOut(const Model& model, const Session& original, const Samples* validation,
          const Samples* calibration, const Context& context);

  /// The indexes of the calibration samples that are left.
  [[nodiscard]] const std::vector<std::size_t>& rest() const { return rest_; }
  [[nodiscard]] const std::vector<Sample>& samples() const { return samples_; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  [[nodiscard]] bool can_measure() const { return errors_.has_value(); }
  /// On no more than the first `most` samples.
  [[nodiscard]] OutputErrors measure(const Session& session, std::size_t most = SIZE_MAX) const;

 private:
  std::vector<std::size_t> rest_;
  std::vector<Sample> samples_;
  std::vector<std::vector<TensorData>> wanted_;
  /// With no samples added.
  std::optional<OutputErrors> errors_;
  std::vector<std::string> warnings_;
};

}  // namespace bitlathe::onnx
