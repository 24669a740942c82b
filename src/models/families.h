// The families of Hugging Face checkpoints that become GGUF, as rows of a table.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace bitlathe {

/// A size that follows from the config.
enum class Dim { None, Tokens, Positions, Width, FusedQkv, Queries, Keys, Head, FeedForward };

/// How a checkpoint's bytes differ from what llama.cpp wants.
enum class Storage {
  Plain,
  /// Rotary pairs are half a head apart, and llama.cpp wants them side by side.
  SplitPairs,
  /// Inputs by outputs, as in GPT-2's Conv1D.
  Transposed,
};

struct TensorRow {
  /// Without the family's prefix; for the tensors of a layer, without the layer's.
  std::string_view source;
  std::string_view name;
  /// The shape in GGUF, outermost first. A vector has no columns.
  Dim rows;
  Dim columns = Dim::None;
  Storage storage = Storage::Plain;
  /// If set, the tensor exists only where this flag of the config is true.
  std::string_view flag = {};
};

/// What a family's config.json calls each setting.
struct ConfigKeys {
  std::string_view width, layers, heads, feed_forward, positions, epsilon, activation;
};

/// What several families have in common.
struct Design {
  ConfigKeys keys;
  /// Before the names of all tensors but the head, unless the model was saved without one.
  std::string_view prefix;
  /// Before a layer's number.
  std::string_view layer_prefix;
  /// The token embedding comes first.
  std::span<const TensorRow> outer_tensors;
  /// Buffers that some versions of transformers saved, by the ends of their names.
  std::span<const std::string_view> ignored;
  /// The names of the one activation that llama.cpp runs here.
  std::span<const std::string_view> activations;
  std::string_view gguf_epsilon_key;
  /// Positions by rotation, and key heads that queries may share.
  bool rotary;
};

struct Family {
  /// config.json's model_type.
  std::string_view model_type;
  /// general.architecture.
  std::string_view architecture;
  const Design* design;
  std::span<const TensorRow> layer_tensors;
  /// JSON: what transformers assumes for a key that is missing. A setting that only some families
  /// have, such as sliding_window, is heeded only where it is listed.
  std::string_view defaults;
  /// JSON: flags that llama.cpp can only run with these values.
  std::string_view fixed_flags = "{}";
  /// llama.cpp needs the heads together to be as wide as the model.
  bool heads_fill_width = false;
};

/// Null if there is none.
const Family* find_family(std::string_view model_type);
/// For messages: "llama, mistral, ...".
std::string family_names();

}  // namespace bitlathe
