#include "models/checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "files/safetensors/safetensors.h"
#include "files/stored/decoded.h"
#include "models/model_config.h"
#include "models/rearranged.h"
#include "models/tokenizer.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr TensorRow kHead = {"lm_head.weight", "output.weight", Dim::Tokens, Dim::Width};

bool hold_the_same(const StoredTensor& a, const StoredTensor& b) {
  constexpr std::size_t kStep = std::size_t{1} << 18;
  if (a.meta != b.meta) return false;
  std::string from_a;
  std::string from_b;
  for (std::size_t offset = 0; offset < a.meta.byte_size() && from_a == from_b; offset += kStep) {
    from_a.resize(std::min(kStep, a.meta.byte_size() - offset));
    from_b.resize(from_a.size());
    a.read(offset, std::as_writable_bytes(std::span(from_a)));
    b.read(offset, std::as_writable_bytes(std::span(from_b)));
  }
  return from_a == from_b;
}

/// The Hub's cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
std::string model_name(const fs::path& folder) {
  std::error_code ignored;
  const fs::path whole = (fs::absolute(folder, ignored) / "").lexically_normal().parent_path();
  const std::string repository = whole.parent_path().parent_path().filename().string();
  const bool cached = repository.starts_with("models--");
  return cached ? repository.substr(repository.rfind("--") + 2) : whole.filename().string();
}

/// Hands out a checkpoint's tensors under their GGUF names, until none is left.
class TensorConverter {
 public:
  TensorConverter(fs::path folder, const ModelConfig& config, std::vector<StoredTensor> tensors)
      : folder_(std::move(folder)), config_(config), design_(*config.family().design) {
    for (StoredTensor& tensor : tensors) keep(std::move(tensor));
  }

  void convert_into(GgufModel& model) {
    const bool tied = config_["tie_word_embeddings"].flag_or(false);
    const std::string embedding(design_.outer_tensors[0].source);
    const std::string head(kHead.source);
    // Of two tied tensors, savers may keep either or both.
    if (tied && left_.contains(head) && !left_.contains(embedding)) {
      left_.emplace(embedding, left_.extract(head).mapped());
    } else if (tied && left_.contains(head) && hold_the_same(left_.at(head), left_.at(embedding))) {
      left_.erase(head);
    } else if (tied && left_.contains(head)) {
      model.warnings.emplace_back(
          "config.json ties lm_head.weight to the embedding, but the two differ; both are kept");
    }

    for (const TensorRow& row : design_.outer_tensors) model.tensors.push_back(take(row, "", ""));
    if (!tied || left_.contains(head)) model.tensors.push_back(take(kHead, "", ""));
    for (std::size_t layer = 0; layer < config_.layers(); ++layer) {
      const std::string source = fmt::format("{}{}.", design_.layer_prefix, layer);
      const std::string target = fmt::format("blk.{}.", layer);
      for (const TensorRow& row : config_.family().layer_tensors) {
        if (!row.flag.empty() && !config_[row.flag].flag_or(false)) continue;
        model.tensors.push_back(take(row, source, target));
      }
    }
    if (!left_.empty()) {
      fail(ErrorCode::Unsupported,
           "{} has \"{}\", which is no part of the {} model that its config.json describes; if the "
           "two belong together, {}",
           folder_.string(), left_.begin()->second.name, config_.family().model_type,
           kConverterRoute);
    }
  }

 private:
  void keep(StoredTensor tensor) {
    std::string_view name = tensor.name;
    const auto ends = [&](std::string_view ending) { return name.ends_with(ending); };
    if (std::ranges::any_of(design_.ignored, ends)) return;
    if (codec_of(tensor.meta.dtype()).kind != CodecKind::Float) {
      fail(ErrorCode::Unsupported,
           "{}: \"{}\" is {}, so this checkpoint is already quantized (as by fp8, GPTQ or AWQ); "
           "start from the F32, F16 or BF16 one",
           folder_.string(), name, dtype_name(tensor.meta.dtype()));
    }
    // torch.compile wraps the model, and so its names.
    for (const std::string_view prefix : {std::string_view("_orig_mod."), design_.prefix}) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    const std::string key(name);
    if (!left_.emplace(key, std::move(tensor)).second) {
      fail(ErrorCode::BadFile, "{} has \"{}\" twice, with and without a prefix", folder_.string(),
           key);
    }
  }

  StoredTensor take(const TensorRow& row, std::string source, const std::string& target) {
    source += row.source;
    auto found = left_.extract(source);
    if (found.empty()) {
      fail(ErrorCode::BadFile,
           "{} has no tensor \"{}{}\", which its config.json calls for; weights and config must be "
           "those of one whole language model",
           folder_.string(), &row == &kHead ? "" : design_.prefix, source);
    }
    StoredTensor tensor = std::move(found.mapped());
    Shape shape = {config_.size_of(row.rows)};
    if (row.columns != Dim::None) shape.push_back(config_.size_of(row.columns));
    if (row.storage == Storage::Transposed) std::ranges::reverse(shape);
    if (tensor.meta.shape() != shape) {
      fail(ErrorCode::ShapeMismatch,
           "{}: \"{}\" has the shape {}, and config.json calls for {}; weights and config must be "
           "those of one model",
           folder_.string(), tensor.name, tensor.meta.shape(), shape);
    }

    tensor.name = target + std::string(row.name);
    if (row.storage == Storage::Transposed) tensor = transposed(tensor);
    if (row.storage == Storage::SplitPairs) {
      tensor = with_paired_rows(std::move(tensor), config_.size_of(Dim::Head));
    }
    // These are never quantized, and llama.cpp wants them as F32.
    const bool stays_f32 = row.columns == Dim::None || row.rows == Dim::Positions;
    return stays_f32 ? as_f32(std::move(tensor)) : std::move(tensor);
  }

  fs::path folder_;
  const ModelConfig& config_;
  const Design& design_;
  /// By name without the prefix.
  std::map<std::string, StoredTensor> left_;
};

}  // namespace

GgufModel read_checkpoint(const fs::path& folder, const std::function<void()>& fetch_weights) {
  const ModelConfig config(folder);
  GgufModel model = {.metadata = {}, .tensors = {}, .files = {folder / "config.json"}};
  model.metadata.set("general.architecture", config.family().architecture);
  model.metadata.set("general.type", "model");
  model.metadata.set("general.name", model_name(folder));
  config.describe_in(model);
  describe_tokenizer(folder, config, model);

  if (fetch_weights) fetch_weights();
  SafetensorsModel weights = read_safetensors(folder);
  model.files.insert(model.files.end(), weights.files.begin(), weights.files.end());
  TensorConverter(folder, config, std::move(weights.tensors)).convert_into(model);
  return model;
}

}  // namespace bitlathe
