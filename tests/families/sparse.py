"""Mixtral, DeepSeek-V3, GLM-4.5 and MiniMax-M2."""

import torch
from family_case import Case, change_config, change_weights

FUSED = {"save_original_format": False}
TIED = {"tie_word_embeddings": True}
EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ROUTED |= {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
LATENT = ROUTED | {"q_lora_rank": 32, "kv_lora_rank": 64, "num_key_value_heads": 4}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MINIMAX = EIGHT | {"head_dim": 32}


def with_yarn(**more):
    return LATENT | {"rope_scaling": YARN | more}


def add_prediction_layer(folder):
    """Published checkpoints have it after the others. transformers neither loads nor saves it."""

    def add(tensors):
        last = "model.layers.1."
        layer = {name[len(last) :]: tensors[name] for name in tensors if name.startswith(last)}
        layer |= {f"{name}.weight": torch.randn(64) for name in ("enorm", "hnorm")}
        layer["eh_proj.weight"] = torch.randn(64, 128)
        layer["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        layer["shared_head.norm.weight"] = tensors["model.norm.weight"]
        layer["shared_head.head.weight"] = tensors["lm_head.weight"]
        return tensors | {f"model.layers.2.{name}": tensor for name, tensor in layer.items()}

    change_weights(folder, add)


def as_deepseek_publishes(folder):
    def change(config):
        for key in ("rope_parameters", "head_dim", "qk_head_dim", "rope_interleave"):
            config.pop(key, None)
        config["rope_scaling"] = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32}
        config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

    change_config(folder, change)
    add_prediction_layer(folder)


def as_minimax_publishes(folder):
    def change(config):
        for key in ("rope_parameters", "partial_rotary_factor"):
            config.pop(key, None)
        config |= {"rotary_dim": 16, "attn_type_list": [1, 1], "shared_intermediate_size": 0}
        config |= {"use_mtp": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid"}

    change_config(folder, change)


CASES = {
    "mixtral": Case("mixtral", EIGHT),
    "mixtral, fused": Case("mixtral", {"head_dim": 32} | TIED, dtype="bfloat16", save=FUSED),
    "deepseek_v3": Case("deepseek_v3", LATENT),
    "deepseek_v3, as published": Case(
        "deepseek_v3",
        with_yarn(mscale=1.0, mscale_all_dim=1.0),
        dtype="bfloat16",
        restyle=as_deepseek_publishes,
        warnings=("multi-token-prediction",),
    ),
    "deepseek_v3, fused, plain queries, halves rotated": Case(
        "deepseek_v3",
        with_yarn()
        | {"q_lora_rank": None, "rope_interleave": False, "topk_group": 4, "norm_topk_prob": False},
        save=FUSED,
    ),
    "deepseek_v3, two slopes, large epsilon": Case(
        "deepseek_v3",
        with_yarn(mscale=2.0, mscale_all_dim=0.7) | {"rms_norm_eps": 0.01, "n_shared_experts": 2},
    ),
    "glm4_moe": Case("glm4_moe", ROUTED | {"head_dim": 32, "attention_bias": True}),
    "glm4_moe, with a prediction layer": Case(
        "glm4_moe",
        ROUTED | {"use_qk_norm": True, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5},
        restyle=add_prediction_layer,
    ),
    "minimax_m2": Case("minimax_m2", MINIMAX | {"rotary_dim": 16}, restyle=as_minimax_publishes),
    "minimax_m2, fused and tied": Case("minimax_m2", MINIMAX | TIED, save=FUSED),
}

REFUSED = [
    ("mixtral", {"num_experts_per_tok": 9}, ["num_experts_per_tok"]),
    ("deepseek_v3", {"attention_bias": True}, ["attention_bias"]),
    ("deepseek_v3", {"scoring_func": "softmax"}, ["scoring_func", "sigmoid"]),
    ("deepseek_v3", {"num_hidden_layers": 27}, ["q_lora_rank", "null"]),
    ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2}}, ["linear", "yarn"]),
    ("deepseek_v3", {"n_group": 7}, ["n_group", "256 experts"]),
    ("glm4_moe", {"n_shared_experts": 0}, ["n_shared_experts"]),
    ("minimax_m2", {"attn_type_list": [1, 0]}, ["attn_type_list"]),
]
