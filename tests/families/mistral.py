"""Mistral 3 and Ministral 3."""

import torch
import transformers
from family_case import Case, Vision, change_config
from tokenizers import Tokenizer

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "patch_size": 8, "image_size": 128}
PROCESSOR = {"patch_size": 16, "size": {"longest_edge": 96}}
ROW_BREAK = 512
# The tests' 48 tokens pass the original length twice.
ROPE = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 32.0, "llama_4_scaling_beta": 0.3}
ROPE |= {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = {"model_type": "ministral3", "head_dim": 32, "rope_parameters": ROPE}


def features(model, image):
    """llama.cpp's projector also gives the embeddings of the tokens between rows."""
    side = 8 * model.config.spatial_merge_size
    prepare = transformers.PixtralImageProcessorPil(**PROCESSOR | {"patch_size": side})
    inputs = prepare(images=[image], return_tensors="pt")
    tokens = model.model.get_image_features(**inputs).pooler_output[0]
    row_break = model.get_input_embeddings().weight[ROW_BREAK, None]
    rows = tokens.split(inputs["pixel_values"].shape[-1] // side)
    return torch.cat([part for row in rows for part in (row, row_break)][:-1])


def add_image_tokens(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[IMG_BREAK]", "[IMG_END]"])
    assert tokenizer.token_to_id("[IMG_BREAK]") == ROW_BREAK
    tokenizer.save(str(folder / "tokenizer.json"))


def publish_mistral_small(folder):
    """The keys of transformers 4. Neither config says that the head is not tied."""

    def respell(config):
        for inner in (config["text_config"], config["vision_config"]):
            inner["rope_theta"] = inner.pop("rope_parameters")["rope_theta"]
        del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]

    change_config(folder, respell)


CASES = {
    "mistral3, as Ministral 3": Case(
        "mistral3",
        MINISTRAL,
        # An image that must be scaled down.
        Vision(TOWER | {"hidden_act": "silu"}, features, (100, 150), PROCESSOR, tolerance=1e-2),
        edit=add_image_tokens,
    ),
    "mistral3, as Mistral Small": Case(
        "mistral3",
        {"head_dim": 8, "rope_theta": 1e9, "sliding_window": None},
        Vision(TOWER, features, (48, 96), PROCESSOR),
        {"tie_word_embeddings": False, "multimodal_projector_bias": True}
        | {"vision_feature_layer": -2, "spatial_merge_size": 3},
        edit=add_image_tokens,
        restyle=publish_mistral_small,
    ),
    "ministral3": Case("ministral3", {"head_dim": 128, "max_position_embeddings": 262144}),
    "ministral3, as Devstral 2": Case(
        "ministral3",
        {"head_dim": 16, "tie_word_embeddings": True}
        | {"rope_parameters": ROPE | {"mscale_all_dim": 0.0, "beta_fast": 2.0}},
    ),
}

REFUSED = [
    ("mistral3", {"text_config": {"model_type": "mistral4"}}, ["mistral4", "convert_hf_to_gguf"]),
    ("ministral3", {"rope_parameters": None}, ["rope_parameters"]),
]
