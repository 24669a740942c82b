#pragma once

#include <filesystem>
#include <optional>

#include "engine/execute.h"
#include "outputs/gguf/gguf_plan.h"

namespace bitlathe {

/// A file that llama.cpp can load: the model's own, or a temporary one made from a checkpoint.
class RunnableFile {
 public:
  RunnableFile(const GgufModel& model, const std::filesystem::path& folder, const Context& context)
      : path_(model.files.front()) {
    if (InputFile(path_).head(kGgufMagic.size()) == kGgufMagic) return;
    execute(plan_gguf_copy(model), converted_.emplace(folder / "converted.gguf"), context);
    path_ = converted_->temporary_path();
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool is_temporary() const { return converted_.has_value(); }

 private:
  std::optional<OutputFile> converted_;
  std::filesystem::path path_;
};

}  // namespace bitlathe
