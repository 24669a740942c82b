"""bitlathe.quantize(model) end to end, beside float PyTorch and its quantize_dynamic."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import bitlathe
import torch

from bench import torch_support as support
from bench.support import THREADS, Options, best_seconds, print_table


def speed_row(label: str, calls: Mapping[str, Any], rounds: int) -> list[str]:
    """The first call is the baseline. The rounds alternate, so that all share any drift."""
    times = [[best_seconds(call, 2) for call in calls.values()] for _ in range(rounds)]
    best = [min(column) for column in zip(*times, strict=True)]
    return [label, *(f"{1e3 * each:.1f} ({best[0] / each:.2f}x)" for each in best)]


def quality_rows(models: Mapping[str, Any], batches: list[Any]) -> Iterator[list[str]]:
    expected = None
    for name, model in models.items():
        logits = torch.cat([model(**batch).logits for batch in batches])
        if expected is None:
            expected = logits
            continue
        yield [
            name,
            f"{support.agreement(logits, expected):.1%} of {len(logits)}",
            "{:.1%} of {}".format(*support.sure_agreement(logits, expected)),
            f"{support.relative_error(logits, expected):.2%}",
            f"{(logits - expected).abs().max():.3f}",
        ]


def print_quality(models: Mapping[str, Any], batches: list[Any]) -> None:
    header = [
        "model",
        "same top-1",
        "where float is over 50% sure",
        "relative logit error",
        "largest logit error",
    ]
    print_table(header, quality_rows(models, batches))


def print_size(model: Any, quantized: Any) -> None:
    before, after = support.state_bytes(model), support.state_bytes(quantized)
    report = quantized.quantization_report
    print(
        f"state_dict: {before / 1e6:.1f} MB to {after / 1e6:.1f} MB ({before / after:.2f}x); "
        f"its quantized layers in memory: {report['float_bytes'] / report['bytes']:.2f}x smaller\n"
    )


def run_distilbert(options: Options) -> None:
    model, tokenizer = support.distilbert()
    models = {
        "float": model,
        "quantize_dynamic": torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}),
        "bitlathe": bitlathe.quantize(model),
    }
    texts = support.reviews(256)
    tokens = tokenizer(" ".join(texts[:32]), return_tensors="pt").input_ids

    def row(threads: int, batch: int, length: int) -> list[str]:
        torch.set_num_threads(threads)
        ids = tokens[:, :length].repeat(batch, 1)
        calls = {name: partial(each, ids) for name, each in models.items()}
        return speed_row(f"{batch} x {length} tokens, {threads} threads", calls, 4 // min(batch, 2))

    if options.wants("distilbert speed"):
        cases = [(1, 1, 128), (THREADS, 1, 16), (THREADS, 1, 128), (THREADS, 8, 128)]
        print_table(["DistilBERT, ms", *models], (row(*case) for case in cases))
    if options.wants("distilbert quality"):
        batches = [texts[start : start + 8] for start in range(0, len(texts), 8)]
        print_quality(models, [tokenizer(it, padding=True, return_tensors="pt") for it in batches])
        print_size(model, models["bitlathe"])


def run_resnet(options: Options) -> None:
    model = support.resnet()
    quantized = bitlathe.quantize(model)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)

    def row(threads: int, batch: int) -> list[str]:
        torch.set_num_threads(threads)
        images = support.crops(batch)
        images_last = images.contiguous(memory_format=torch.channels_last)
        calls = {
            "float": partial(model, images),
            "float, channels last": partial(last, images_last),
            "bitlathe": partial(quantized, images),
            "bitlathe, channels last": partial(quantized, images_last),
        }
        return speed_row(f"batch of {batch}, {threads} threads", calls, 4 // min(batch, 2))

    if options.wants("resnet speed"):
        header = ["float", "float, channels last", "bitlathe", "bitlathe, channels last"]
        cases = [(1, 1), (THREADS, 1), (THREADS, 8)]
        print_table(["ResNet-50, ms", *header], (row(*case) for case in cases))
    if options.wants("resnet quality"):
        models = {
            "float": model,
            "bitlathe": quantized,
            "bitlathe, int8 activations": bitlathe.quantize(model, activations="int8"),
        }
        print_quality(models, [{"pixel_values": it} for it in support.crops(64).split(4)])
        print_size(model, quantized)


def run(options: Options) -> None:
    with torch.inference_mode():
        if options.wants("distilbert speed") or options.wants("distilbert quality"):
            run_distilbert(options)
        if options.wants("resnet speed") or options.wants("resnet quality"):
            run_resnet(options)
