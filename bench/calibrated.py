"""Calibrated presets, sizes and the model's own text, beside llama-quantize with an imatrix."""

from bench.chart_support import write_chart
from bench.language_support import (
    LARGE,
    SMALL,
    Comparison,
    Recipe,
    calibration_flags,
    imatrix_cost,
    our_result,
    print_comparisons,
    stock_imatrix,
    stock_result,
)
from bench.support import CACHE, Options

# For each way of running, the presets that it is held against. Each word of a kind adds a flag.
KINDS: dict[str, dict[str, tuple[str, ...]]] = {
    "preset": {LARGE: ("q4_k_m",), SMALL: ("q3_k_m", "q4_k_m"), "GPT-2": ("q4_k_m",)},
    "preset high": {SMALL: ("q4_k_m",)},
    "preset auto": {SMALL: ("q4_k_m",)},
    "preset smooth": {LARGE: ("iq3_s", "q4_k_m", "q6_k")},
    "preset smooth high": {LARGE: ("q4_k_m",)},
    "size": {SMALL: ("q4_k_m",)},
    "size smooth": {LARGE: ("q3_k_m", "q4_k_m")},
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


def compare(kind: str, name: str, preset: str, options: Options) -> Comparison:
    stock = stock_result(name, preset, stock_imatrix(name, options), options)
    flags = calibration_flags(options)
    for word in kind.split():
        flags |= FLAGS.get(word, {})
    flags |= {"size": stock.size} if "size" in kind else {"scheme": preset}
    stock = stock._replace(seconds=stock.seconds + imatrix_cost(name, options).seconds)
    return Comparison(name, preset, stock, our_result(name, flags, options))


def compare_with_recipe(preset: str, options: Options) -> Comparison:
    rival = stock_result(LARGE, RECIPES[preset], stock_imatrix(LARGE, options), options)
    rival = rival._replace(seconds=rival.seconds + imatrix_cost(LARGE, options).seconds)
    return compare("size smooth", LARGE, preset, options)._replace(stock=rival)


def run(options: Options) -> None:
    large: dict[str, list[Comparison]] = {}
    for kind, models in KINDS.items():
        rows = ((kind, name, preset) for name, presets in models.items() for preset in presets)
        found = [compare(*row, options) for row in rows if options.wants(" ".join(row))]
        print_comparisons(kind, found)
        large[kind] = [row for row in found if row.model == LARGE]
    wanted = (preset for preset in RECIPES if options.wants(f"recipe {LARGE} {preset}"))
    recipes = [compare_with_recipe(preset, options) for preset in wanted]
    print_comparisons("recipe", recipes)

    presets, sizes = large["preset smooth"], large["size smooth"]
    series = {
        "llama-quantize": list({row.preset: row.stock for row in presets + sizes}.values()),
        "with --tensor-type": [row.stock for row in recipes],
        "bitlathe --smooth": [row.ours for row in presets],
        "with --size": [row.ours for row in sizes],
    }
    if all(len(results) > 1 for results in series.values()):
        write_chart(LARGE, series, CACHE / "divergence.svg")
        print(f"The chart is in {CACHE / 'divergence.svg'}")
