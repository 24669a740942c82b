// Calibration statistics as a safetensors file: the histogram's cells are its arrays, and the rest
// is in its metadata. docs/tensor-files.md has the format.
#pragma once

#include <cstddef>
#include <vector>

#include "bitlathe/files.h"
#include "files/tensor_file/tensor_file.h"

namespace bitlathe {

/// A few bytes of file can claim many bins, each of which takes memory.
inline constexpr std::size_t kMostBinsInAFile = std::size_t{1} << 26;

bool holds_statistics(const TensorFile& file);
NamedStatistics read_statistics(const TensorFile& file);
std::vector<std::byte> statistics_bytes(const NamedStatistics& statistics);

}  // namespace bitlathe
