"""Each encoder on one core, beside ggml_quantize_chunk, on a trained matrix and its imatrix."""

import json
from collections import defaultdict
from pathlib import Path

import gguf

from bench.language_support import float_model, stock_imatrix
from bench.support import BUILD, Options, cached, call, print_table

MODEL = "GPT-2"
TENSOR = "blk.5.ffn_up.weight"
ROWS = 512


def raw_floats(name: str, file: Path, tensor: str) -> Path:
    data = next(each.data for each in gguf.GGUFReader(file).tensors if each.name == tensor)
    return cached(name, data[:ROWS].astype("<f4").tofile)


def trained_matrix() -> Path:
    return raw_floats("weights.f32", float_model(MODEL), TENSOR)


def run(options: Options) -> None:
    weights = trained_matrix()
    importance = raw_floats("importance.f32", stock_imatrix(MODEL, options), f"{TENSOR}.in_sum2")
    flags = ["format=json", "min_time=0.03s", "repetitions=3", f"filter={options.only}"]
    result = call(
        BUILD / "bench_encoders", weights, importance, *(f"--benchmark_{f}" for f in flags)
    )

    # Millions of weights a second, in the best repetition.
    rates: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))
    for measured in json.loads(result.stdout)["benchmarks"]:
        if measured["run_type"] == "iteration":
            name, kind, encoder = measured["run_name"].split("/")
            rate = measured["items_per_second"] / 1e6
            rates[name][kind, encoder] = max(rates[name][kind, encoder], rate)

    def cell(row: dict[tuple[str, str], float], kind: str, encoder: str) -> str:
        rate = row[kind, encoder]
        if not rate:
            return ""
        return (
            f"{rate:.1f}" if encoder == "ggml" else f"{rate:.0f} ({rate / row[kind, 'ggml']:.1f}x)"
        )

    columns = list(next(iter(rates.values())))
    print_table(
        ["M weights/s", *(f"{encoder}, {kind}" for kind, encoder in columns)],
        ([name, *(cell(row, *column) for column in columns)] for name, row in rates.items()),
    )
