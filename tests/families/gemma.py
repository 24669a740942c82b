"""Gemma 3 and Gemma 4."""

from dataclasses import replace

import torch
from family_case import Case, Vision, change_config, change_weights, normalized

SLIDING, FULL = "sliding_attention", "full_attention"
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "patch_size": 8}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def gemma(model_type, settings, **options):
    """llama.cpp looks GELU up in a table of f16."""
    usual = {"head_dim": 16, "sliding_window": 9, "pad_token_id": 0}
    return Case(model_type, usual | settings, **({"tolerance": 1e-3} | options))


def siglip_features(model, image):
    return model.get_image_features(normalized(image, 0.5, 0.5)).pooler_output[0]


def publish_gemma3(folder):
    """With the keys and names of the first release."""

    def respell(config):
        text = config["text_config"]
        for key in ("layer_types", "rope_parameters", "_sliding_window_pattern"):
            del text[key]
        text["rope_scaling"] = LINEAR

    def rename(name):
        return name.replace("tower.vision_model.", "tower.").replace(
            "tower.", "tower.vision_model."
        )

    change_config(folder, respell)
    change_weights(folder, lambda tensors: {rename(name): t for name, t in tensors.items()})


SIGLIP = Vision(TOWER | {"image_size": 64}, siglip_features)
OLDER_ROPE = {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "rope_scaling": LINEAR}

GEMMA3 = {
    "gemma3": gemma(
        "gemma3",
        {"num_hidden_layers": 7, "query_pre_attn_scalar": 16},
        vision=SIGLIP,
        outer={"mm_tokens_per_image": 4},
        edit=publish_gemma3,
    ),
    "gemma3, bf16, a square feed-forward in the tower": gemma(
        "gemma3",
        {"layer_types": [FULL, SLIDING], "final_logit_softcapping": 2.0},
        vision=replace(
            SIGLIP,
            settings=SIGLIP.settings | {"intermediate_size": 32, "vision_use_head": False},
            processor={"do_pan_and_scan": True},
            warnings=("do_pan_and_scan",),
            tolerance=1e-2,
        ),
        outer={"mm_tokens_per_image": 16},
        dtype="bfloat16",
    ),
    "gemma3_text": gemma(
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 2.0},
        edit=lambda folder: change_config(
            folder,
            lambda config: config.update(
                OLDER_ROPE, rope_parameters=None, layer_types=None, sliding_window_pattern=2
            ),
        ),
    ),
    "gemma3_text, as deep as 27B": gemma(
        "gemma3_text",
        {"num_hidden_layers": 62, "hidden_size": 32, "query_pre_attn_scalar": 8},
        tolerance=5e-3,
    ),
    "gemma3_text, yarn, untied": gemma(
        "gemma3_text",
        {"layer_types": [SLIDING, FULL], "rope_scaling": YARN, "tie_word_embeddings": False},
    ),
    "gemma3_text, no window": gemma("gemma3_text", {"layer_types": [FULL, FULL]}),
}


def patch_features(patch):
    """Patches go row by row, each pixel by pixel, with their column and row."""

    def features(model, image):
        patches = normalized(image, 0, 1)[0].unfold(1, patch, patch).unfold(2, patch, patch)
        rows, columns = patches.shape[1:3]
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        values = patches.permute(1, 2, 3, 4, 0).reshape(1, rows * columns, -1)
        return model.get_image_features(values, places[None]).pooler_output[0]

    return features


def publish_gemma4(folder):
    """With the older keys, bounds that clip, and the keys and values that no layer reads."""

    def respell(config):
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= {"global_head_dim": 32, "num_global_key_value_heads": None}

    def change(tensors):
        for name in list(tensors):
            if "vision_tower" in name and name.endswith(("_min", "_max")) and "gate" not in name:
                bound = 1.5 if "input" in name else 1.0
                tensors[name] = torch.tensor(bound if name.endswith("_max") else -0.8 * bound)
            if "language_model.layers.1.self_attn" in name:
                tensors.setdefault(name.replace("layers.1.", "layers.4."), tensors[name])
        return tensors

    change_config(folder, respell)
    change_weights(folder, change)


GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 12}
SCALING = "max_soft_tokens"
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
AUDIO |= {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16}
DENSE = {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
PER_LAYER = DENSE | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 544}
SHARED = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
SHARED |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
KEYS_AS_VALUES = DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
EXPERTS |= {"moe_intermediate_size": 32}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 300.0}

GEMMA4 = {
    "gemma4, as E2B": gemma(
        "gemma4",
        PER_LAYER | SHARED | {"final_logit_softcapping": 3.0},
        vision=Vision(
            GEMMA4_TOWER | {"use_clipped_linears": True},
            patch_features(8),
            image=(48, 72),
            warnings=(SCALING, "use_bidirectional_attention"),
        ),
        outer={"audio_config": AUDIO},
        edit=publish_gemma4,
        warnings=("audio tower",),
    ),
    "gemma4, as 31B": gemma(
        "gemma4",
        KEYS_AS_VALUES | {"use_bidirectional_attention": "vision"},
        vision=Vision(
            GEMMA4_TOWER
            | {"standardize": True, "pooling_kernel_size": 2}
            | {"num_key_value_heads": 1, "head_dim": 8},
            patch_features(8),
            image=(48, 32),
            warnings=(SCALING,),
        ),
    ),
    "gemma4_text, experts": gemma("gemma4_text", KEYS_AS_VALUES | EXPERTS),
    "gemma4_text, linear rope, a longer second table": gemma(
        "gemma4_text",
        PER_LAYER
        | {"vocab_size_per_layer_input": 600, "global_head_dim": 16, "tie_word_embeddings": False}
        | {"rope_parameters": {SLIDING: PLAIN_ROPE, FULL: LINEAR | {"rope_theta": 2e3}}},
        dtype="bfloat16",
    ),
    "gemma4_unified": gemma(
        "gemma4_unified",
        {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        vision=Vision(
            {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 9},
            patch_features(12),
            image=(36, 48),
            warnings=(SCALING,),
        ),
    ),
}

CASES = GEMMA3 | GEMMA4

REFUSED = [
    ("gemma3_text", {"hidden_activation": "silu"}, ["hidden_activation"]),
    ("gemma3_text", {"attention_bias": True}, ["attention_bias"]),
    ("gemma3_text", {"use_bidirectional_attention": True}, ["use_bidirectional", "embedder"]),
    ("gemma3_text", {"rope_parameters": {SLIDING: LINEAR}}, ["no scaling in sliding layers"]),
    ("gemma3_text", {"rope_parameters": LINEAR}, ["rope_parameters.rope_type", FULL]),
    ("gemma3_text", {"rope_scaling": YARN | {"attention_factor": 2.0}}, ["attention_factor"]),
    ("gemma4_text", {"use_bidirectional_attention": "all"}, ["use_bidirectional_attention"]),
    ("gemma4_text", {"layer_types": [FULL] * 29 + [SLIDING]}, ["layer_types", "a sliding layer"]),
    ("gemma4_text", {"num_kv_shared_layers": 5}, ["num_kv_shared_layers"]),
    ("gemma4_text", {"num_kv_shared_layers": 30}, ["num_kv_shared_layers"]),
    ("gemma4_text", {"vocab_size_per_layer_input": 100}, ["vocab_size_per_layer_input"]),
    ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 64}}}, ["the same heads"]),
    ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 4}}}, ["05.sliding_window"]),
    ("gemma4_text", {"per_layer_config": {"30": {}}}, ["no such layer"]),
]
