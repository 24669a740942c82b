"""The whole `quantize` command: its time beside llama-quantize's, and its peak memory."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

from bench.language_support import float_model, stock_quantize
from bench.support import (
    BITLATHE,
    CACHE,
    THREADS,
    Options,
    best_seconds,
    call,
    peak_bytes,
    print_table,
)

OUTPUT = CACHE / "command.gguf"


def quantize_command(model: Path) -> list[object]:
    return [BITLATHE, "quantize", model, "-o", OUTPUT, "--scheme", "q4_k_m", "--threads", THREADS]


def fresh_seconds(command: Callable[[], object], repeats: int) -> float:
    """Neither side pays for freeing the last run's output."""
    times = []
    for _ in range(repeats):
        OUTPUT.unlink(missing_ok=True)
        times.append(best_seconds(command, 1))
    return min(times)


def speed_row(name: str) -> list[str]:
    model = float_model(name)
    ours = fresh_seconds(lambda: call(*quantize_command(model)), 5)
    stock = fresh_seconds(lambda: stock_quantize(model, OUTPUT, "q4_k_m", None), 2)
    return [name, f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.1f}x"]


def write_generated_model(path: Path, gigabytes: float) -> None:
    """Layers of one random f16 matrix of 100 MB."""
    matrix = (0.02 * np.random.default_rng(0).standard_normal((12288, 4096), "f4")).astype("f2")
    layers = round(gigabytes * 1e9 / matrix.nbytes)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    for layer in range(layers):
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def memory_row(name: str, model: Path) -> list[str]:
    seconds = fresh_seconds(lambda: call(*quantize_command(model)), 2)
    peak = peak_bytes(*quantize_command(model))
    size = model.stat().st_size / 1e9
    return [name, f"{size:.2f}", f"{peak / 1e6:.0f}", f"{seconds:.2f}", f"{seconds / size:.2f}"]


def memory_rows(options: Options) -> Iterator[list[str]]:
    if options.wants("memory GPT-2-medium"):
        yield memory_row("GPT-2-medium", float_model("GPT-2-medium"))
    generated = CACHE / "generated.gguf"
    for gigabytes in (0.5, 5):
        if options.wants(f"memory generated {gigabytes}"):
            write_generated_model(generated, gigabytes)
            os.sync()
            yield memory_row("generated", generated)
            generated.unlink()


def run(options: Options) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    names = [name for name in ("GPT-2-medium", "SmolLM2-360M") if options.wants(f"speed {name}")]
    print_table(["q4_k_m", "llama-quantize s", "bitlathe s", "faster"], map(speed_row, names))
    print_table(["model", "GB", "peak MB", "s", "s per GB"], memory_rows(options))
    OUTPUT.unlink(missing_ok=True)
