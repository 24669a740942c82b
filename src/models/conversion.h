// What a family works with: the config, the checkpoint's tensors, and the GGUF model to fill.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/gguf/gguf.h"
#include "models/checkpoint_weights.h"
#include "models/model_config.h"
#include "models/views.h"

namespace bitlathe {

/// A place in the model, such as one layer: a start for names in the checkpoint, and one for names
/// in GGUF. Shapes are outermost first, as in PyTorch.
class Scope {
 public:
  Scope(CheckpointWeights& weights, GgufModel& model) : weights_(&weights), model_(&model) {}

  /// `in("self_attn.")`
  [[nodiscard]] Scope in(std::string_view source, std::string_view target = {}) const;
  /// "layers.3." and "blk.3."
  [[nodiscard]] Scope layer(std::size_t index, std::string_view source = "layers.",
                            std::string_view target = "blk.") const;

  [[nodiscard]] bool has(std::string_view source) const;
  /// Whether any tensor's name starts so.
  [[nodiscard]] bool has_any(std::string_view start) const;
  /// For tensors that are stored in more than one way.
  [[nodiscard]] bool has(std::string_view source, const Shape& shape) const;
  /// See CheckpointWeights::take.
  [[nodiscard]] StoredTensor take(std::string_view source, const Shape& shape) const;
  /// Leaves out, without a warning, the tensors whose names start so.
  void ignore(std::string_view start) const;

  /// Vectors become F32. In a projector, the rest become F16 unless they are BF16.
  void add(std::string_view target, StoredTensor tensor) const;
  /// For a matrix that is never quantized, and that llama.cpp needs as F32.
  void add_f32(std::string_view target, StoredTensor tensor) const;

  void copy(std::string_view source, std::string_view target, const Shape& shape) const;
  /// `source`.weight and `source`.bias, which is as long as the first axis.
  void copy_with_bias(std::string_view source, std::string_view target, const Shape& shape) const;

 protected:
  CheckpointWeights* weights_;
  GgufModel* model_;

 private:
  std::string source_;
  std::string target_;
};

/// A family's function runs twice. The first run is before weights are fetched, so that a config
/// is refused early: `has` is then false, `take` gives zeros, and only the keys are kept. The
/// tokenizer's keys are added between the runs.
class Conversion : public Scope {
 public:
  Conversion(ModelConfig& model_config, CheckpointWeights& weights, GgufModel& model)
      : Scope(weights, model), config(model_config) {}

  /// False in the first run.
  [[nodiscard]] bool has_weights() const { return !weights_->stands_in(); }
  /// For keys outside the architecture's, such as general.architecture itself.
  [[nodiscard]] GgufModel& model() const { return *model_; }

  /// Keys are within the architecture's: "block_count" is "llama.block_count".
  void set_size(std::string_view key, std::size_t value) const;
  void set_sizes(std::string_view key, std::span<const std::size_t> values) const;
  void set_number(std::string_view key, double value) const;
  void set_text(std::string_view key, std::string_view value) const;
  void set_flag(std::string_view key, bool value) const;
  void set_flags(std::string_view key, const std::vector<bool>& values) const;

  void warn(std::string warning) const;

  ModelConfig& config;
  /// For a projector: the text model's keys. They hold the tokens once there are weights.
  const GgufMetadata* text_keys = nullptr;

 private:
  [[nodiscard]] std::string full_key(std::string_view key) const;
  void check_size(std::string_view key, std::size_t value) const;
};

}  // namespace bitlathe
