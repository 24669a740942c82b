#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "rounding/hessian_access.h"

namespace bitlathe {

/// Act-order, or how the columns are taken: the most important first, while there are most others
/// left to make up for their errors, but with some neighbours kept together.
struct ActOrder {
  /// Falling lengths, each dividing the one before. Aligned runs of each length stay together, and
  /// runs of the last length stay as they are.
  std::vector<std::size_t> runs = {1};

  bool operator==(const ActOrder&) const = default;
};

/// What is added to a Hessian's diagonal. The inputs to come will differ from those that were seen,
/// so a direction that these hardly took is no free place for errors.
struct Damping {
  /// Correlations seen in few samples are partly chance, so a share grows with columns over
  /// samples.
  struct Share {
    double least;
    double per_column_per_sample;

    bool operator==(const Share&) const = default;
  };
  /// Of the entry itself, which weakens every correlation alike.
  Share own = {0.05, 1};
  /// Of the median entry. A share of the mean would drown the many small columns in the few huge.
  double typical = 0.05;
  /// Of that entry too, times the square of the share that other columns leave unexplained. So
  /// inputs that truly keep to a few directions get little of it.
  Share unexplained = {0, 0};

  bool operator==(const Damping&) const = default;
};

/// What rounding one column does to the best values of those after it (as in GPTQ): the upper
/// triangular U for which U'U is the inverse of the damped Hessian. Column j's error over
/// U[j][j] is its share of the loss, and that times U[j][k] is to be taken from column k.
class FeedbackFactor {
 public:
  enum class Quality {
    Full,
    /// The Hessian would factorise only with more damping than usual.
    Damped,
    /// Not even so: its diagonal serves, and nothing is fed back.
    Diagonal,
  };

  /// `hessian` must have a sample.
  FeedbackFactor(const Hessian& hessian, const ActOrder& order, const Context& context,
                 const Damping& damping = {});

  [[nodiscard]] std::size_t size() const { return columns_.size(); }
  /// The column that is taken j-th. Rows and columns of U are in this order.
  [[nodiscard]] std::size_t column(std::size_t j) const { return columns_[j]; }
  /// For a matrix that has the Hessian's column i as its column `columns[i]`.
  void rename_columns(std::span<const std::size_t> columns) {
    for (std::size_t& column : columns_) column = columns[column];
  }
  /// The Hessian's band that position j is in. Columns move only within their band.
  [[nodiscard]] Band band(std::size_t j) const { return bands_[j / bands_.front().size]; }
  /// Both are in one band, whose rows are its size apart.
  [[nodiscard]] const float* at(std::size_t j, std::size_t k) const {
    const auto [first, size] = band(j);
    return &upper_[first * bands_.front().size + (j - first) * size + k - first];
  }
  [[nodiscard]] Quality quality() const { return quality_; }
  /// The squared error, in the product with one input, that a loss of 1 stands for.
  [[nodiscard]] double unit() const { return unit_; }

 private:
  struct Shares {
    double own;
    double typical;
  };
  Quality factorize(const Hessian& hessian, Band band, double typical, Shares shares,
                    const Context& context);

  std::vector<Band> bands_;
  std::vector<std::size_t> columns_;
  std::vector<float> upper_;
  Quality quality_ = Quality::Full;
  double unit_;
};

}  // namespace bitlathe
