"""ONNX int8 beside onnxruntime.quantization: error, size, speed and the cost of calibration."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from bench.onnx_support import Case, cases, one_by_one, preprocessed, rival
from bench.support import (
    BITLATHE,
    THREADS,
    Options,
    best_seconds,
    cached,
    call,
    peak_bytes,
    print_table,
)


def session(model: Path) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    settings.log_severity_level = 3
    # Or one model's idle threads would spin while the next is timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, settings)


def outputs(case: Case, model: Path) -> NDArray[Any]:
    run = session(model).run
    return np.concatenate([run(None, x)[0] for x in one_by_one(case.unseen(case.unseen_count))])


def cached_outputs(case: Case, model: Path) -> NDArray[Any]:
    name = f"{case.name}-outputs-{model.stem}.npy"
    return np.asarray(np.load(cached(name, lambda path: np.save(path, outputs(case, model)))))


def error(case: Case, found: NDArray[Any]) -> float:
    wanted = cached_outputs(case, case.model)
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def best_rivals(case: Case) -> dict[str, Path]:
    """The rival's most accurate result on the unseen inputs, and that with signed weights."""

    def loss(setting: tuple[str, str]) -> float:
        return error(case, cached_outputs(case, rival(case, *setting)))

    methods = ["MinMax", "Percentile", "Entropy"]
    if case.name == "minilm":
        methods = ["MinMax", *(f"{method}-products" for method in methods), "dynamic"]
    ranges = min((("s7", method) for method in methods), key=loss)[1]
    signed = min([("s7", ranges), ("s8", ranges)], key=loss)
    best = min([signed, ("u8", ranges)], key=loss)
    return {"rival, " + " ".join(setting): rival(case, *setting) for setting in (best, signed)}


def latencies(case: Case, models: list[Path]) -> list[float]:
    """The models take turns, so that a change in the machine's speed reaches them all."""
    sample = case.unseen(1)
    runs = [partial(session(model).run, None, sample) for model in models]
    best = [float("inf")] * len(runs)
    end = time.perf_counter() + 3
    while time.perf_counter() < end:
        best = [min(least, best_seconds(run, 5)) for least, run in zip(best, runs, strict=True)]
    return best


def model_rows(case: Case, ours: Path, ratios: list[float]) -> Iterator[list[str]]:
    models = {"float": case.model, **best_rivals(case), "bitlathe": ours}
    found = [
        (outputs if model == ours else cached_outputs)(case, model) for model in models.values()
    ]
    seconds = latencies(case, list(models.values()))
    ratios.append(error(case, found[-1]) / error(case, found[1]))
    for (name, model), result, latency in zip(models.items(), found, seconds, strict=True):
        yield [
            case.name,
            name,
            f"{error(case, result):.2%}",
            "" if case.labels is None else f"{np.mean(result.argmax(1) == case.labels):.2%}",
            f"{case.model.stat().st_size / model.stat().st_size:.2f}x",
            f"{1000 * latency:.3g} ms",
            f"{seconds[0] / latency:.2f}x",
        ]


def cost(*command: object) -> tuple[float, float]:
    """Seconds and megabytes."""
    start = time.perf_counter()
    peak = peak_bytes(*command)
    return time.perf_counter() - start, peak / 1e6


def calibration_row(case: Case, scratch: Path) -> list[str]:
    model, few, many = preprocessed(case), case.samples(), case.samples(320)
    command = (sys.executable, "-m", "bench.onnx_support", model, few, scratch / "rival.onnx")
    name = f"{case.name}-rival-calibration.json"
    theirs = json.loads(
        cached(name, lambda path: path.write_text(json.dumps(cost(*command)))).read_text()
    )
    output = scratch / "statistics.safetensors"
    ours, longer = (
        cost(BITLATHE, "calibrate", case.model, "--data", data, "-o", output)
        for data in (few, many)
    )
    return [
        case.name,
        f"{theirs[0]:.2f} s, {theirs[1]:.0f} MB",
        f"{ours[0]:.2f} s, {ours[1]:.0f} MB",
        f"{theirs[0] / ours[0]:.1f}x",
        f"{ours[1] / theirs[1]:.2f}",
        f"{longer[1]:.0f} MB",
    ]


def run(options: Options) -> None:
    chosen = cases(options)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ratios: list[float] = []

        def rows() -> Iterator[list[str]]:
            for case in chosen:
                ours = scratch / f"{case.name}.onnx"
                call(BITLATHE, "quantize", case.model, "-o", ours, "--calibration", case.samples())
                yield from model_rows(case, ours, ratios)

        print_table(["model", "made by", "error", "accuracy", "smaller", "run", "faster"], rows())
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        mean = statistics.geometric_mean(ratios)
        print(f"Our error over the rival's least: {each}; geometric mean {mean:.2f}\n")
        print_table(
            ["calibration", "rival", "bitlathe", "faster", "share of memory", "with 320 samples"],
            (calibration_row(case, scratch) for case in chosen),
        )
