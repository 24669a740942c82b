"""A small random checkpoint that transformers saves, described in a few lines.

Each file of families/ holds CASES, and may hold REFUSED; test_families.py runs them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from generated import byte_level_tokenizer, save_tokenizer
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 96, "num_key_value_heads": 2}
SIZES |= {"max_position_embeddings": 512, "vocab_size": 544}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


@dataclass
class Vision:
    """A vision tower, and how transformers runs it."""

    settings: dict
    # From the model and an image of bytes, [height, width, 3], to [image tokens, width].
    features: Callable[[torch.nn.Module, np.ndarray], torch.Tensor]
    # Height and width. Sizes that neither side resizes keep their resampling out of the result.
    image: tuple[int, int] = (64, 64)
    # preprocessor_config.json
    processor: dict = field(default_factory=dict)
    # The projector's matrices are f16.
    tolerance: float = 3e-3
    # Those that --mmproj adds to the case's.
    warnings: tuple[str, ...] = ()


@dataclass
class Case:
    model_type: str
    # Of the text model, over SIZES.
    settings: dict = field(default_factory=dict)
    vision: Vision | None = None
    # The rest of a multimodal config. With this or `vision`, `settings` are its text_config.
    outer: dict | None = None
    dtype: str = "float32"
    # Arguments of save_pretrained.
    save: dict = field(default_factory=dict)
    # Changes the saved folder, before transformers and bitlathe read it.
    edit: Callable[[Path], None] | None = None
    # Changes it after transformers has read it, into another form of the same model.
    restyle: Callable[[Path], None] | None = None
    # The logits' error, as a share of their spread.
    tolerance: float = 2e-5
    # Enough to cross any sliding window of the case.
    tokens: int = 48
    # A part of each warning that is due.
    warnings: tuple[str, ...] = ()

    @property
    def is_multimodal(self):
        return self.vision is not None or self.outer is not None

    @property
    def auto_class(self):
        if self.is_multimodal:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def write(self, folder):
        """Saves the checkpoint with a tokenizer, and returns the folder."""
        settings = SIZES | self.settings
        if self.is_multimodal:
            settings = {"text_config": settings} | (self.outer or {})
        if self.vision:
            settings["vision_config"] = self.vision.settings
        # A copy, as configs change the dictionaries that they are given.
        settings = json.loads(json.dumps(settings))
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        model = self.auto_class.from_config(config, dtype=torch.float32)
        disturb(model)
        model.to(getattr(torch, self.dtype)).save_pretrained(folder, **self.save)
        save_tokenizer(folder, byte_level_tokenizer())
        if self.vision:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.vision.processor))
        if self.edit:
            self.edit(folder)
        return folder

    def load(self, folder):
        return self.auto_class.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )


def disturb(model):
    """Moves all that is saved far from its start, so that every norm and bias shows."""
    saved = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}
    for tensor in saved.values():
        if tensor.is_floating_point() and tensor.isfinite().all():
            inputs = tensor[0].numel() if tensor.ndim > 3 else max([16, *tensor.shape[-1:]])
            tensor.add_(torch.randn_like(tensor) * inputs**-0.5)


def relative_error(actual, expected):
    """Shifting all of a token's logits changes nothing, and GPT-2's lie around -100."""
    assert actual.shape == expected.shape
    return (actual - expected).std(axis=1).mean() / expected.std(axis=1).mean()


def normalized(image, mean, deviation):
    """[1, 3, height, width], as image processors give it."""
    values = (image / 255 - np.array(mean)) / np.array(deviation)
    return torch.tensor(values, dtype=torch.float32).permute(2, 0, 1)[None]


def change_config(folder, change):
    """`change` edits the parsed config.json in place."""
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def change_weights(folder, change):
    """`change` maps the tensors by name to new ones."""
    tensors = change(load_file(folder / "model.safetensors"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
