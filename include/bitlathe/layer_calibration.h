// Fitting a layer of layers.h to what it multiplies, by smoothing, error feedback and bias
// correction.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "bitlathe/layers.h"

namespace bitlathe {

struct FittedLayer {
  TensorData weight;
  /// For LayerSteps: the first as it is, and the second to be added to the bias.
  std::vector<float> input_scales;
  std::vector<float> bias_correction;
};

class LayerCalibration {
 public:
  /// `weight` is floats, [outputs, channels of a group, taps...], and must outlive this. It takes
  /// up to 6 kB for each channel and tap.
  explicit LayerCalibration(const TensorData& weight, std::size_t groups = 1);
  ~LayerCalibration();
  LayerCalibration(const LayerCalibration&) = delete;
  LayerCalibration& operator=(const LayerCalibration&) = delete;

  /// Input rows or patches, as [count, channels, taps]. Those that are not finite are skipped.
  void update(std::span<const float> vectors, const Context& context = Context::shared());
  /// Without LAPACK, errors are not fed back.
  [[nodiscard]] FittedLayer fit(const LayerOptions& options,
                                const Context& context = Context::shared()) const;

 private:
  struct Seen;
  std::unique_ptr<Seen> seen_;
};

}  // namespace bitlathe
