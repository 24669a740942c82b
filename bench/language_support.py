"""Language models for the benchmarks, and stock llama.cpp as rival and judge."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from bench.support import (
    BITLATHE,
    CACHE,
    THREADS,
    Cost,
    Options,
    best_seconds,
    cached,
    call,
    cost_of,
    digest,
    print_table,
    remembered,
    this_build,
)

MODELS = {
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "GPT-2-medium": "openai-community/gpt2-medium",
}
LARGE, SMALL = "SmolLM2-1.7B", "SmolLM2-135M"
TEXTS = ("evaluation", "novel")
CHUNK_TOKENS = 512
CALIBRATION_TOKENS = 16384
EVALUATION_CHUNKS = 8


def float_model(name: str) -> Path:
    """The f16 GGUF that both sides start from."""
    source = f"hf://{MODELS[name]}"
    return cached(
        f"{name}-f16.gguf",
        lambda path: call(BITLATHE, "quantize", source, "-o", path, "--scheme", "f16"),
    )


@contextmanager
def scratch_model() -> Iterator[Path]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder) / "model.gguf"


def imatrix_cost(name: str, options: Options) -> Cost:
    """Of llama-imatrix, whose file is left in the cache."""

    def measure() -> Cost:
        flags = ["-m", float_model(name), "-f", options.data_file("text/calibration.txt")]
        flags += ["-o", CACHE / f"{name}-imatrix.gguf", "--no-ppl"]
        sizes = ["--chunks", CALIBRATION_TOKENS // CHUNK_TOKENS, "-c", CHUNK_TOKENS]
        sizes += ["-b", CHUNK_TOKENS, "-t", THREADS]
        # With idle OpenMP threads asleep it is half again as fast.
        return cost_of("env", "KMP_BLOCKTIME=0", "llama-imatrix", *flags, *sizes)

    return Cost(*remembered(f"{name}-imatrix", measure))


def stock_imatrix(name: str, options: Options) -> Path:
    imatrix_cost(name, options)
    return CACHE / f"{name}-imatrix.gguf"


class Recipe(NamedTuple):
    preset: str
    # {regex: type}, as for --tensor-type.
    tensor_types: dict[str, str]


def stock_quantize(model: Path, output: Path, preset: str | Recipe, imatrix: Path | None) -> None:
    """The current library's quantizer, tuned to this CPU; the program on the PATH is neither."""
    preset, tensor_types = preset if isinstance(preset, Recipe) else (preset, {})
    llama_cpp.quantize(model, output, preset, imatrix, THREADS, tensor_types)


def predictions(model: Path, text: str, options: Options) -> Any:
    words = options.data_file(f"text/{text}.txt").read_text()
    return llama_cpp.predictions(model, words, EVALUATION_CHUNKS, CHUNK_TOKENS, THREADS)


def judge(name: str, quantized: Path, options: Options) -> dict[str, float]:
    """For each text, the mean KL divergence from the float model, by the kernels that users run."""

    def divergence(text: str) -> float:
        original = cached(
            f"{name}-{text}.npy",
            lambda path: np.save(path, predictions(float_model(name), text, options)),
        )
        found = predictions(quantized, text, options)
        return float(llama_cpp.divergences(np.load(original), found).mean())

    key = f"{name}-file-{digest(quantized)}"
    return dict(remembered(key, lambda: {text: divergence(text) for text in TEXTS}))


class Result(NamedTuple):
    size: int
    divergences: dict[str, float]
    seconds: float
    peak_bytes: int = 0
    # The KL divergence that the command itself reported, if any.
    reported: float | None = None


def stock_result(name: str, preset: str | Recipe, imatrix: Path | None, options: Options) -> Result:
    types = (
        [preset.preset, *preset.tensor_types.values()] if isinstance(preset, Recipe) else [preset]
    )
    key = "-".join([name, *types, "imatrix" if imatrix else "plain"])

    def measure() -> Result:
        model, output = float_model(name), CACHE / f"{key}.gguf"
        seconds = best_seconds(lambda: stock_quantize(model, output, preset, imatrix), 1)
        return Result(output.stat().st_size, judge(name, output, options), seconds)

    return Result(*remembered(key, measure))


def our_results(
    name: str, flags: dict[str, object], rungs: Sequence[str | int], options: Options
) -> list[Result]:
    """From one run, whose time and memory they all have. A rung is a preset, or a size in bytes."""

    def measure() -> list[Result]:
        with scratch_model() as output:
            words = [f"--{flag}={value}" for flag, value in flags.items()]
            words += [f"--{'size' if isinstance(it, int) else 'scheme'}={it}" for it in rungs]
            pattern = output.with_name("{scheme}.gguf")
            command = (BITLATHE, "quantize", float_model(name), "-o", pattern, "--json", *words)
            seconds, peak, printed = cost_of(*command, "--quiet", "--threads", THREADS)
            rows = json.loads(printed[printed.index("{") :])["files"]
            by_rung = {Path(row["output"]).stem.lower(): row for row in rows}
            return [
                Result(
                    row["output_bytes"],
                    judge(name, Path(row["output"]), options),
                    seconds,
                    peak,
                    row.get("kl_divergence"),
                )
                for row in (by_rung[str(rung)] for rung in rungs)
            ]

    values = (*flags.values(), *rungs)
    settings = "-".join(Path(str(value)).name.replace(":", "") for value in values)
    return [Result(*row) for row in remembered(f"{name}-{settings}-{this_build()}", measure)]


def our_result(name: str, flags: dict[str, object], rung: str | int, options: Options) -> Result:
    return our_results(name, flags, [rung], options)[0]


def calibration_flags(options: Options) -> dict[str, object]:
    return {"calibration": options.data_file("text/calibration.txt"), "tokens": CALIBRATION_TOKENS}


class Comparison(NamedTuple):
    model: str
    preset: str
    stock: Result
    ours: Result


def print_comparisons(title: str, comparisons: Iterable[Comparison]) -> None:
    def row(model: str, preset: str, stock: Result, ours: Result) -> list[str]:
        cells = [model, preset, *(f"{result.size / 1e6:.2f}" for result in (stock, ours))]
        for text in TEXTS:
            theirs, own = stock.divergences[text], ours.divergences[text]
            cells += [f"{theirs:.4f}", f"{own:.4f} ({own / theirs:.2f}x)"]
        cells += [f"{stock.seconds:.0f}", f"{ours.seconds:.0f}"]
        return [*cells, f"{ours.reported:.4f}" if ours.reported else ""]

    header = [title, "preset", "stock MB", "our MB"]
    header += [f"{side}, {text}" for text in TEXTS for side in ("stock", "ours")]
    header += ["llama-quantize s", "our whole run s", "reported"]
    print_table(header, (row(*comparison) for comparison in comparisons))
