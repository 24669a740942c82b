// The pieces of a decoder with Llama's names. Keys and tensors are written in the order of calls.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "models/conversion.h"

namespace bitlathe::families {

struct Decoder {
  std::size_t layers;
  std::size_t positions;
  std::size_t width;
  std::size_t feed_forward;
  std::size_t vocabulary;
  std::size_t heads;
  std::size_t key_heads;
  std::size_t head_size;
  float epsilon;
  /// 1 where a norm multiplies by 1 + weight.
  float norm_offset = 0;
  /// transformers rotates values that are half a head apart. Some of llama.cpp's architectures
  /// (LLAMA_ROPE_TYPE_NORM) rotate neighbours, so their queries and keys are reordered.
  bool rotates_neighbours = false;

  [[nodiscard]] std::size_t query_width() const { return heads * head_size; }
  [[nodiscard]] std::size_t key_width() const { return key_heads * head_size; }
};

/// The keys that families spell in several ways.
struct DecoderKeys {
  std::string_view feed_forward = "intermediate_size";
  std::string_view epsilon = "rms_norm_eps";
};

Decoder read_decoder(const ModelConfig& config, const DecoderKeys& keys = {});
/// block_count, context_length, embedding_length, feed_forward_length, vocab_size and head_count.
void describe_sizes(const Conversion& c, const Decoder& d);
/// Those, the epsilon of RMS norms, head_count_kv, key_length and value_length.
void describe_decoder(const Conversion& c, const Decoder& d);

void require_silu(const Settings& config);
/// For architectures where llama.cpp takes the attention's output to be as wide as the model.
void require_heads_fill_width(const ModelConfig& config, const Decoder& d,
                              std::string_view heads_key = "num_attention_heads");
/// For architectures where llama.cpp has no sliding window.
void warn_of_sliding_window(const Conversion& c, const Decoder& d);

/// layer_types, each of which must be among `known`, as indices into it. Empty if there are none.
std::vector<std::size_t> read_layer_types(const Settings& config, std::size_t layers,
                                          std::initializer_list<std::string_view> known,
                                          std::string_view key = "layer_types");

/// Adds token_embd.weight. Of two tied tensors, savers may keep either or both.
void add_embedding(const Conversion& c, const Decoder& d,
                   std::string_view source = "embed_tokens.weight");
/// Adds output.weight from lm_head.weight, unless it is tied to `embedding`.
void add_head(const Conversion& c, const Decoder& d,
              std::string_view embedding = "embed_tokens.weight");
/// The embedding, norm.weight and the head.
void add_outer_tensors(const Conversion& c, const Decoder& d);

/// `source`.weight, plus the decoder's offset. It is as wide as the model, unless `size` is given.
void add_norm(const Scope& scope, const Decoder& d, std::string_view source,
              std::string_view target, std::size_t size = 0);

/// `source`.weight, and `source`.bias if it has one.
void add_linear(const Scope& scope, std::string_view source, std::string_view target,
                const Shape& shape, bool has_bias);

/// Within each head, row 2j is the source's row j, and row 2j + 1 its row j + head_size / 2.
StoredTensor with_paired_rows(StoredTensor source, std::size_t head_size);

/// These take a layer, and find q_proj and the rest in its "self_attn.".
void add_attention(const Scope& layer, const Decoder& d);
void add_qkv_biases(const Scope& layer, const Decoder& d);
/// Those, and the output's.
void add_attention_biases(const Scope& layer, const Decoder& d);
/// q_norm and k_norm, each as wide as one head.
void add_head_norms(const Scope& layer, const Decoder& d);

/// gate_proj, up_proj and down_proj of `mlp`. For a shared expert, `suffix` is "_shexp".
void add_feed_forward(const Scope& mlp, std::size_t width, std::size_t feed_forward,
                      std::string_view suffix = {});
void add_feed_forward_biases(const Scope& mlp, const Decoder& d);

/// Llama's two norms, and the attention between them.
void add_normed_attention(const Scope& layer, const Decoder& d);
/// That, and the feed-forward in "mlp.".
void add_dense_layer(const Scope& layer, const Decoder& d);

}  // namespace bitlathe::families
