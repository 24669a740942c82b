"""Calibrated presets, sizes and the model's own text, beside llama-quantize with an imatrix."""

from bench.chart_support import write_chart
from bench.language_support import (
    LARGE,
    SMALL,
    Comparison,
    Recipe,
    calibration_flags,
    our_results,
    print_comparisons,
    stock_imatrix,
    stock_result,
)
from bench.support import CACHE, Options

# For each way of running, the presets that it is held against, or whose sizes it is given. Each
# word of a kind adds a flag, and a model's rows of one kind come from one run.
KINDS: dict[str, dict[str, tuple[str, ...]]] = {
    "default": {
        LARGE: ("iq1_m", "iq2_xxs", "iq2_m", "q4_k_m"),
        SMALL: ("q3_k_m", "q4_k_m", "size q4_k_m"),
        "GPT-2": ("q4_k_m",),
    },
    "high": {SMALL: ("q4_k_m",)},
    "auto": {SMALL: ("q4_k_m",)},
    "smooth": {LARGE: ("iq3_s", "q4_k_m", "q6_k", "size q3_k_m", "size q4_k_m")},
    "smooth high": {LARGE: ("q4_k_m",)},
}
FLAGS: dict[str, dict[str, object]] = {
    "auto": {"calibration": "auto"},
    "smooth": {"smooth": True},
    "high": {"effort": "high"},
}
# As careful publishers write them, at the size of a preset on the large model: a smaller base, and
# more bits for the embedding, attention's values and the down projections.
RECIPES = {
    "q3_k_m": Recipe("iq3_s", {"token_embd": "q6_k", "attn_v": "q6_k", "ffn_down": "iq4_xs"}),
    "q4_k_m": Recipe("iq4_xs", {"token_embd": "q8_0", "attn_v": "q6_k", "ffn_down": "q5_k"}),
}


def compare(kind: str, name: str, rows: list[str], options: Options) -> list[Comparison]:
    if not rows:
        return []
    imatrix = stock_imatrix(name, options)
    stock = {row: stock_result(name, row.split()[-1], imatrix, options) for row in rows}
    flags = calibration_flags(options)
    for word in kind.split():
        flags |= FLAGS.get(word, {})
    rungs = [stock[row].size if row.startswith("size") else row for row in rows]
    ours = our_results(name, flags, rungs, options)
    return [Comparison(name, row, stock[row], own) for row, own in zip(rows, ours, strict=True)]


def with_recipe(row: Comparison, options: Options) -> Comparison:
    recipe = RECIPES[row.preset.split()[-1]]
    return row._replace(stock=stock_result(LARGE, recipe, stock_imatrix(LARGE, options), options))


def run(options: Options) -> None:
    found: dict[str, list[Comparison]] = {}
    for kind, models in KINDS.items():
        found[kind] = []
        for name, rows in models.items():
            wanted = [row for row in rows if options.wants(f"{kind} {name} {row}")]
            found[kind] += compare(kind, name, wanted, options)
        print_comparisons(kind, found[kind])
    charted = found["smooth"]
    sizes = [row for row in charted if row.preset.startswith("size")]
    presets = [row for row in charted if row not in sizes]
    recipes = [with_recipe(row, options) for row in sizes]
    print_comparisons("recipe", recipes)

    series = {
        "llama-quantize": list({row.preset.split()[-1]: row.stock for row in charted}.values()),
        "with --tensor-type": [row.stock for row in recipes],
        "bitlathe --smooth": [row.ours for row in presets],
        "with --size": [row.ours for row in sizes],
    }
    if all(len(results) > 1 for results in series.values()):
        write_chart(LARGE, series, CACHE / "divergence.svg")
        print(f"The chart is in {CACHE / 'divergence.svg'}")
