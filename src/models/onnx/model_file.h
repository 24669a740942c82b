// Between ONNX files and Model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "files/io/output_file.h"
#include "models/onnx/graph.h"
#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {

/// Smaller constants, such as shapes, stay inside a message, where shape inference can see them.
inline constexpr std::size_t kLargeConstantBytes = 1024;

struct ReadOptions {
  /// Above 0, the model's nodes are checked, it computes in f32, and a lower opset is raised.
  std::int64_t least_opset = 0;
  /// Without it, constants in external files have their shapes and types alone.
  bool external_data = true;
};

/// Functions are inlined, and initializers are constants even if they are also listed as inputs.
Model read_model(const std::filesystem::path& path, const ReadOptions& options = {});

/// The model must outlive the image.
ModelImage image_of(const Model& model);

/// Where a model that is written to `path` keeps its external data.
std::filesystem::path data_path_for(const std::filesystem::path& path);

/// A model on its way to `path`. It has external data if it came with some, or needs it.
class ModelWriter {
 public:
  explicit ModelWriter(std::filesystem::path path);

  /// Writes temporary files, has the checker pass them if it passed the input, and returns them as
  /// loaded by the runtime.
  Session write(const Model& model, const Context& context);
  void commit();

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::filesystem::path path_;
  OutputFile file_;
  std::optional<OutputFile> data_;
  std::size_t bytes_ = 0;
};

}  // namespace bitlathe::onnx
