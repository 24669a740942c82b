#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"
#include "models/sources/adapter.h"
#include "models/sources/low_rank.h"
#include "models/sources/patches.h"
#include "models/sources/release.h"
#include "models/views.h"

namespace bitlathe {
namespace {

constexpr const char* kHeadWeight = "lm_head.weight";
constexpr std::array kEmbeddingWeights = {"embed_tokens.weight", "wte.weight", "embeddings.weight"};

/// An adapter has the names that some release of transformers gave to modules as it loaded them.
constexpr std::pair<std::string_view, std::string_view> kRenamedModules[] = {
    {".mlp.", ".block_sparse_moe."},
    {".block_sparse_moe.", ".mlp."},
    {"vision_tower.", "vision_tower.vision_model."},
    {"vision_tower.vision_model.", "vision_tower."},
    {"embed_vision.", "vision_embedder."},
    {"embed_vision.multimodal_embedder.", "embed_vision."}};

/// transformers fuses the experts of a layer as it loads them, and an adapter sees them so. Here
/// is how the checkpoint has them.
struct StoredExperts {
  std::size_t count = 0;
  std::size_t width = 0;
  std::size_t feed_forward = 0;
  /// After the module's name, and after each expert's number unless they are fused.
  std::vector<std::string> gate_up = {};
  std::string down = {};
  /// Fused, with inputs before outputs.
  bool is_transposed = false;

  [[nodiscard]] bool is_fused() const { return gate_up.size() == 1; }
};

class Merger {
 public:
  Merger(const Adapter& adapter, const ModelConfig& config, bool with_tower,
         CheckpointWeights& weights, std::vector<std::string>& warnings)
      : adapter_(adapter),
        config_(config),
        with_tower_(with_tower),
        weights_(weights),
        warnings_(warnings) {}

  void merge() {
    find_tied_pair();
    for (const StoredTensor& tensor : adapter_.overwritten) {
      if (is_left_out(tensor.name)) continue;
      for (const std::string& name : with_tied(stored_name(tensor.name))) replace(name, tensor);
    }
    for (const StoredTensor& tensor : adapter_.copied) {
      if (!is_left_out(tensor.name)) replace(stored_name(tensor.name), tensor);
    }
    for (const auto& [wrapped, module] : adapter_.modules) {
      const std::string name = replaced(wrapped, ".base_layer", "");
      if (is_left_out(name)) continue;
      if (module.token_rows) replace_token_rows(name, *module.token_rows);
      if (!module.a && !module.b && !module.b_bias && !module.magnitudes) continue;
      require_whole(name, module);
      if (const std::optional<StoredExperts> experts = find_experts(name)) {
        merge_experts(name, module, *experts);
      } else if (name.ends_with(".experts")) {
        fail(ErrorCode::Unsupported,
             "{} has no gated experts for the adapter's \"{}\", and bitlathe merges into no "
             "others; {}",
             config_.folder().string(), name, kPeftRoute);
      } else {
        merge_module(name, module);
      }
    }
  }

 private:
  [[nodiscard]] bool is_left_out(const std::string& name) const {
    const std::string plain = weights_.plain_name(name);
    return !with_tower_ && std::ranges::any_of(config_.family().tower, [&](std::string_view start) {
      return plain.starts_with(start);
    });
  }

  /// The name in the checkpoint, or if there is no such tensor, the plain name.
  [[nodiscard]] std::string stored_name(const std::string& name) const {
    std::string plain = weights_.plain_name(name);
    if (weights_.find(plain) != nullptr) return plain;
    for (const auto& [loaded, stored] : kRenamedModules) {
      std::string spelling = replaced(plain, loaded, stored);
      if (weights_.find(spelling) != nullptr) return spelling;
    }
    return plain;
  }

  StoredTensor base(const std::string& name) {
    const StoredTensor* tensor = weights_.find(name);
    if (tensor == nullptr) {
      fail(ErrorCode::ShapeMismatch,
           "the adapter {} changes \"{}\", which {} does not have; give the model that it was "
           "trained on{}, or merge it with PEFT (merge_and_unload)",
           adapter_.folder.string(), name, config_.folder().string(), named_base());
    }
    const CodecKind kind = codec_of(tensor->meta.dtype()).kind;
    if ((kind != CodecKind::Float && kind != CodecKind::Block) || tensor->meta.numel() == 0) {
      fail(ErrorCode::Unsupported, "no adapter can be merged into \"{}\", which is {} {}",
           tensor->name, dtype_name(tensor->meta.dtype()), tensor->meta.shape());
    }
    constexpr std::string_view kTwice =
        "the adapter changes weights that are already quantized (MXFP4), so they are quantized "
        "twice";
    if (kind == CodecKind::Block && std::ranges::count(warnings_, kTwice) == 0) {
      warnings_.emplace_back(kTwice);
    }
    return *tensor;
  }

  [[nodiscard]] std::string named_base() const {
    const Json name = adapter_.config["base_model_name_or_path"];
    return name.is_text() && !name.text().empty() ? fmt::format(" ({:.200})", name.text()) : "";
  }

  void require_shape(const StoredTensor& part, const Shape& shape) const {
    if (part.meta.shape() == shape) return;
    fail(ErrorCode::ShapeMismatch,
         "{}: \"{}\" has the shape {}, and {} with the rank in {} calls for {}; give the model "
         "that the adapter was trained on{}",
         adapter_.folder.string(), part.name, part.meta.shape(), config_.folder().string(),
         kAdapterConfigName, shape, named_base());
  }

  void require_whole(const std::string& name, const AdaptedModule& module) const {
    const bool is_dora = adapter_.config["use_dora"].flag_or(false);
    if (module.a && module.b && is_dora == module.magnitudes.has_value()) return;
    fail(ErrorCode::BadFile, "{} lacks {} for \"{}\"; save the adapter again",
         adapter_.folder.string(),
         !module.a   ? "lora_A"
         : !module.b ? "lora_B"
         : is_dora   ? "lora_magnitude_vector"
                     : "use_dora",
         name);
  }

  /// An adapter changes a tied head apart from the embedding, so each needs a tensor of its own.
  /// If they end up equal, the family ties them again.
  void find_tied_pair() {
    if (!config_.may_be_tied()) return;
    const auto is_changed = [&](const std::string& weight) {
      const auto is_it = [&](const std::string& name) {
        return weights_.plain_name(name) == weight;
      };
      return std::ranges::any_of(adapter_.overwritten, is_it, &StoredTensor::name) ||
             std::ranges::any_of(adapter_.copied, is_it, &StoredTensor::name) ||
             std::ranges::any_of(adapter_.modules,
                                 [&](const auto& entry) { return is_it(entry.first + ".weight"); });
    };
    for (const std::string embedding : kEmbeddingWeights) {
      const bool is_stored = weights_.find(embedding) != nullptr;
      if (!is_changed(embedding) && !(is_stored && is_changed(kHeadWeight))) continue;
      if (!is_stored && weights_.find(kHeadWeight) == nullptr) continue;
      if (!is_stored) weights_.put(embedding, base(kHeadWeight));
      if (weights_.find(kHeadWeight) == nullptr) weights_.put(kHeadWeight, base(embedding));
      tied_ = {embedding, kHeadWeight};
      return;
    }
  }

  [[nodiscard]] std::vector<std::string> with_tied(const std::string& name) const {
    return std::ranges::count(tied_, name) != 0 ? tied_ : std::vector{name};
  }

  void replace(const std::string& name, const StoredTensor& tensor) {
    Shape shape = base(name).meta.shape();
    // An adapter may add tokens.
    if ((name == kHeadWeight || std::ranges::count(kEmbeddingWeights, name) != 0) &&
        !shape.empty()) {
      shape[0] = config_.vocabulary_size();
    }
    require_shape(tensor, shape);
    weights_.put(name, tensor);
  }

  void replace_token_rows(const std::string& module, const StoredTensor& rows) {
    Json listed = adapter_.config["trainable_token_indices"];
    if (listed.is_object()) {
      for (const auto& [ending, own] : listed.members()) {
        if (module.ends_with(ending)) listed = own;
      }
    }
    for (const std::string& name : with_tied(stored_name(module + ".weight"))) {
      const StoredTensor table = base(name);
      const MatrixStack stack(table.meta.shape());
      std::vector<std::size_t> indices;
      for (const Json& index : listed.items()) indices.push_back(index.count(0, stack.rows - 1));
      require_shape(rows, {indices.size(), stack.columns});
      weights_.put(name, with_rows(table, indices, rows));
    }
  }

  void merge_module(const std::string& module, const AdaptedModule& parts) {
    const std::string name = stored_name(module + ".weight");
    const StoredTensor weight = base(name);
    const Shape& shape = weight.meta.shape();
    // PEFT goes by the kind of layer, whatever fan_in_fan_out says. Only GPT-2 has Conv1D.
    const bool inputs_first =
        parts.is_embedding || (config_.model_type() == "gpt2" && name != kHeadWeight);
    const bool is_convolution = shape.size() > 2;
    if (shape.size() < 2 || (is_convolution && (inputs_first || parts.magnitudes))) {
      fail(ErrorCode::Unsupported, "bitlathe cannot merge {} into \"{}\", of shape {}; {}",
           parts.magnitudes ? "DoRA" : "LoRA", weight.name, shape, kPeftRoute);
    }
    const std::size_t outputs = shape[inputs_first ? 1 : 0];
    const std::size_t inputs = weight.meta.numel() / outputs;
    const bool is_parameter = adapter_.config.lists("target_parameters", module + ".weight");
    const std::string key = is_parameter ? module + ".weight" : module;
    const std::size_t rank = adapter_.config.rank(key);

    // A convolution's `a` has its kernel, and its `b` a kernel of one.
    Shape a_shape = is_convolution ? shape : Shape{rank, inputs};
    a_shape[0] = rank;
    Shape b_shape = {outputs, rank};
    b_shape.resize(shape.size(), 1);
    require_shape(*parts.a, a_shape);
    require_shape(*parts.b, b_shape);
    const LowRank change = {reshaped(*parts.b, {outputs, rank}), reshaped(*parts.a, {rank, inputs}),
                            adapter_.config.scale(key)};
    StoredTensor merged = inputs_first
                              ? plus_low_rank(weight, change.transposed(), cache_)
                              : plus_low_rank(reshaped(weight, {outputs, inputs}), change, cache_);
    if (parts.magnitudes) {
      if (parts.is_embedding) {
        fail(ErrorCode::Unsupported, "bitlathe cannot merge DoRA into the embedding \"{}\"; {}",
             weight.name, kPeftRoute);
      }
      require_shape(*parts.magnitudes, {outputs});
      merged = inputs_first ? transposed(with_row_lengths(transposed(merged), *parts.magnitudes))
                            : with_row_lengths(merged, *parts.magnitudes);
    }
    weights_.put(name, reshaped(std::move(merged), shape));

    if (!parts.b_bias) return;
    const std::string bias = stored_name(module + ".bias");
    require_shape(*parts.b_bias, {outputs});
    require_shape(base(bias), {outputs});
    const LowRank shift = {constant({1}), *parts.b_bias, change.scale};
    weights_.put(bias, plus_low_rank(base(bias), shift, cache_));
  }

  [[nodiscard]] Shape shape_of(const std::string& name) const {
    const StoredTensor* tensor = weights_.find(stored_name(name));
    return tensor != nullptr && tensor->meta.numel() != 0 ? tensor->meta.shape() : Shape{};
  }

  [[nodiscard]] std::optional<StoredExperts> find_experts(const std::string& module) const {
    for (const char* ending : {"", ".weight"}) {
      const Shape gate_up = shape_of(fmt::format("{}.gate_up_proj{}", module, ending));
      const Shape down = shape_of(fmt::format("{}.down_proj{}", module, ending));
      if (down.size() != 3) continue;
      const bool is_transposed = gate_up == Shape{down[0], down[2], 2 * down[1]};
      if (!is_transposed && gate_up != Shape{down[0], 2 * down[2], down[1]}) continue;
      return StoredExperts{down[0],
                           down[is_transposed ? 2 : 1],
                           down[is_transposed ? 1 : 2],
                           {std::string(".gate_up_proj") + ending},
                           std::string(".down_proj") + ending,
                           is_transposed};
    }
    for (const auto& [gate, up, down] :
         {std::array{".gate_proj.weight", ".up_proj.weight", ".down_proj.weight"},
          std::array{".w1.weight", ".w3.weight", ".w2.weight"}}) {
      const Shape shape = shape_of(module + ".0" + gate);
      if (shape.size() != 2) continue;
      std::size_t count = 1;
      while (!shape_of(fmt::format("{}.{}{}", module, count, gate)).empty()) ++count;
      return StoredExperts{count, shape[1], shape[0], {gate, up}, down};
    }
    return std::nullopt;
  }

  /// Older releases of PEFT took the first axis of any fused matrix for its inputs, so that `a`
  /// and `b` may have traded sides. One adapter has it one way throughout.
  [[nodiscard]] bool has_sides_swapped(const std::string& module, const StoredExperts& e) const {
    for (const std::string& name : {module, module + ".base_layer"}) {
      const auto found = adapter_.modules.find(name);
      if (found == adapter_.modules.end() || !found->second.a || !found->second.b) continue;
      const std::size_t inputs = found->second.a->meta.row_length();
      const std::size_t outputs = MatrixStack(found->second.b->meta.shape()).rows;
      if (inputs == outputs) continue;
      return Shape{outputs, inputs} == Shape{e.width, 2 * e.feed_forward} ||
             Shape{outputs, inputs} == Shape{e.feed_forward, e.width};
    }
    const Json version = adapter_.config["peft_version"];
    if (config_.model_type() == "gpt_oss" || !is_released_before(version.text_or(""), {0, 20})) {
      return false;
    }
    version.refuse(ErrorCode::Unsupported,
                   "before 0.20, the factors of square experts may lie either way round, so merge "
                   "the adapter with that release of PEFT (merge_and_unload), and quantize that");
  }

  void merge_experts(const std::string& module, const AdaptedModule& parts,
                     const StoredExperts& e) {
    if (parts.b_bias || parts.magnitudes) {
      fail(ErrorCode::Unsupported, "{}: bitlathe merges no DoRA or lora_bias into \"{}\"",
           adapter_.folder.string(), module);
    }
    const std::size_t sides = parts.a->meta.row_length() + MatrixStack(parts.b->meta.shape()).rows;
    const bool is_down = sides == e.width + e.feed_forward;
    const std::string key = module + (is_down ? ".down_proj" : ".gate_up_proj");
    const std::size_t rank = adapter_.config.rank(key);
    std::size_t inputs = is_down ? e.feed_forward : e.width;
    std::size_t outputs = is_down ? e.width : 2 * e.feed_forward;
    const bool is_swapped = has_sides_swapped(module, e);
    if (is_swapped) std::swap(inputs, outputs);

    // `a` is [experts, rank, inputs], and `b` is [outputs, rank, experts].
    require_shape(*parts.a, {e.count * rank, inputs});
    require_shape(*parts.b, {outputs, rank * e.count});
    LowRank change = {reshaped(transposed(reshaped(*parts.b, {outputs * rank, e.count})),
                               {e.count, outputs, rank}),
                      reshaped(*parts.a, {e.count, rank, inputs}), adapter_.config.scale(key)};
    if (is_swapped != e.is_transposed) change = change.transposed();

    const std::vector<std::string> endings = is_down ? std::vector{e.down} : e.gate_up;
    if (e.is_fused()) {
      const std::string name = stored_name(module + endings[0]);
      weights_.put(name, plus_low_rank(base(name), change, cache_));
      return;
    }
    const std::size_t rows = change.left.meta.shape()[1] / endings.size();
    for (std::size_t expert = 0; expert < e.count; ++expert) {
      for (std::size_t half = 0; half < endings.size(); ++half) {
        const std::string name = stored_name(fmt::format("{}.{}{}", module, expert, endings[half]));
        const LowRank own = {sliced(selected(change.left, 0, expert), 0, half * rows, rows),
                             selected(change.right, 0, expert), change.scale};
        require_shape(base(name), {rows, own.right.meta.row_length()});
        weights_.put(name, plus_low_rank(base(name), own, cache_));
      }
    }
  }

  const Adapter& adapter_;
  const ModelConfig& config_;
  bool with_tower_;
  CheckpointWeights& weights_;
  std::vector<std::string>& warnings_;
  std::shared_ptr<FactorCache> cache_ = make_factor_cache();
  /// The embedding and the head, if the config ties them and the adapter changes either.
  std::vector<std::string> tied_;
};

}  // namespace

std::optional<std::size_t> vocabulary_of(const Adapter& adapter) {
  for (const auto* tensors : {&adapter.copied, &adapter.overwritten}) {
    for (const StoredTensor& tensor : *tensors) {
      const auto is_it = [&](const char* name) {
        return tensor.name.ends_with(fmt::format(".{}", name));
      };
      if (tensor.meta.shape().size() == 2 && std::ranges::any_of(kEmbeddingWeights, is_it)) {
        return tensor.meta.shape()[0];
      }
    }
  }
  return std::nullopt;
}

void merge_adapter(const Adapter& adapter, const ModelConfig& config, bool with_tower,
                   CheckpointWeights& weights, std::vector<std::string>& warnings) {
  Merger(adapter, config, with_tower, weights, warnings).merge();
}

}  // namespace bitlathe
