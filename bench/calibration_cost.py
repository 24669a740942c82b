"""What calibration takes: time beside stock llama.cpp's, and memory under a limit."""

import sys

from bench.language_support import (
    CALIBRATION_CHUNKS,
    CHUNK_TOKENS,
    JUDGED_MODELS,
    float_model,
    run_imatrix,
    scratch_model,
    stock_quantize,
)
from bench.support import BITLATHE, ROOT, Options, best_seconds, call, peak_bytes, print_table

LIMIT = 200_000_000
HIDDEN = 3072
LAYERS = 54


def time_row(name: str, options: Options) -> list[str]:
    model = float_model(name)
    text = options.data_file("text/calibration.txt")
    with scratch_model() as output:
        imatrix = output.with_name("imatrix.gguf")
        stock = best_seconds(lambda: run_imatrix(name, options, imatrix), 1)
        stock += best_seconds(lambda: stock_quantize(model, output, "q4_k_m", imatrix), 1)
        flags = ("--calibration", text, "--tokens", CALIBRATION_CHUNKS * CHUNK_TOKENS)
        ours = best_seconds(lambda: call(BITLATHE, "quantize", model, "-o", output, *flags), 1)
    return [name, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}"]


def memory_row(options: Options) -> list[str]:
    sys.path.append(str(ROOT / "tests"))
    from generated import write_llama_gguf

    text = options.data_file("text/calibration.txt")
    with scratch_model() as output:
        model = write_llama_gguf(
            output.with_name("wide.gguf"), width=64, hidden=HIDDEN, layers=LAYERS
        )
        flags = ("--calibration", text, "--tokens", 512, "--max-memory", LIMIT)
        peak = peak_bytes(BITLATHE, "quantize", model, "-o", output, *flags)
    return [f"{size / 1e6:.0f}" for size in (4 * HIDDEN**2 * LAYERS, LIMIT, peak)]


def run(options: Options) -> None:
    names = [name for name in JUDGED_MODELS if options.wants(f"time {name}")]
    print_table(
        ["q4_k_m", "stock s", "bitlathe s", "ratio"], (time_row(name, options) for name in names)
    )
    if options.wants("memory"):
        print_table(["covariances MB", "limit MB", "peak MB"], [memory_row(options)])
