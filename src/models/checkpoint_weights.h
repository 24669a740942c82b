// A checkpoint's tensors by name, and which of them a family has used.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "files/stored/stored_tensor.h"
#include "models/model_config.h"

namespace bitlathe {

/// Names are without the prefixes that wrappers add: see Family::prefix.
class CheckpointWeights {
 public:
  /// Stands in before there are weights: it has no tensor, and gives zeros for any that is taken.
  explicit CheckpointWeights(const ModelConfig& config) : config_(config), stands_in_(true) {}
  CheckpointWeights(const ModelConfig& config, std::vector<StoredTensor> tensors);

  [[nodiscard]] bool stands_in() const { return stands_in_; }
  /// A name of the checkpoint or of an adapter, as it is looked up here.
  [[nodiscard]] std::string plain_name(std::string_view stored) const;
  /// Adds or replaces a tensor, as an adapter does.
  void put(const std::string& name, StoredTensor tensor);
  /// Null if there is none.
  [[nodiscard]] const StoredTensor* find(const std::string& name) const;
  /// Whether any name starts so.
  [[nodiscard]] bool has_any(const std::string& start) const;
  /// Refuses a tensor that is missing, of another shape, or packed. A missing bias is zero, as in
  /// transformers. A tensor may be taken more than once.
  StoredTensor take(const std::string& name, const Shape& shape);
  /// Counts as used the tensors whose names start so.
  void ignore(const std::string& start);

  /// Once the family is done: warns of what was missing, and of what was not used.
  void report(std::vector<std::string>& warnings) const;

 private:
  struct Entry {
    StoredTensor tensor;
    bool used = false;
  };

  [[noreturn]] void refuse_missing(const std::string& name) const;
  [[noreturn]] void refuse_packed(const StoredTensor& tensor) const;
  /// With the prefix that its neighbours have in the checkpoint.
  [[nodiscard]] std::string stored_name(const std::string& name) const;

  const ModelConfig& config_;
  bool stands_in_ = false;
  std::map<std::string, Entry> entries_;
  std::vector<std::string> missing_biases_;
};

}  // namespace bitlathe
