// Tensors and statistics in files, whole and in memory. docs/tensor-files.md has the formats.
// A file is written beside its destination and then renamed, so a failure leaves what was there.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "bitlathe/calibration.h"
#include "bitlathe/context.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

using NamedTensors = std::map<std::string, TensorData>;
using NamedStatistics = std::map<std::string, CalibrationData>;

/// From .safetensors (a file, an index of shards or their folder), .npz, .npy or GGUF. The one
/// tensor of a .npy is named "arr_0".
NamedTensors load_tensors(const std::filesystem::path& path,
                          const Context& context = Context::shared());
/// The ending picks the container: .safetensors, .npz, or .npy for one tensor that NumPy has a type
/// for.
void save_tensors(const std::filesystem::path& path, const NamedTensors& tensors,
                  const Context& context = Context::shared());

/// The same, for a file of one tensor.
TensorData load_tensor(const std::filesystem::path& path,
                       const Context& context = Context::shared());
void save_tensor(const std::filesystem::path& path, const TensorData& tensor,
                 const Context& context = Context::shared());

NamedStatistics load_statistics(const std::filesystem::path& path);
void save_statistics(const std::filesystem::path& path, const NamedStatistics& statistics);

}  // namespace bitlathe
