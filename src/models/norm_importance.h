#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "files/gguf/gguf.h"
#include "models/roles.h"

namespace bitlathe {

/// Importance weights that need no data. Most matrices multiply the output of a norm, and a column
/// with a large gain or bias there carries large values.
class NormImportance {
 public:
  explicit NormImportance(const GgufModel& model);

  /// One value per column; empty for a tensor that follows no norm.
  [[nodiscard]] std::vector<float> for_tensor(const StoredTensor& tensor) const;

 private:
  GgufRoles roles_;
  std::map<std::string_view, const StoredTensor*> tensors_;
};

}  // namespace bitlathe
