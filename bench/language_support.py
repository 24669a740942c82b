"""Language models for the benchmarks, and stock llama.cpp as rival and judge."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import llama_cpp

from bench.support import BITLATHE, CACHE, THREADS, Options, cached, call, print_table

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "GPT-2-medium": "openai-community/gpt2-medium",
}
JUDGED_MODELS = ("SmolLM2-135M", "GPT-2")
CHUNK_TOKENS = 512
CALIBRATION_CHUNKS = 32
EVALUATION_CHUNKS = 8
RUN_FLAGS = ("-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS)
# Small models gain little from threads, so the judge has one and rows are judged side by side.
JUDGE = (
    "env",
    "OMP_NUM_THREADS=1",
    "MKL_NUM_THREADS=1",
    "llama-perplexity",
    "--no-warmup",
    "-t",
    1,
)


def float_model(name: str) -> Path:
    """The f16 GGUF that both sides start from."""
    source = f"hf://{MODELS[name]}"
    return cached(
        f"{name}-f16.gguf",
        lambda path: call(BITLATHE, "quantize", source, "-o", path, "--scheme", "f16"),
    )


def run_imatrix(name: str, options: Options, output: Path) -> None:
    text = options.data_file("text/calibration.txt")
    inputs = ("-m", float_model(name), "-f", text, "--chunks", CALIBRATION_CHUNKS)
    # With idle OpenMP threads asleep it is half again as fast.
    call(
        "env",
        "KMP_BLOCKTIME=0",
        "llama-imatrix",
        *inputs,
        "-o",
        output,
        "--no-ppl",
        "-t",
        THREADS,
        *RUN_FLAGS,
    )


def stock_imatrix(name: str, options: Options) -> Path:
    return cached(f"{name}-imatrix.gguf", lambda path: run_imatrix(name, options, path))


def imatrix_flags(imatrix: Path | None) -> tuple[object, ...]:
    return ("--imatrix", imatrix) if imatrix else ()


def stock_quantize(model: Path, output: Path, preset: str, imatrix: Path | None) -> None:
    """The current library's quantizer, tuned to this CPU; the program on the PATH is neither."""
    llama_cpp.quantize(model, output, preset, imatrix, THREADS)


@contextmanager
def scratch_model() -> Iterator[Path]:
    with TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder) / "model.gguf"


class Result(NamedTuple):
    size: int
    divergence: float


class Comparison(NamedTuple):
    label: str
    stock: Result
    ours: Result


def judge(name: str, quantized: Path, text: str, options: Options) -> Result:
    """Mean KL divergence from the float model, by llama-perplexity."""
    inputs = ("-f", options.data_file(f"text/{text}.txt"), "--chunks", EVALUATION_CHUNKS)
    perplexity = (*JUDGE, *inputs, *RUN_FLAGS, "--kl-divergence-base")
    logits = cached(
        f"{name}-{text}.logits", lambda path: call(*perplexity, path, "-m", float_model(name))
    )
    # On a busy machine it can exit before its logging thread has printed the result.
    runs = (call(*perplexity, logits, "--kl-divergence", "-m", quantized) for _ in range(5))
    divergence = next(d for run in runs for d in re.findall(r"Mean\s+KLD:\s+(\S+)", run.stdout))
    return Result(quantized.stat().st_size, float(divergence))


def stock_result(
    name: str, preset: str, imatrix: Path | None, text: str, options: Options
) -> Result:
    def measure(path: Path) -> None:
        with scratch_model() as model:
            stock_quantize(float_model(name), model, preset, imatrix)
            path.write_text(json.dumps(judge(name, model, text, options)))

    kind = "imatrix" if imatrix else "plain"
    return Result(*json.loads(cached(f"{name}-{preset}-{kind}-{text}.json", measure).read_text()))


def print_comparisons(title: str, comparisons: Iterable[Comparison]) -> None:
    def rows() -> Iterator[list[str]]:
        ratios = []
        for label, stock, ours in comparisons:
            ratios.append(ours.divergence / stock.divergence)
            sizes = [f"{result.size / 1e6:.2f}" for result in (stock, ours)]
            divergences = [f"{result.divergence:.4f}" for result in (stock, ours)]
            yield [label, *sizes, *divergences, f"{ratios[-1]:.2f}"]
        if ratios:
            yield ["geometric mean", *[""] * 4, f"{geometric_mean(ratios):.2f}"]

    print_table([title, "stock MB", "our MB", "stock KL", "our KL", "ratio"], rows())
