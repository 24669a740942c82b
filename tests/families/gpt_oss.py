"""gpt-oss. test_sources.py has it as MXFP4."""

from family_case import Case

SMALL = {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LAYERS = ["full_attention", "sliding_attention", "sliding_attention"]

CASES = {
    "gpt_oss": Case("gpt_oss", SMALL | {"rope_parameters": YARN}, dtype="bfloat16"),
    # llama.cpp rounds the ends of yarn's ramp, and the published config says not to.
    "gpt_oss, published rope": Case(
        "gpt_oss", SMALL | {"head_dim": 64, "max_position_embeddings": 131072}, tolerance=3e-3
    ),
    "gpt_oss, square experts, other windows, tied, no biases": Case(
        "gpt_oss",
        SMALL
        | {"intermediate_size": 64, "num_hidden_layers": 3, "layer_types": LAYERS}
        | {"tie_word_embeddings": True, "attention_bias": False}
        | {"rope_parameters": {"rope_type": "default"}},
    ),
}

REFUSED = [
    ("gpt_oss", {"swiglu_limit": 10.0}, ["swiglu_limit", "7"]),
    ("gpt_oss", {"layer_types": ["linear_attention"] * 36}, ["linear_attention"]),
]
