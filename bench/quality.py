"""KL divergence of our presets over llama-quantize's, without and with an imatrix."""

from collections.abc import Iterator
from statistics import geometric_mean

from bench.language_support import (
    JUDGED_MODELS,
    float_model,
    imatrix_flags,
    kl_divergence,
    stock_imatrix,
    stock_result,
)
from bench.support import BITLATHE, CACHE, Options, call, print_table

PRESETS = ("q2_k", "q3_k_m", "q4_0", "iq4_xs", "q4_k_m", "q5_k_m")


def rows(kind: str, options: Options) -> Iterator[list[str]]:
    output = CACHE / "quality.gguf"
    ratios = []
    for name in JUDGED_MODELS:
        for preset in PRESETS:
            if not options.wants(f"{kind} {name} {preset}"):
                continue
            imatrix = stock_imatrix(name, options) if kind == "imatrix" else None
            size, stock = stock_result(name, preset, imatrix, "evaluation", options)
            flags = ("--scheme", preset, *imatrix_flags(imatrix))
            call(BITLATHE, "quantize", float_model(name), "-o", output, *flags)
            ours = kl_divergence(name, output, "evaluation", options)
            ratios.append(ours / stock)
            sizes = [f"{size / 1e6:.2f}", f"{output.stat().st_size / 1e6:.2f}"]
            yield [name, preset, *sizes, f"{stock:.4f}", f"{ours:.4f}", f"{ratios[-1]:.2f}"]
    if ratios:
        yield ["geometric mean", *[""] * 5, f"{geometric_mean(ratios):.2f}"]


def run(options: Options) -> None:
    for kind in ("plain", "imatrix"):
        header = [kind, "preset", "stock MB", "our MB", "stock KL", "our KL", "ratio"]
        print_table(header, rows(kind, options))
