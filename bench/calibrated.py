"""Calibrated presets, sizes and the model's own text, beside llama-quantize with an imatrix."""

from bench.chart_support import write_chart
from bench.language_support import (
    LARGE,
    SMALL,
    Comparison,
    calibration_flags,
    our_result,
    print_comparisons,
    stock_imatrix,
    stock_result,
)
from bench.support import CACHE, Options

# For each way of running, the presets that it is held against.
KINDS: dict[str, dict[str, tuple[str, ...]]] = {
    "preset": {
        LARGE: ("q4_k_m",),
        SMALL: ("q3_k_m", "iq3_s", "iq4_xs", "q4_k_m"),
        "GPT-2": ("q4_k_m",),
    },
    "size": {SMALL: ("iq3_s", "iq4_xs", "q4_k_m")},
    "auto": {SMALL: ("q3_k_m",)},
}


def compare(kind: str, name: str, preset: str, options: Options) -> Comparison:
    stock = stock_result(name, preset, stock_imatrix(name, options), options)
    flags = calibration_flags(options) | ({"calibration": "auto"} if kind == "auto" else {})
    flags |= {"size": stock.size} if kind == "size" else {"scheme": preset}
    return Comparison(name, preset, stock, our_result(name, flags, options))


def run(options: Options) -> None:
    for kind, models in KINDS.items():
        rows = ((kind, name, preset) for name, presets in models.items() for preset in presets)
        wanted = (row for row in rows if options.wants(" ".join(row)))
        print_comparisons(kind, (compare(*row, options) for row in wanted))

    charted = [
        (kind, SMALL, preset) for kind in ("preset", "size") for preset in KINDS[kind][SMALL]
    ]
    if all(options.wants(" ".join(row)) for row in charted):
        presets, sizes = (
            [compare(*row, options) for row in charted if row[0] == kind]
            for kind in ("preset", "size")
        )
        write_chart(presets, sizes, CACHE / "divergence.svg")
        print(f"The chart is in {CACHE / 'divergence.svg'}")
