"""LFM2 and Nemotron-H, which have recurrent layers beside attention."""

import torch
from family_case import Case, change_config, change_weights

LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2 |= {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.2}
MAMBA = {"head_dim": 32, "mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2}
MAMBA |= {"ssm_state_size": 16, "chunk_size": 16, "num_hidden_layers": 4}
DENSE = MAMBA | {"hybrid_override_pattern": "M-*M"}
SPARSE = MAMBA | {"hybrid_override_pattern": "M*EM", "routed_scaling_factor": 2.5}
SPARSE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96}


def as_liquid_publishes(folder):
    def change(config):
        for key in ("layer_types", "rope_parameters", "tie_word_embeddings"):
            del config[key]
        config["block_ff_dim"] = config.pop("intermediate_size")
        config |= {"full_attn_idxs": [1], "tie_embedding": False}

    change_config(folder, change)


def as_nvidia_publishes(folder):
    def change(config):
        del config["layers_block_type"]
        config["attention_head_dim"] = config.pop("head_dim")
        config |= {"hybrid_override_pattern": "M-*M", "time_step_limit": [0.0, float("inf")]}

    change_config(folder, change)


def add_prediction_layers(folder):
    """Copies of the attention and the experts, where published checkpoints have theirs."""

    def add(tensors):
        added = {
            name.replace(f"backbone.layers.{i + 1}.", f"mtp.layers.{i}."): tensor
            for i in range(2)
            for name, tensor in tensors.items()
        }
        for name in ("0.enorm", "0.hnorm", "1.final_layernorm"):
            added[f"mtp.layers.{name}.weight"] = torch.randn(64)
        return tensors | added | {"mtp.layers.0.eh_proj.weight": torch.randn(64, 128)}

    change_weights(folder, add)
    older_names = ["mamba", "attention", "moe", "mamba"]
    change_config(folder, lambda config: config.update(layers_block_type=older_names))


CASES = {
    "lfm2": Case("lfm2", LFM2),
    "lfm2, as published, untied": Case(
        "lfm2",
        LFM2 | {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4, "tie_word_embeddings": False},
        dtype="bfloat16",
        restyle=as_liquid_publishes,
    ),
    "lfm2, attention alone": Case("lfm2"),
    "nemotron_h, experts": Case("nemotron_h", SPARSE | {"n_group": 2}),
    "nemotron_h, latent experts, prediction layers": Case(
        "nemotron_h", SPARSE | {"moe_latent_size": 32}, restyle=add_prediction_layers
    ),
    "nemotron_h, fused experts": Case(
        "nemotron_h",
        SPARSE | {"use_conv_bias": False, "norm_topk_prob": False},
        save={"save_original_format": False},
    ),
    "nemotron_h, dense, as published": Case(
        "nemotron_h", DENSE | {"mlp_bias": True}, dtype="bfloat16", restyle=as_nvidia_publishes
    ),
}

NO_EXPERTS = {"hybrid_override_pattern": "M*-"}
REFUSED = [
    ("lfm2", {"full_attn_idxs": []}, ["full_attn_idxs", "attention"]),
    ("lfm2", {"conv_bias": True}, ["conv_bias"]),
    ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, ["causal"]),
    ("nemotron_h", {"hybrid_override_pattern": "ME*-"}, ["every feed-forward layer"]),
    ("nemotron_h", {"hybrid_override_pattern": "M-"}, ["both Mamba and attention"]),
    ("nemotron_h", {"hybrid_override_pattern": "MX"}, ["hybrid_override_pattern"]),
    ("nemotron_h", NO_EXPERTS | {"time_step_limit": [0, 0.5]}, ["time_step_limit"]),
    ("nemotron_h", NO_EXPERTS | {"mlp_hidden_act": "silu"}, ["mlp_hidden_act", "relu2"]),
    ("nemotron_h", NO_EXPERTS | {"use_bias": True}, ["use_bias"]),
]
