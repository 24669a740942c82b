// The way back from a model's GGUF form to its checkpoint. A family's views may stack, cut and
// reorder tensors. Reading one value through them shows which value of the checkpoint it is, so no
// family has to say.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/folds.h"
#include "models/smoothing.h"

namespace bitlathe {

/// Where a checkpoint's matrix is multiplied.
struct MatrixPlace {
  /// In GGUF, and which of that tensor's stacked matrices.
  std::string weight;
  std::size_t matrix;
  /// The checkpoint's column for each of that weight's.
  std::shared_ptr<const std::vector<std::size_t>> columns;
};

class CheckpointTrace {
 public:
  /// The config and tokenizer are those of `folder`.
  CheckpointTrace(const std::filesystem::path& folder, std::vector<StoredTensor> tensors);

  [[nodiscard]] const GgufModel& model() const { return model_; }
  /// By its index among the checkpoint's tensors. Null unless it is multiplied as it is.
  [[nodiscard]] const MatrixPlace* place(std::size_t tensor) const;

  /// Leaves unscaled the channels that the checkpoint cannot scale exactly, such as those of a norm
  /// that stores its gain less 1.
  void limit_smoothing(SmoothingExponents& exponents) const;
  /// Scales the checkpoint's tensors as SmoothedTensors does the model's.
  void smooth(const SmoothingExponents& exponents, std::span<StoredTensor> tensors) const;

 private:
  struct Origin {
    std::size_t tensor;
    std::size_t index;
  };
  /// For each tensor and axis, the channel of a fold at each index that has one.
  using Channels =
      std::map<std::pair<std::size_t, std::size_t>, std::map<std::size_t, std::size_t>>;

  /// Empty unless value `index` of the view is one value of the checkpoint, or a multiple of it.
  static std::optional<Origin> origin(const StoredTensor& view, std::size_t index);
  /// Empty unless a row of the view is a row of the checkpoint, in some order.
  [[nodiscard]] std::vector<std::size_t> columns_of(const StoredTensor& view) const;
  [[nodiscard]] bool trace_fold(const Fold& fold, Channels& made, Channels& read) const;

  std::vector<TensorMeta> metas_;
  GgufModel model_;
  std::map<std::size_t, MatrixPlace> places_;
};

}  // namespace bitlathe
