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

class OutputErrors {
 public:
  /// Measures each output that is a tensor of numbers. Where one is joined from parts, as boxes
  /// and scores are, large parts would hide the small, so each is measured too. `sample` shows
  /// their sizes.
  OutputErrors(const Model& model, const Sample& sample, const Context& context);

  [[nodiscard]] const Names& outputs() const { return outputs_; }
  /// One sample's results, for outputs(). `sample` is its number among the user's.
  void add(std::size_t sample, std::span<const TensorData> wanted,
           std::span<const TensorData> found);

  /// The largest error of any output or part: the relative RMSE of floats, and the share that
  /// differs of integers. Infinity stands for NaN too. Results of another shape cannot be compared,
  /// and count only by how much they change the output's total length.
  [[nodiscard]] double worst() const;
  /// Then worst() is 0, and means nothing.
  [[nodiscard]] bool measures_nothing() const;
  /// Throws in that case.
  void require_numbers() const;
  [[nodiscard]] Table table() const;
  /// Of what worst() does not show.
  [[nodiscard]] std::vector<std::string> warnings(double limit) const;

 private:
  /// Sums of squares for each index of an axis, as a large class may hide a small one.
  struct Columns {
    std::size_t axis;
    std::vector<double> lost;
    std::vector<double> total;
  };
  struct Worst {
    std::string name = {};
    double error = 0;
    std::size_t among = 0;
  };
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
    std::size_t worst_sample = 0;
    double worst_sample_error = -1;
    /// These are for a whole output.
    std::vector<Columns> columns = {};
    std::size_t reshaped_samples = 0;
    double wanted_length = 0;
    double found_length = 0;

    /// Gives the error of these values alone.
    double add(std::span<const float> original, std::span<const float> restored);
    void add_columns(const Shape& shape, std::span<const float> original,
                     std::span<const float> restored);
    [[nodiscard]] double error() const;
    [[nodiscard]] bool has_no_number() const {
      return wanted_length != 0 && reshaped_samples == 0 && measures.count() == 0;
    }
    [[nodiscard]] Worst worst_column() const;
  };

  void add_parts(std::size_t output, const Shape& shape, const Node& join, const Sample& values);

  Names outputs_;
  Names unmeasured_;
  std::size_t samples_ = 0;
  std::vector<Part> parts_;
};

/// The times of one run of each model, and their ratio. Warns if the second is not faster.
void report_speed(const Session& original, const Session& quantized, const Sample& sample,
                  const Names& outputs, Report& report);

}  // namespace bitlathe::onnx
