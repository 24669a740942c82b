"""bitlathe.quantize(model) end to end, beside float PyTorch, its quantizers and ONNX Runtime's."""

import copy
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe
import torch

from bench import onnx_support
from bench import torch_support as support
from bench.onnx import outputs
from bench.support import CACHE, THREADS, Options, best_seconds, cached, call, print_table

TORCHAO = "torchao==0.18.0"
CALIBRATION_SAMPLES = 64


def with_torchao(model: Any) -> Any:
    """Its int8 for weights and activations. It is installed apart, as it changes transformers."""
    folder = CACHE / TORCHAO
    if not folder.exists():
        call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, TORCHAO)
    sys.path.append(str(folder))
    from torchao import quantization

    result = copy.deepcopy(model)
    quantization.quantize_(result, quantization.Int8DynamicActivationInt8WeightConfig())
    return result


def runtime_logits(network: support.Network) -> Any:
    """Of the most accurate result of onnxruntime.quantization, chosen on the inputs that judge."""

    def export(path: Path) -> None:
        names, sample = list(network.seen), support.take(network.seen, 2)
        axes = {name: {0: "batch"} for name in names}
        torch.onnx.export(
            network.model,
            (),
            path,
            kwargs=sample,
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
        )

    def arrays(inputs: support.Inputs, count: int) -> onnx_support.Arrays:
        return {name: it[:count].contiguous().numpy() for name, it in inputs.items()}

    model = cached(f"{network.name}-exported.onnx", export)
    seen, unseen = partial(arrays, network.seen), partial(arrays, network.unseen)
    case = onnx_support.Case(network.name, model, seen, unseen, support.count(network.unseen))
    methods = (
        ("MinMax", "Percentile") if network.has_convolutions else ("MinMax-products", "dynamic")
    )
    found = (torch.tensor(outputs(case, onnx_support.rival(case, "u8", it))) for it in methods)
    return min(found, key=lambda it: support.relative_error(it, network.expected))


def quality_rows(network: support.Network, models: Mapping[str, Any]) -> Iterator[list[str]]:
    def row(name: str, logits: Any, smaller: str) -> list[str]:
        error = support.relative_error(logits, network.expected)
        return [name, f"{error:.2%}", f"{support.agreement(logits, network.expected):.1%}", smaller]

    for name, model in models.items():
        report = getattr(model, "quantization_report", None)
        smaller = report and support.state_bytes(network.model) / support.state_bytes(model)
        yield row(name, support.logits(model, network.unseen), f"{smaller:.2f}x" if smaller else "")
    yield row("ONNX Runtime", runtime_logits(network), "")


def speed_row(network: support.Network, models: Mapping[str, Any], batch: int) -> list[str]:
    """The first model is the baseline. The rounds alternate, so that all share any drift."""
    calls = [partial(model, **support.take(network.timed, batch)) for model in models.values()]
    times = [[best_seconds(it, 1) for it in calls] for _ in range(8 if batch == 1 else 3)]
    best = [min(column) for column in zip(*times, strict=True)]
    return [str(batch), *(f"{1e3 * each:.1f} ({best[0] / each:.2f}x)" for each in best)]


def compare(network: support.Network, options: Options) -> None:
    model = network.model
    models = {
        "quantize_dynamic": torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}),
        "torchao": with_torchao(model),
        "bitlathe": bitlathe.quantize(model),
    }
    limits = {"calibrated": None} | ({"max_error=0.02": 0.02} if network.has_convolutions else {})
    for name, limit in limits.items():
        start = time.perf_counter()
        models[name] = bitlathe.quantize(model, calibration=network.seen, max_error=limit)
        report = models[name].quantization_report
        spared = sum("max_error" in reason for reason in report["skipped"].values())
        print(
            f"{network.name}, {name}: {time.perf_counter() - start:.0f} s, reports an error of "
            f"{report['error']:.2%}, and keeps {spared} layers in float\n"
        )
    if options.wants(f"{network.name} quality"):
        header = [network.name, "relative logit error", "same top-1", "smaller"]
        print_table(header, quality_rows(network, models))
    if options.wants(f"{network.name} speed"):
        timed = {"float": model, **models}
        # Without VNNI it is so slow that more runs would take many minutes.
        alone = partial(timed.pop("torchao"), **support.take(network.timed, 1))
        print(f"torchao takes {1e3 * best_seconds(alone, 2):.0f} ms for a batch of 1\n")
        header = [f"{network.name}, ms for a batch of", *timed]
        print_table(header, (speed_row(network, timed, batch) for batch in (1, 8)))
    # Compiling takes minutes for each shape.
    if options.wants(f"{network.name} compiled") and not network.has_convolutions:
        timed = {"float": model, "calibrated": models["calibrated"]}
        timed["torchao, compiled"] = torch.compile(models["torchao"], dynamic=False)
        print_table(["ms for a batch of", *timed], [speed_row(network, timed, 8)])


def run(options: Options) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    for name, make in support.NETWORKS.items():
        if any(options.wants(f"{name} {row}") for row in ("quality", "speed", "compiled")):
            with torch.no_grad():
                compare(make(CALIBRATION_SAMPLES), options)
