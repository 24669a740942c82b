// How far a model's outputs are from the float model's, and how long each takes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bitlathe/error_measures.h"
#include "bitlathe/report.h"
#include "models/onnx/graph.h"
#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {

/// The model as its file has it, as far as the runtime can load that.
Session open_original(const Model& model, const Context& context);

class OutputErrors {
 public:
  /// Measures each output that is a tensor of numbers. Where one is joined from parts, as boxes
  /// and scores are, large parts would hide the small, so each is measured too. `sample` shows
  /// their sizes.
  OutputErrors(const Model& model, const Sample& sample, const Context& context);

  [[nodiscard]] const Names& outputs() const { return outputs_; }
  /// One sample's results, for outputs().
  void add(std::span<const TensorData> wanted, std::span<const TensorData> found);

  /// The largest error of any output or part: the relative RMSE of floats, and the share that
  /// differs of integers. Infinity stands for NaN too.
  [[nodiscard]] double worst() const;
  [[nodiscard]] Table table() const;

 private:
  struct Part {
    std::size_t output;
    std::string name;
    /// [begin, end) of an axis that is `length` long. A length of 0 stands for the whole output.
    std::size_t axis = 0;
    std::size_t begin = 0;
    std::size_t end = 0;
    std::size_t length = 0;
    ErrorMeasures measures = {};
    bool is_discrete = false;
    std::size_t differing = 0;

    [[nodiscard]] double error() const;
  };

  void add_parts(std::size_t output, const Shape& shape, const Node& join, const Sample& values);

  Names outputs_;
  std::vector<Part> parts_;
};

/// The times of one run of each model, and their ratio. Warns if the second is not faster.
void report_speed(const Session& original, const Session& quantized, const Sample& sample,
                  const Names& outputs, Report& report);

}  // namespace bitlathe::onnx
