"""Llama, Mistral, Qwen2, Qwen3 and GPT-2."""

from family_case import Case

ORIGINAL = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4} | ORIGINAL
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}
TIED = {"tie_word_embeddings": True}

CASES = {
    "llama": Case("llama"),
    "llama, tied bf16 shards": Case(
        "llama", TIED, dtype="bfloat16", save={"max_shard_size": "40KB"}
    ),
    "llama, biases, wide heads": Case(
        "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, dtype="float16"
    ),
    "llama, linear rope": Case(
        "llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}
    ),
    "llama, proportional rope": Case("llama", {"rope_parameters": PROPORTIONAL}),
    "llama 3": Case("llama", {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 500.0}}),
    "mistral": Case("mistral", {"head_dim": 8, "rms_norm_eps": 0.01}),
    "qwen2": Case("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen2, yarn": Case("qwen2", {"rope_parameters": YARN}),
    "qwen3": Case("qwen3", {"head_dim": 32} | TIED),
    "qwen3, yarn with a gain": Case("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    # llama.cpp looks GELU up in a table of f16.
    "gpt2": Case("gpt2", tolerance=1e-3),
    "gpt2, untied f16": Case(
        "gpt2", {"tie_word_embeddings": False, "n_inner": 70}, dtype="float16", tolerance=1e-3
    ),
}

REFUSED = [
    ("llama", {"hidden_act": "relu"}, ["hidden_act", "silu"]),
    ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
    ("llama", {"rope_scaling": {"type": "longrope"}}, ["longrope"]),
    ("llama", {"rope_scaling": YARN | {"beta_fast": 16}}, ["rope_scaling.beta_fast"]),
    ("qwen2", {"rope_scaling": LLAMA3}, ["llama3"]),
    ("qwen2", {"head_dim": 32}, ["heads of size 32"]),
    ("qwen3", {"attention_bias": True}, ["attention_bias"]),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx"]),
]
