"""Eight presets in one run, beside eight runs and beside llama-quantize, on a few real layers."""

from pathlib import Path

from bench.language_support import (
    CALIBRATION_TOKENS,
    LARGE,
    float_model,
    scratch_model,
    stock_quantize,
)
from bench.support import (
    BITLATHE,
    THREADS,
    Options,
    best_seconds,
    cached,
    call,
    print_table,
    remembered,
    this_build,
)

PRESETS = ("iq2_m", "iq3_xxs", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m", "q6_k", "q8_0")
KEPT_LAYERS, LAYERS = 4, 24


def first_layers() -> Path:
    dropped = ",".join(map(str, range(KEPT_LAYERS, LAYERS)))
    words = (BITLATHE, "llama-quantize", "--prune-layers", dropped)
    return cached("first-layers.gguf", lambda path: call(*words, float_model(LARGE), path, "COPY"))


def our_seconds(presets: tuple[str, ...], flag: str, file: Path) -> float:
    def measure() -> float:
        with scratch_model() as output:
            words = [BITLATHE, "quantize", first_layers(), "-o", output.with_name("{scheme}.gguf")]
            flags = [f"--{flag}={file}", f"--threads={THREADS}"]
            flags += [f"--scheme={preset}" for preset in presets]
            return best_seconds(lambda: call(*words, *flags), 1)

    return float(remembered(f"ladder-{flag}-{'-'.join(presets)}-{this_build()}", measure))


def stock_seconds(preset: str, imatrix: Path) -> float:
    def measure() -> float:
        with scratch_model() as output:
            return best_seconds(lambda: stock_quantize(first_layers(), output, preset, imatrix), 1)

    return float(remembered(f"ladder-stock-{preset}", measure))


def row(name: str, rival: float, ours: float) -> list[str]:
    return [name, f"{rival:.0f}", f"{ours:.1f}", f"{ours / rival:.3f}x"]


def run(options: Options) -> None:
    text = options.data_file("text/calibration.txt")
    rows = []
    if options.wants("imatrix"):
        words = (BITLATHE, "calibrate", first_layers(), "--data", text)
        tokens = f"--tokens={CALIBRATION_TOKENS}"
        imatrix = cached("first-layers-imatrix.gguf", lambda path: call(*words, tokens, "-o", path))
        stock = sum(stock_seconds(preset, imatrix) for preset in PRESETS)
        ours = our_seconds(PRESETS, "imatrix", imatrix)
        rows.append(row("with an imatrix, beside llama-quantize", stock, ours))
    if options.wants("calibrated"):
        apart = sum(our_seconds((preset,), "calibration", text) for preset in PRESETS)
        ours = our_seconds(PRESETS, "calibration", text)
        rows.append(row("calibrated, beside eight runs of ours", apart, ours))
    print_table(["eight presets", "rival s", "ladder s", "share of the time"], rows)
