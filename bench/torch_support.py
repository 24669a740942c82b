"""Real models and inputs for measuring bitlathe.quantize(model)."""

import random
from typing import Any

import numpy as np
import skimage.data
import skimage.transform
import torch
import transformers

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
# Those that come with the package itself, and so need no download.
PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "brick", "grass"]


def distilbert() -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(DISTILBERT)


def resnet() -> Any:
    return transformers.AutoModelForImageClassification.from_pretrained(RESNET).eval()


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


def crops(count: int) -> Any:
    """Random squares of scikit-image's photographs, prepared as ImageNet models expect."""
    generator = np.random.default_rng(0)
    squares = []
    for index in range(count):
        image = getattr(skimage.data, PHOTOGRAPHS[index % len(PHOTOGRAPHS)])()
        image = np.dstack([image] * 3) if image.ndim == 2 else image
        side = int(min(image.shape[:2]) * generator.uniform(0.6, 1))
        top, left = (generator.integers(size - side + 1) for size in image.shape[:2])
        square = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224))
        squares.append((square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    return torch.tensor(np.array(squares), dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def state_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def relative_error(logits: Any, expected: Any) -> float:
    return float((logits - expected).norm() / expected.norm())


def agreement(logits: Any, expected: Any) -> float:
    return float((logits.argmax(-1) == expected.argmax(-1)).float().mean())


def sure_agreement(logits: Any, expected: Any) -> tuple[float, int]:
    """Among the inputs that the float model gives a class with over 50%, and how many those are."""
    sure = expected.softmax(-1).amax(-1) > 0.5
    return agreement(logits[sure], expected[sure]), int(sure.sum())
