"""Phi-3, Granite and SmolLM3."""

from family_case import Case, change_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FACTORS = {"short_factor": [1, 1.1, 1.3, 1.5, 2, 3], "long_factor": [1.5, 2, 4, 8, 16, 32]}
MULTIPLIERS = {"embedding_multiplier": 12.0, "attention_multiplier": 0.1}
MULTIPLIERS |= {"residual_multiplier": 0.22, "logits_scaling": 8.0}


def longrope(original, **options):
    settings = {"rope_scaling": {"type": "longrope"} | FACTORS, "partial_rotary_factor": 0.75}
    settings["original_max_position_embeddings"] = original
    return Case("phi3", settings, warnings=("longrope",), **options)


def as_first_published(folder):
    def change(config):
        del config["rope_parameters"]
        config |= {"rope_scaling": {"type": "su"} | FACTORS, "partial_rotary_factor": 0.75}

    change_config(folder, change)


CASES = {
    "phi3": Case("phi3"),
    "phi3, tied, a window": Case(
        "phi3", {"tie_word_embeddings": True, "sliding_window": 64}, warnings=("past 64 tokens",)
    ),
    # llama.cpp rounds its context up to 256 tokens.
    "phi3, short factors": longrope(256),
    "phi3, long factors": longrope(32, restyle=as_first_published),
    "granite": Case("granite"),
    "granite, multipliers and biases": Case(
        "granite",
        MULTIPLIERS | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "smollm3": Case("smollm3", {"num_hidden_layers": 5}),
    "smollm3, yarn, a window": Case(
        "smollm3",
        {"num_hidden_layers": 4, "rope_scaling": YARN, "tie_word_embeddings": False}
        | {"use_sliding_window": True, "sliding_window": 64},
        warnings=("past 64 tokens",),
    ),
}

REFUSED = [
    ("phi3", {"head_dim": 64}, ["heads of size 64"]),
    ("phi3", {"rope_scaling": {"type": "longrope"} | FACTORS}, ["long_factor", "48 numbers"]),
    ("granite", {"residual_multiplier": 0}, ["residual_multiplier"]),
    ("smollm3", {"no_rope_layer_interval": 3}, ["no_rope_layer_interval", "fourth"]),
    ("smollm3", {"no_rope_layers": [1] * 36}, ["no_rope_layers", "fourth"]),
    ("smollm3", {"mlp_bias": True}, ["mlp_bias"]),
]
