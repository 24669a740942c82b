#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "models/onnx/graph.h"
#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {

/// A model's inputs, from a .npy, .npz or .safetensors file or a folder of them. Every header is
/// checked at once; the values are read a sample at a time.
class Samples {
 public:
  Samples(const std::filesystem::path& path, std::vector<Value> inputs);

  [[nodiscard]] std::size_t size() const { return ends_.back(); }
  [[nodiscard]] const std::vector<std::filesystem::path>& files() const { return files_; }

  using Visitor = std::function<void(const Sample&, std::size_t index)>;
  /// `indexes` ascend. An error in `visit` gets the sample's place added.
  void for_each(std::span<const std::size_t> indexes, std::string_view stage,
                const Context& context, const Visitor& visit) const;
  [[nodiscard]] std::vector<std::size_t> all() const;

 private:
  std::vector<Value> inputs_;
  std::vector<std::filesystem::path> files_;
  /// How many samples there are up to the end of each file.
  std::vector<std::size_t> ends_;
};

/// Random floats, and ones for integers. Empty if an input is not a tensor of known rank.
std::optional<Sample> made_up_sample(std::span<const Value> inputs);

}  // namespace bitlathe::onnx
