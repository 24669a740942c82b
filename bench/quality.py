"""KL divergence of our presets over llama-quantize's, without and with an imatrix."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.language_support import (
    JUDGED_MODELS,
    Comparison,
    float_model,
    imatrix_flags,
    judge,
    print_comparisons,
    scratch_model,
    stock_imatrix,
    stock_result,
)
from bench.support import BITLATHE, THREADS, Options, call

PRESETS = ("q2_k", "q3_k_m", "q4_0", "iq4_xs", "q4_k_m", "q5_k_m")


def compare(name: str, preset: str, kind: str, options: Options) -> Comparison:
    imatrix = stock_imatrix(name, options) if kind == "imatrix" else None
    stock = stock_result(name, preset, imatrix, "evaluation", options)
    with scratch_model() as model:
        flags = ("--scheme", preset, *imatrix_flags(imatrix))
        call(BITLATHE, "quantize", float_model(name), "-o", model, *flags)
        return Comparison(f"{name} {preset}", stock, judge(name, model, "evaluation", options))


def run(options: Options) -> None:
    for kind in ("plain", "imatrix"):
        jobs = [
            partial(compare, name, preset, kind, options)
            for name in JUDGED_MODELS
            for preset in PRESETS
            if options.wants(f"{kind} {name} {preset}")
        ]
        with ThreadPoolExecutor(THREADS) as pool:
            print_comparisons(kind, pool.map(lambda job: job(), jobs))
