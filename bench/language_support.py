"""Language models for the benchmarks, and stock llama.cpp as rival and judge."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.support import BITLATHE, THREADS, Options, cached, call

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
# The fastest way to run these models in llama.cpp on a CPU. It changes no result.
RUN_FLAGS = ("-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "-t", THREADS, "-fa", "off", "--no-warmup")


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
    call("llama-imatrix", *inputs, "-o", output, "--no-ppl", *RUN_FLAGS)


def stock_imatrix(name: str, options: Options) -> Path:
    return cached(f"{name}-imatrix.gguf", lambda path: run_imatrix(name, options, path))


def imatrix_flags(imatrix: Path | None) -> tuple[object, ...]:
    return ("--imatrix", imatrix) if imatrix else ()


def stock_quantize(model: Path, output: Path, preset: str, imatrix: Path | None) -> None:
    call("llama-quantize", *imatrix_flags(imatrix), model, output, preset, THREADS)


def kl_divergence(name: str, quantized: Path, text: str, options: Options) -> float:
    """Mean KL divergence from the float model, by llama-perplexity."""
    inputs = ("-f", options.data_file(f"text/{text}.txt"), "--chunks", EVALUATION_CHUNKS)
    perplexity = ("llama-perplexity", *inputs, *RUN_FLAGS, "--kl-divergence-base")
    logits = cached(
        f"{name}-{text}.logits", lambda path: call(*perplexity, path, "-m", float_model(name))
    )
    result = call(*perplexity, logits, "--kl-divergence", "-m", quantized)
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", result.stdout + result.stderr)[-1])


def stock_result(
    name: str, preset: str, imatrix: Path | None, text: str, options: Options
) -> tuple[int, float]:
    """The size and the KL divergence of llama-quantize's file."""

    def measure(path: Path) -> None:
        with TemporaryDirectory(dir=path.parent) as folder:
            model = Path(folder) / "stock.gguf"
            stock_quantize(float_model(name), model, preset, imatrix)
            path.write_text(f"{model.stat().st_size} {kl_divergence(name, model, text, options)}")

    kind = "imatrix" if imatrix else "plain"
    size, divergence = cached(f"{name}-{preset}-{kind}-{text}.txt", measure).read_text().split()
    return int(size), float(divergence)
