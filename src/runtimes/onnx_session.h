// Runs an ONNX model on the CPU, with ONNX Runtime's usual optimizations.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/tensor_data.h"

struct OrtSession;

namespace bitlathe::onnx {

/// From and to TensorProto.DataType, for plain numbers.
std::optional<DType> dtype_of_code(int code);
int code_of_dtype(DType dtype);

/// A contiguous tensor for each input.
using Sample = std::map<std::string, TensorData>;

/// A model whose large tensors are external data, in files that exist in memory alone.
struct ModelImage {
  std::string proto;
  std::map<std::string, std::span<const std::byte>> files;
};

class Session {
 public:
  Session(const std::filesystem::path& path, const Context& context);
  Session(const ModelImage& image, const Context& context);

  /// The outputs must be tensors of plain numbers. They are views, which keep all of the session's
  /// working memory alive: copy those that are to last.
  [[nodiscard]] std::vector<TensorData> run(const Sample& sample,
                                            std::span<const std::string> outputs) const;

 private:
  std::shared_ptr<OrtSession> session_;
  const Context* context_;
};

}  // namespace bitlathe::onnx
