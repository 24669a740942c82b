// Runs the float model on samples and gathers statistics of the values inside it. Memory is that
// of one sample, however many there are.
#pragma once

#include <map>
#include <span>
#include <string>

#include "bitlathe/calibration.h"
#include "calibrate/onnx/samples.h"
#include "models/onnx/smoothing.h"
#include "models/onnx/weights.h"

namespace bitlathe::onnx {

/// What is here when observe() is called gets filled.
struct Observations {
  /// By value.
  std::map<std::string, CalibrationData> histograms = {};
  std::map<std::string, ChannelStatistics>* channels = nullptr;
  /// By node.
  std::map<std::string, InputStatistics> inputs = {};

  void add_histograms(const Names& values, std::size_t bins = CalibrationOptions().num_bins);
};

/// Values that are NaN or infinite are skipped, but a histogram that gets no others is an error.
void observe(const Model& model, const Samples& samples, std::span<const std::size_t> indexes,
             Observations& observations, const Context& context);

}  // namespace bitlathe::onnx
