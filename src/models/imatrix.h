// llama.cpp's importance matrix: for each weight, the mean square of each of its input columns.
//
// GGUF form: F32 tensors NAME.in_sum2 [experts, columns] and NAME.counts [experts, 1].
// Legacy form, all i32 and f32: the number of entries; for each a name (length, bytes), calls,
// a length, and that many means times calls; then perhaps chunks and the name of the text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "files/gguf/gguf.h"

namespace bitlathe {

class Imatrix {
 public:
  /// Takes either form, whatever the file's ending. Every value is finite and >= 0 afterwards.
  static Imatrix read(const std::filesystem::path& path);

  /// One value per column, for each of the tensor's matrices (experts) in turn. Empty if there is
  /// no entry for the tensor; an error if the entry has another length.
  [[nodiscard]] std::span<const float> for_tensor(const StoredTensor& tensor) const;

  /// Counted once for each tensor of stacked experts. The legacy form does not record experts.
  [[nodiscard]] std::size_t total_experts() const { return total_experts_; }
  /// Those that no token reached. All their columns have the importance 1.
  [[nodiscard]] std::size_t unreached_experts() const { return unreached_experts_; }

  void keep_entries(const std::function<bool(const std::string& name)>& is_wanted);
  /// No two get the same name.
  void rename_entries(const std::function<std::string(const std::string& name)>& new_name);
  [[nodiscard]] bool is_empty() const { return entries_.empty(); }

  /// Sets the quantize.imatrix.* keys, with names of files but not their folders.
  void describe_in(GgufMetadata& metadata) const;

 private:
  void read_gguf_form();
  void read_legacy_form(const InputFile& file);
  /// Divides each equal part of `sums` by its count.
  void add(const std::string& name, std::vector<float> sums, std::span<const float> counts);

  std::filesystem::path path_;
  std::map<std::string, std::vector<float>> entries_;
  std::string dataset_;
  std::uint32_t chunks_ = 0;
  std::size_t total_experts_ = 0;
  std::size_t unreached_experts_ = 0;
};

}  // namespace bitlathe
