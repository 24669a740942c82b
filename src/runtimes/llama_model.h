// A language model run by llama.cpp, on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/context.h"
#include "runtimes/llama_vocabulary.h"

namespace bitlathe {

/// One of the model's products of a weight and an input.
struct WeightProduct {
  std::string weight;
  /// The first weight that multiplies this same input: perhaps `weight` itself.
  std::string first_weight;
  std::size_t columns;
  /// Experts, or other stacked matrices, each with inputs of its own.
  std::size_t matrices;
};

/// One thread at a time may use it. The file is mapped, and each weight's pages are given back as
/// soon as it has been used.
class LlamaModel {
 public:
  /// Throws ErrorCode::Unsupported if llama.cpp is missing, or is not the release built for.
  static std::unique_ptr<LlamaModel> load(const std::filesystem::path& path, int threads,
                                          const Context& context);
  virtual ~LlamaModel() = default;

  /// The longest text that it runs: 512 tokens, or the model's own limit if that is less.
  [[nodiscard]] virtual std::size_t chunk_tokens() const = 0;
  [[nodiscard]] virtual const LlamaVocabulary& vocabulary() const = 0;
  [[nodiscard]] std::size_t vocabulary_size() const { return vocabulary().size(); }
  /// In the order of computation.
  [[nodiscard]] virtual const std::vector<WeightProduct>& products() const = 0;
  virtual void set_threads(int threads) = 0;

  /// The logits after each token from `first` on. They last until the next call.
  virtual std::span<const float> logits(std::span<const Token> tokens, std::size_t first) = 0;

  /// Is given whole rows, which it may change.
  using Observer =
      std::function<void(const std::string& weight, std::size_t matrix, std::span<float> inputs)>;
  /// Shows each matrix of these weights' products to `observer`, in order, and computes no further.
  virtual void observe(std::span<const Token> tokens, const std::set<std::string>& weights,
                       const Observer& observer) = 0;

  /// logits(tokens, 0) with other bytes, of the same type and size, in place of one weight's.
  virtual std::span<const float> logits_with(const std::string& weight, std::span<std::byte> bytes,
                                             std::span<const Token> tokens) = 0;

  /// The memory that `sample` needs for each sequence.
  [[nodiscard]] virtual std::size_t bytes_per_sampled_sequence() = 0;
  /// Runs `count` sequences of `length` tokens, each chosen from the logits after the one before.
  virtual void sample(std::size_t count, std::size_t length,
                      const std::function<Token(std::size_t sequence, std::size_t position,
                                                std::span<const float> logits)>& next) = 0;
};

}  // namespace bitlathe
