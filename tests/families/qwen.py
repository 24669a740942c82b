"""Qwen3's mixture of experts, Qwen3-VL and Qwen3.5."""

import torch
import transformers
from family_case import Case, Vision, change_config, change_weights

TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 128}
HYBRID = LINEAR | {"layer_types": ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Fused experts, as transformers holds them.
AS_HELD = {"save_original_format": False}

TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 8}
TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 25}
PROCESSOR = {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 65536}}
PUBLISHED_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def vision(settings=None, processor=PROCESSOR | PUBLISHED_COLOURS, **options):
    def features(model, image):
        prepare = transformers.Qwen2VLImageProcessorPil(**processor)
        inputs = prepare(images=[image], return_tensors="pt")
        output = model.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return torch.cat([output.pooler_output, *output.get("deepstack_features", [])], dim=1)

    return Vision(TOWER | (settings or {}), features, (48, 96), processor, **options)


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7} | parameters}


def add_draft_layer(folder):
    """transformers saves none, so this one is a copy of the last layer."""

    def change(tensors):
        torch.manual_seed(1)
        draft = {
            "layers.0." + n.split("layers.1.")[1]: tensors[n] for n in tensors if "layers.1." in n
        }
        draft |= {"fc.weight": torch.randn(64, 128)}
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            draft[f"{norm}.weight"] = torch.randn(64)
        return tensors | {f"mtp.{name}": tensor for name, tensor in draft.items()}

    change_weights(folder, change)


def add_part_of_a_draft_layer(folder):
    change_weights(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(64, 128)})


def as_qwen3_vl_was_published(folder):
    """Experts are inputs by outputs, and the config has the keys of transformers 4."""

    def respell(config):
        text = config["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
        text["num_experts"] = text.pop("num_local_experts")
        del text["tie_word_embeddings"], config["vision_config"]["rope_parameters"]

    change_config(folder, respell)
    change_weights(folder, lambda w: {n: w[n].mT if ".experts." in n else w[n] for n in w})


def with_an_interval(folder):
    def respell(config):
        del config["layer_types"]
        # A fine-tune's config still tells of the draft layer that it has lost.
        config.update(full_attention_interval=3, mtp_num_hidden_layers=1)

    change_config(folder, respell)


CASES = {
    "qwen3_moe": Case("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, fused square experts": Case(
        "qwen3_moe",
        EXPERTS | TIED | {"norm_topk_prob": True, "moe_intermediate_size": 32, "head_dim": 32},
        dtype="bfloat16",
        save=AS_HELD,
    ),
    "qwen3_vl": Case(
        "qwen3_vl",
        {"num_hidden_layers": 3},
        vision({"deepstack_visual_indexes": [2, 0]}, PROCESSOR),
        TIED,
    ),
    # llama.cpp would leave three of these eight pairs unrotated.
    "qwen3_vl, uneven sections": Case(
        "qwen3_vl",
        {"head_dim": 16} | rope(rope_theta=100.0, mrope_section=[6, 1, 1]),
        vision({"deepstack_visual_indexes": []}),
        warnings=("mrope_section",),
    ),
    "qwen3_vl_moe": Case(
        "qwen3_vl_moe",
        EXPERTS | {"head_dim": 64} | rope(mrope_section=[12, 10, 10]),
        vision({"deepstack_visual_indexes": [1]}),
        save=AS_HELD,
        restyle=as_qwen3_vl_was_published,
    ),
    # llama.cpp rounds the inputs of a bf16 matrix to bf16.
    "qwen3_5": Case("qwen3_5", HYBRID | TIED, vision(tolerance=1e-2), TIED, "bfloat16", tokens=80),
    "qwen3_5, text with a draft layer": Case(
        "qwen3_5_text", HYBRID | rope(**YARN), restyle=add_draft_layer
    ),
    "qwen3_5, text with an interval": Case(
        "qwen3_5_text",
        LINEAR
        | {"num_hidden_layers": 4, "linear_num_value_heads": 2, "full_attention_interval": 3},
        edit=with_an_interval,
    ),
    "qwen3_5, text with part of a draft layer": Case(
        "qwen3_5_text",
        HYBRID | {"linear_conv_kernel_dim": 2},
        restyle=add_part_of_a_draft_layer,
        warnings=("left out the layer for multi-token prediction",),
    ),
    "qwen3_5_moe": Case("qwen3_5_moe", HYBRID | EXPERTS | SHARED_EXPERT, vision(), save=AS_HELD),
    "qwen3_5_moe, text with a draft layer": Case(
        "qwen3_5_moe_text", HYBRID | EXPERTS | SHARED_EXPERT, restyle=add_draft_layer
    ),
}

NORMED = {"norm_topk_prob": True}
REFUSED = [
    ("qwen3_moe", {}, ["norm_topk_prob", "true"]),
    ("qwen3_moe", NORMED | {"mlp_only_layers": [0]}, ["mlp_only_layers", "every layer"]),
    ("qwen3_vl_moe", {"text_config": {"decoder_sparse_step": 2}}, ["decoder_sparse_step"]),
    ("qwen3_vl", {"text_config": {"attention_bias": True}}, ["text_config.attention_bias"]),
    ("qwen3_5_text", {"linear_value_head_dim": 64}, ["linear_value_head_dim", "128"]),
    ("qwen3_5_text", {"linear_num_value_heads": 24}, ["linear_num_value_heads", "16"]),
    ("qwen3_5_text", {"output_gate_type": "sigmoid"}, ["output_gate_type"]),
    ("qwen3_5_text", {"attn_output_gate": False}, ["attn_output_gate"]),
    ("qwen3_5_text", {"num_hidden_layers": 3}, ["num_hidden_layers", "both"]),
    ("qwen3_5_text", {"layer_types": ["full_attention"] * 32}, ["layer_types", "both"]),
    ("qwen3_5_moe_text", {"layer_types": ["sliding_attention"] * 40}, ["sliding_attention"]),
]
