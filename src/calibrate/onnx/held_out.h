#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "calibrate/onnx/output_errors.h"
#include "calibrate/onnx/samples.h"

namespace bitlathe::onnx {

/// Samples that a model's quantized forms are measured on, with its own outputs for them.
struct Reference {
  /// Among the user's samples.
  std::vector<std::size_t> indexes = {};
  std::vector<Sample> samples = {};
  std::vector<std::vector<TensorData>> wanted = {};
};

/// Shares out the samples, so that those which give the final figure have chosen nothing.
class HeldOut {
 public:
  /// The final ones are `validation`, or else the last of `calibration`, or else one is made up.
  /// Either may be null.
  HeldOut(const Model& model, const Session& original, const Samples* validation,
          const Samples* calibration, const Context& context);

  /// The indexes of the calibration samples that are left to be observed.
  [[nodiscard]] const std::vector<std::size_t>& rest() const { return rest_; }
  /// For choosing ranges and nodes: at first some of those, or none.
  [[nodiscard]] const Reference& choosing() const { return choosing_; }
  [[nodiscard]] const Reference& final() const { return final_; }
  [[nodiscard]] std::vector<std::string> warnings() const;

  [[nodiscard]] bool can_measure() const { return errors_.has_value(); }
  /// On no more than the first `most` samples. The session is a seeded one that has not yet run.
  [[nodiscard]] OutputErrors measure(const Reference& reference, const Session& session,
                                     std::size_t most = SIZE_MAX) const;
  /// Has every second final sample choose instead, for when those that chose were too easy. False
  /// if there is only one. `model` computes what `original` does.
  bool share_final_samples(const Model& model, const Session& original, const Context& context);

 private:
  std::vector<std::size_t> rest_;
  Reference choosing_;
  Reference final_;
  /// With no samples added.
  std::optional<OutputErrors> errors_;
  bool is_made_up_;
  bool lacks_numbers_ = false;
  bool final_calibrates_ = false;
};

}  // namespace bitlathe::onnx
