#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include <vector>
#include "bitlathe/hessian.h"
#include "files/io/output_file.h"

namespace bitlathe {

struct ImatrixEntry {
  std::string weight;
  /// Of the inputs of each of the weight's stacked matrices.
  std::vector<Hessian> hessians;
};

/// Writes the GGUF form that imatrix.h describes.
void write_imatrix(std::span<const ImatrixEntry> entries, std::string_view dataset,
                   std::size_t chunks, std::size_t chunk_tokens, OutputFile& output);

}  // namespace bitlathe
