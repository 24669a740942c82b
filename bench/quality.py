"""KL divergence of our presets over llama-quantize's: plain, with an imatrix, and smoothed too."""

from bench.language_support import (
    LARGE,
    SMALL,
    Comparison,
    our_result,
    print_comparisons,
    stock_imatrix,
    stock_result,
)
from bench.support import Options

PRESETS: dict[str, tuple[str, ...]] = {
    LARGE: ("q4_k_m",),
    SMALL: ("q2_k", "q3_k_m", "q4_0", "iq4_xs", "q4_k_m", "q5_k_m"),
    "GPT-2": ("q2_k", "q4_k_m"),
}
GRIDS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_m", "iq3_xxs", "iq3_s")
LARGE_GRIDS = ("iq1_m", "iq2_xxs", "iq2_m", "iq3_s")
KINDS: dict[str, dict[str, tuple[str, ...]]] = {
    "plain": PRESETS,
    "imatrix": PRESETS
    | {LARGE: (*LARGE_GRIDS, *PRESETS[LARGE]), "GPT-2": (*GRIDS, *PRESETS["GPT-2"])},
    "smooth": {LARGE: ("q4_k_m", "q6_k")},
}


def compare(kind: str, name: str, preset: str, options: Options) -> Comparison:
    imatrix = stock_imatrix(name, options) if kind != "plain" else None
    stock = stock_result(name, preset, imatrix, options)
    flags: dict[str, object] = {}
    if imatrix:
        flags["imatrix"] = imatrix
    if kind == "smooth":
        flags["smooth"] = True
    return Comparison(name, preset, stock, our_result(name, flags, preset, options))


def run(options: Options) -> None:
    for kind, models in KINDS.items():
        rows = ((kind, name, preset) for name, presets in models.items() for preset in presets)
        wanted = (row for row in rows if options.wants(" ".join(row)))
        print_comparisons(kind, (compare(*row, options) for row in wanted))
