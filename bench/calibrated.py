"""Calibrated presets, sizes and the model's own text, beside llama-quantize with an imatrix."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.chart_support import write_chart
from bench.language_support import (
    CALIBRATION_CHUNKS,
    CHUNK_TOKENS,
    JUDGED_MODELS,
    Comparison,
    float_model,
    judge,
    print_comparisons,
    scratch_model,
    stock_imatrix,
    stock_result,
)
from bench.support import BITLATHE, CACHE, THREADS, Options, call

TEXTS = ("evaluation", "novel")
# For each way of running, the presets that it is held against.
KINDS = {
    "preset": ("q2_k", "q3_k_m", "iq3_s", "iq4_xs", "q4_k_m"),
    "size": ("iq3_s", "iq4_xs", "q4_k_m"),
    "auto": ("q3_k_m",),
}


def compare(kind: str, name: str, preset: str, options: Options) -> list[Comparison]:
    imatrix = stock_imatrix(name, options)
    stock = {text: stock_result(name, preset, imatrix, text, options) for text in TEXTS}
    source: Path | str = "auto" if kind == "auto" else options.data_file("text/calibration.txt")
    flags = ("--calibration", source, "--tokens", CALIBRATION_CHUNKS * CHUNK_TOKENS, "--threads", 1)
    goal = ("--size", stock[TEXTS[0]].size) if kind == "size" else ("--scheme", preset)
    with scratch_model() as model:
        call(BITLATHE, "quantize", float_model(name), "-o", model, *goal, *flags)
        return [
            Comparison(f"{name} {preset}", stock[text], judge(name, model, text, options))
            for text in TEXTS
        ]


def run(options: Options) -> None:
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = {
            (kind, name, preset): pool.submit(compare, kind, name, preset, options)
            for kind, presets in KINDS.items()
            for name in JUDGED_MODELS
            for preset in presets
            if options.wants(f"{kind} {name} {preset}")
        }
        for kind in KINDS:
            for i, text in enumerate(TEXTS):
                rows = (job.result()[i] for key, job in jobs.items() if key[0] == kind)
                print_comparisons(f"{kind}, {text}.txt", rows)

    if not options.only:
        results = {key: job.result()[0] for key, job in jobs.items()}
        write_chart(results, CACHE / "divergence.svg")
        print(f"The chart is in {CACHE / 'divergence.svg'}")
