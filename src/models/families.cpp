#include "models/families.h"

#include <algorithm>
#include <array>

namespace bitlathe {
namespace {

using enum Dim;
using enum Storage;

template <std::size_t A, std::size_t B>
constexpr std::array<TensorRow, A + B> joined(const std::array<TensorRow, A>& first,
                                              const std::array<TensorRow, B>& second) {
  std::array<TensorRow, A + B> rows = {};
  std::ranges::copy(second, std::ranges::copy(first, rows.begin()).out);
  return rows;
}

// clang-format off
constexpr auto kLlamaOuter = std::to_array<TensorRow>({
    {"embed_tokens.weight", "token_embd.weight",  Tokens,     Width},
    {"norm.weight",         "output_norm.weight", Width},
});

constexpr std::array<TensorRow, 9> gated_layer(Storage queries_and_keys) {
  return {{
      {"input_layernorm.weight",          "attn_norm.weight",   Width},
      {"self_attn.q_proj.weight",         "attn_q.weight",      Queries,     Width, queries_and_keys},
      {"self_attn.k_proj.weight",         "attn_k.weight",      Keys,        Width, queries_and_keys},
      {"self_attn.v_proj.weight",         "attn_v.weight",      Keys,        Width},
      {"self_attn.o_proj.weight",         "attn_output.weight", Width,       Queries},
      {"post_attention_layernorm.weight", "ffn_norm.weight",    Width},
      {"mlp.gate_proj.weight",            "ffn_gate.weight",    FeedForward, Width},
      {"mlp.up_proj.weight",              "ffn_up.weight",      FeedForward, Width},
      {"mlp.down_proj.weight",            "ffn_down.weight",    Width,       FeedForward},
  }};
}

constexpr auto kMistralLayer = gated_layer(SplitPairs);

constexpr auto kLlamaLayer = joined(gated_layer(SplitPairs), std::to_array<TensorRow>({
    {"self_attn.q_proj.bias", "attn_q.bias",      Queries,     None, SplitPairs, "attention_bias"},
    {"self_attn.k_proj.bias", "attn_k.bias",      Keys,        None, SplitPairs, "attention_bias"},
    {"self_attn.v_proj.bias", "attn_v.bias",      Keys,        None, Plain,      "attention_bias"},
    {"self_attn.o_proj.bias", "attn_output.bias", Width,       None, Plain,      "attention_bias"},
    {"mlp.gate_proj.bias",    "ffn_gate.bias",    FeedForward, None, Plain,      "mlp_bias"},
    {"mlp.up_proj.bias",      "ffn_up.bias",      FeedForward, None, Plain,      "mlp_bias"},
    {"mlp.down_proj.bias",    "ffn_down.bias",    Width,       None, Plain,      "mlp_bias"},
}));

constexpr auto kQwen2Layer = joined(gated_layer(Plain), std::to_array<TensorRow>({
    {"self_attn.q_proj.bias", "attn_q.bias", Queries},
    {"self_attn.k_proj.bias", "attn_k.bias", Keys},
    {"self_attn.v_proj.bias", "attn_v.bias", Keys},
}));

constexpr auto kQwen3Layer = joined(gated_layer(Plain), std::to_array<TensorRow>({
    {"self_attn.q_norm.weight", "attn_q_norm.weight", Head},
    {"self_attn.k_norm.weight", "attn_k_norm.weight", Head},
}));

constexpr auto kGpt2Outer = std::to_array<TensorRow>({
    {"wte.weight",  "token_embd.weight",    Tokens,     Width},
    {"wpe.weight",  "position_embd.weight", Positions,  Width},
    {"ln_f.weight", "output_norm.weight",   Width},
    {"ln_f.bias",   "output_norm.bias",     Width},
});

constexpr auto kGpt2Layer = std::to_array<TensorRow>({
    {"ln_1.weight",        "attn_norm.weight",   Width},
    {"ln_1.bias",          "attn_norm.bias",     Width},
    {"attn.c_attn.weight", "attn_qkv.weight",    FusedQkv,    Width,       Transposed},
    {"attn.c_attn.bias",   "attn_qkv.bias",      FusedQkv},
    {"attn.c_proj.weight", "attn_output.weight", Width,       Width,       Transposed},
    {"attn.c_proj.bias",   "attn_output.bias",   Width},
    {"ln_2.weight",        "ffn_norm.weight",    Width},
    {"ln_2.bias",          "ffn_norm.bias",      Width},
    {"mlp.c_fc.weight",    "ffn_up.weight",      FeedForward, Width,       Transposed},
    {"mlp.c_fc.bias",      "ffn_up.bias",        FeedForward},
    {"mlp.c_proj.weight",  "ffn_down.weight",    Width,       FeedForward, Transposed},
    {"mlp.c_proj.bias",    "ffn_down.bias",      Width},
});

constexpr std::string_view kLlamaIgnored[] = {"rotary_emb.inv_freq"};
constexpr std::string_view kGpt2Ignored[] = {".attn.bias", ".attn.masked_bias"};
constexpr std::string_view kSilu[] = {"silu", "swish"};
constexpr std::string_view kTanhGelu[] = {"gelu_new", "gelu_fast", "gelu_pytorch_tanh"};

constexpr Design kLlamaDesign = {
    .keys = {"hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size",
             "max_position_embeddings", "rms_norm_eps", "hidden_act"},
    .prefix = "model.", .layer_prefix = "layers.", .outer_tensors = kLlamaOuter,
    .ignored = kLlamaIgnored, .activations = kSilu,
    .gguf_epsilon_key = "attention.layer_norm_rms_epsilon", .rotary = true};

constexpr Design kGpt2Design = {
    .keys = {"n_embd", "n_layer", "n_head", "n_inner", "n_positions", "layer_norm_epsilon",
             "activation_function"},
    .prefix = "transformer.", .layer_prefix = "h.", .outer_tensors = kGpt2Outer,
    .ignored = kGpt2Ignored, .activations = kTanhGelu,
    .gguf_epsilon_key = "attention.layer_norm_epsilon", .rotary = false};

constexpr auto kFamilies = std::to_array<Family>({
    {"llama", "llama", &kLlamaDesign, kLlamaLayer,
     R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
         "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
         "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2})"},
    {"mistral", "llama", &kLlamaDesign, kMistralLayer,
     R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
         "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
         "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096,
         "bos_token_id": 1, "eos_token_id": 2})"},
    {"qwen2", "qwen2", &kLlamaDesign, kQwen2Layer,
     R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
         "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
         "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
         "use_sliding_window": false})",
     "{}", true},
    {"qwen3", "qwen3", &kLlamaDesign, kQwen3Layer,
     R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "head_dim": 128,
         "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
         "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
         "use_sliding_window": false})",
     R"({"attention_bias": false})"},
    {"gpt2", "gpt2", &kGpt2Design, kGpt2Layer,
     R"({"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
         "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "bos_token_id": 50256,
         "eos_token_id": 50256})",
     R"({"scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
         "add_cross_attention": false})", true},
});
// clang-format on

}  // namespace

const Family* find_family(std::string_view model_type) {
  const auto* const family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  return family == kFamilies.end() ? nullptr : family;
}

std::string family_names() {
  std::string names;
  for (const Family& family : kFamilies) {
    names.append(names.empty() ? "" : ", ").append(family.model_type);
  }
  return names;
}

}  // namespace bitlathe
