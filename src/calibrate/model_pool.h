#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "calibrate/text_source.h"
#include "runtimes/llama_model.h"

namespace bitlathe {

/// What the program itself holds, beside its models and statistics.
inline constexpr std::size_t kProgramBytes = 60'000'000;

/// The limit that "--max-memory" gives, or half of the machine's memory if it is empty.
std::size_t memory_limit(std::string_view max_memory);

/// Copies of one model, which share its mapped file. A copy for each thread is much faster than
/// several threads in one copy.
class ModelPool {
 public:
  /// Loads one copy, and runs a chunk on it to see what that takes.
  ModelPool(std::filesystem::path path, const Context& context);
  /// Loads `copies`, and measures nothing.
  ModelPool(std::filesystem::path path, const Context& context, std::size_t copies);

  [[nodiscard]] std::size_t bytes_per_copy() const { return bytes_per_copy_; }
  /// For all the threads together.
  [[nodiscard]] double seconds_per_chunk() const { return seconds_per_chunk_; }

  /// How many copies to run if each takes `bytes_each` of `bytes`: at least one.
  [[nodiscard]] std::size_t copies_within(std::size_t bytes, std::size_t bytes_each) const;
  void resize(std::size_t copies);
  [[nodiscard]] std::size_t size() const { return copies_.size(); }
  LlamaModel& operator[](std::size_t copy) const { return *copies_[copy]; }
  /// Writes as many sequences at once as fit in about `spare_bytes`.
  [[nodiscard]] TextWriter writer(std::size_t spare_bytes) const;

 private:
  std::filesystem::path path_;
  const Context& context_;
  std::vector<std::unique_ptr<LlamaModel>> copies_;
  std::size_t bytes_per_copy_ = 0;
  double seconds_per_chunk_ = 0;
};

}  // namespace bitlathe
