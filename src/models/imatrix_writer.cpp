#include "models/imatrix_writer.h"

#include <vector>
#include "files/io/utf8.h"

#include "files/gguf/gguf.h"

namespace bitlathe {

void write_imatrix(std::span<const ImatrixEntry> entries, std::string_view dataset,
                   std::size_t chunks, std::size_t chunk_tokens, OutputFile& output) {
  GgufMetadata metadata;
  metadata.set("general.type", "imatrix");
  const std::string name = valid_utf8(dataset);
  metadata.set_array("imatrix.datasets", std::vector<std::string_view>{name});
  metadata.set("imatrix.chunk_count", static_cast<std::uint32_t>(chunks));
  metadata.set("imatrix.chunk_size", static_cast<std::uint32_t>(chunk_tokens));

  std::vector<StoredTensor> tensors;
  std::vector<std::vector<float>> values;
  for (const auto& [weight, hessians] : entries) {
    std::vector<float> sums;
    std::vector<float> counts;
    for (const Hessian& matrix : hessians) {
      sums.insert(sums.end(), matrix.squares().begin(), matrix.squares().end());
      counts.push_back(static_cast<float>(matrix.num_samples()));
    }
    tensors.push_back({weight + ".in_sum2",
                       TensorMeta::from_shape({hessians.size(), hessians[0].columns()}, DType::F32),
                       {}});
    tensors.push_back(
        {weight + ".counts", TensorMeta::from_shape({hessians.size(), 1}, DType::F32), {}});
    values.insert(values.end(), {sums, counts});
  }
  const FileLayout layout = lay_out_gguf(metadata, tensors);
  output.reserve(layout.file_size);
  output.write(0, layout.header);
  for (std::size_t i = 0; i < values.size(); ++i)
    output.write(layout.offsets[i], std::as_bytes(std::span(values[i])));
}

}  // namespace bitlathe
