// What a tensor does in its model, told from its name. This is the only place where names are
// matched: presets, importance weights, checkpoint targets and reports all ask here.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "files/gguf/gguf.h"

namespace bitlathe {

enum class Role {
  Output,
  Embedding,
  Query,
  Key,
  /// Projections that are fused with the values count as values.
  Value,
  AttentionOutput,
  Gate,
  Up,
  Down,
  /// A matrix that is small and sensitive, or that llama.cpp can only use as floats: a router, a
  /// convolution's kernel, a table of positions.
  Sensitive,
  /// A small matrix that llama.cpp's presets give 8 bits.
  Delicate,
  /// A bias, or whatever else a model does not multiply by.
  NotAWeight,
  Other,
};

/// A name split at its layer's number: "blk.12.ffn_up.weight" is "blk.", "12" and ".ffn_up.weight".
/// A name with no number is all head. Tensors with the same head and tail do the same job.
struct LayeredName {
  explicit LayeredName(std::string_view name);

  std::string_view head;
  std::string_view number;
  std::string_view tail;
};

/// The roles of the tensors of one GGUF model.
class GgufRoles {
 public:
  explicit GgufRoles(const GgufModel& model);

  /// If not, tensors that llama.cpp can only use as floats are told by their likeness to others.
  [[nodiscard]] bool knows_architecture() const { return knows_architecture_; }

  /// An embedding that is also the output layer has the role Output.
  [[nodiscard]] Role role(std::string_view name) const;
  /// The norm whose result the matrix multiplies, without ".weight" or ".bias".
  [[nodiscard]] std::optional<std::string> norm_before(std::string_view name) const;
  /// The norm or matrix, named likewise, each of whose output channels can be divided by what the
  /// matching columns of this weight are multiplied by. Empty unless that is known to be exact.
  [[nodiscard]] std::optional<std::string> maker_of_inputs(std::string_view name) const;
  /// For a matrix that has none: whether it is known not to read another weight's maker either.
  [[nodiscard]] bool reads_no_fold(std::string_view name) const;

  /// Counted from 0, or -1 for a tensor outside the repeated layers.
  static int layer(std::string_view name);
  /// Whether tokens are looked up in it, whatever else it does.
  static bool is_token_table(std::string_view name);
  /// Whether its first axis runs over a layer's experts.
  static bool is_expert_stack(std::string_view name);

 private:
  std::string architecture_;
  bool knows_architecture_;
  bool is_tied_;
  /// Whether each feed-forward has a gate of its own, and so is linear in its up projection.
  bool has_gates_;
  /// Layers from this one on only draft further tokens.
  int first_prediction_layer_ = std::numeric_limits<int>::max();
};

/// What holds a weight of a Hugging Face checkpoint. A checkpoint does not record its modules'
/// classes, so this goes by the names that transformers gives them.
enum class ModuleKind {
  Linear,
  Expert,
  /// One that must stay float: a router, or part of a state-space layer, whose weight is read
  /// without a call to the module.
  Sensitive,
  OutsideLayers,
  Unknown,
};

/// The module whose weight this is: "model.norm" for "model.norm.weight". Empty for other tensors.
std::optional<std::string_view> module_of_weight(std::string_view name);
ModuleKind module_kind(std::string_view module);
/// The word in its name that puts it in a vision or audio tower, or in a layer that drafts tokens.
/// Empty if there is none.
std::string_view tower_word(std::string_view module);
/// The same for modules that vLLM joins into one matrix, and otherwise the module's own name.
std::string fused_module(std::string_view module);
/// Whether it may be the table of tokens or the output layer, which are often one tensor.
bool may_be_tied(std::string_view module);
/// For a projection of queries, the attention that it belongs to.
std::optional<std::string_view> attention_of(std::string_view module);
/// The module's name within the base model, whose own name depends on the class that loads it.
std::string_view within_base_model(std::string_view module, std::string_view model_type);

}  // namespace bitlathe
