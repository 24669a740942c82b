"""Real models and inputs for measuring bitlathe.quantize(model)."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from bench import onnx_support

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
Inputs = dict[str, Any]


@dataclass
class Network:
    name: str
    model: Any
    # For calibration, for the error, and for the time. The first two have nothing in common.
    seen: Inputs
    unseen: Inputs
    timed: Inputs
    has_convolutions: bool = False

    @functools.cached_property
    def expected(self) -> Any:
        return logits(self.model, self.unseen)


def count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def take(inputs: Inputs, samples: int, first: int = 0) -> Inputs:
    return {name: it[first : first + samples] for name, it in inputs.items()}


def logits(model: Any, inputs: Inputs) -> Any:
    return torch.cat([model(**take(inputs, 8, at)).logits for at in range(0, count(inputs), 8)])


def distilbert(samples: int) -> Network:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    texts = list(dict.fromkeys(reviews(2 * samples + 512)))

    def tokens(texts: list[str], **settings: Any) -> Inputs:
        found = tokenizer(texts, padding=True, return_tensors="pt", **settings)
        return {name: found[name] for name in ("input_ids", "attention_mask")}

    timed = tokens([" ".join(texts[:32])] * 8, truncation=True, max_length=128)
    both = tokens(texts[:samples] + texts[-256:])
    return Network("DistilBERT", model, take(both, samples), take(both, 256, samples), timed)


def image_model(name: str, repository: str, samples: int) -> Network:
    """It and its images have their channels last, which is float's fastest form."""
    model = transformers.AutoModelForImageClassification.from_pretrained(repository).eval()

    def pixels(photos: tuple[str, ...], crops: int) -> Inputs:
        images = torch.tensor(onnx_support.crops(photos, crops)["image"])
        return {"pixel_values": images.contiguous(memory_format=torch.channels_last)}

    seen = pixels(onnx_support.CALIBRATION_PHOTOS, samples)
    unseen = pixels(onnx_support.UNSEEN_PHOTOS, min(samples, 32))
    model = model.to(memory_format=torch.channels_last)
    return Network(name, model, seen, unseen, unseen, has_convolutions=repository == RESNET)


NETWORKS: dict[str, Callable[[int], Network]] = {
    "ResNet-50": functools.partial(image_model, "ResNet-50", RESNET),
    "ViT-base": functools.partial(image_model, "ViT-base", VIT),
    "DistilBERT": distilbert,
}


def reviews(count: int) -> list[str]:
    """Made-up opinions, most of them mixed, so that many lie near the decision boundary."""
    pick = random.Random(0).choice
    parts = ["the plot", "the acting", "its ending", "the score", "the dialogue", "this sequel"]
    verbs = ["is", "is not", "feels", "is hardly", "turns out", "is at times"]
    words = ["moving", "dull", "clever", "a mess", "familiar", "long", "charming", "odd", "fine"]
    links = [", but ", ", and ", ", although ", "; still, "]

    def clause() -> str:
        return f"{pick(parts)} {pick(verbs)} {pick(words)}"

    return [clause() + pick(links) + clause() + "." for _ in range(count)]


def state_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def relative_error(logits: Any, expected: Any) -> float:
    return float((logits - expected).norm() / expected.norm())


def agreement(logits: Any, expected: Any) -> float:
    return float((logits.argmax(-1) == expected.argmax(-1)).float().mean())
