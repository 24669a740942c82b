"""What calibration takes: time and memory beside stock llama.cpp's, and as models grow."""

import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import llama_cpp
from generated import write_llama_gguf

from bench.language_support import (
    CALIBRATION_TOKENS,
    LARGE,
    SMALL,
    TEXTS,
    calibration_flags,
    float_model,
    imatrix_cost,
    judge,
    our_result,
    scratch_model,
    stock_imatrix,
    stock_result,
)
from bench.support import (
    BITLATHE,
    ROOT,
    Cost,
    Options,
    call,
    cost_of,
    print_table,
    remembered,
    this_build,
)

SHORT = ("--tokens", 2048)
NARROW = {"width": 256, "hidden": 2048}
MANY_EXPERTS = {"width": 512, "hidden": 512, "heads": 8, "experts": 16, "layers": 32}
# For each row, the generated model and the flags. The first limit would hold five layers' Hessians.
SCALES: dict[str, tuple[dict[str, Any], tuple[object, ...]]] = {
    "4 layers": (NARROW | {"layers": 4}, (*SHORT, "--size", "4bpw", "--max-memory", "150MB")),
    "40 layers": (NARROW | {"layers": 40}, (*SHORT, "--size", "4bpw", "--max-memory", "150MB")),
    "experts": (MANY_EXPERTS, (*SHORT, "--max-memory", "200MB")),
    "256k tokens": ({"width": 256, "hidden": 512, "vocabulary": 256_000}, SHORT),
}
# The shapes and depths of Llama 3 8B, Qwen3-30B-A3B (but for its wider queries) and Llama 3 70B.
LAYERS: dict[str, tuple[dict[str, Any], int]] = {
    "8B": ({"width": 4096, "hidden": 14336, "heads": 32, "kv_heads": 8}, 32),
    "30B-A3B": (
        {"width": 2048, "hidden": 768, "heads": 16, "kv_heads": 4, "experts": 128}
        | {"settings": {"expert_used_count": 8}},
        48,
    ),
    "70B": ({"width": 8192, "hidden": 28672, "heads": 64, "kv_heads": 8}, 80),
}


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f}"


def rival_row(name: str, options: Options) -> list[str]:
    imatrix = imatrix_cost(name, options)
    stock = imatrix.seconds
    stock += stock_result(name, "q4_k_m", stock_imatrix(name, options), options).seconds
    ours = our_result(name, calibration_flags(options) | {"smooth": True}, "q4_k_m", options)
    times = [f"{stock:.0f}", f"{ours.seconds:.0f} ({ours.seconds / stock:.2f}x)"]
    return [name, *times, megabytes(imatrix.peak_bytes), megabytes(ours.peak_bytes)]


def generated_cost(
    name: str, shape: dict[str, Any], flags: tuple[object, ...], options: Options
) -> tuple[int, Cost]:
    """The size of the model, and what calibrating it takes."""

    def measure() -> tuple[int, Cost]:
        with scratch_model() as output:
            model = write_llama_gguf(output.with_name("generated.gguf"), **shape)
            os.sync()
            text = ("--calibration", options.data_file("text/calibration.txt"))
            cost = cost_of(BITLATHE, "quantize", model, "-o", output, *text, *flags)
            return model.stat().st_size, cost

    size, cost = remembered(f"generated-{name}-{this_build()}", measure)
    return size, Cost(*cost)


def scale_row(name: str, options: Options) -> list[object]:
    shape, flags = SCALES[name]
    size, cost = generated_cost(name, shape, flags, options)
    notice = re.findall(r"about (.+?) of memory", cost.printed)[0]
    limit = flags[-1] if "--max-memory" in flags else ""
    return [name, megabytes(size), limit, notice, megabytes(cost.peak_bytes), f"{cost.seconds:.1f}"]


def layer_row(name: str, options: Options) -> list[object]:
    shape, depth = LAYERS[name]
    _, cost = generated_cost(name, shape | {"layers": 1}, ("--tokens", CALIBRATION_TOKENS), options)
    hours = f"{depth * cost.seconds / 3600:.1f}"
    return [name, f"{cost.seconds:.0f}", megabytes(cost.peak_bytes), depth, hours]


def place_rows(options: Options) -> Iterator[list[str]]:
    model, text, tokens = float_model(SMALL), options.data_file("text/calibration.txt"), 4096

    def measure(place: str) -> dict[str, float]:
        with scratch_model() as output:
            command = (BITLATHE, "quantize", model, "-o", output, "--calibration", text)
            if place == "Ray":
                path = f"PYTHONPATH={os.environ['PYTHONPATH']}:{ROOT / 'examples'}"
                script = ROOT / "tests" / "ray_cluster.py"
                call("env", path, sys.executable, script, model, output, text, tokens)
            elif place == "RPC device":
                with llama_cpp.remote_device() as device:
                    call(*command, "--tokens", tokens, "--device", device)
            else:
                call(*command, "--tokens", tokens, "--device", "cpu")
            return judge(SMALL, output, options)

    for place in ("CPU", "RPC device", "Ray"):
        if options.wants(f"place {place}"):
            found = remembered(f"place-{place}-{this_build()}", partial(measure, place))
            yield [place, *(f"{found[text]:.4f}" for text in TEXTS)]


def run(options: Options) -> None:
    print_table(
        ["q4_k_m", "stock s", "bitlathe s", "llama-imatrix MB", "bitlathe MB"],
        (rival_row(name, options) for name in (LARGE, SMALL) if options.wants(f"time {name}")),
    )
    print_table(
        ["generated", "model MB", "limit", "notice", "peak MB", "s"],
        (scale_row(name, options) for name in SCALES if options.wants(f"scale {name}")),
    )
    print_table([SMALL, *(f"KL, {text}" for text in TEXTS)], place_rows(options))
    print_table(
        ["one layer of", "s", "peak MB", "layers", "estimate, hours"],
        (layer_row(name, options) for name in LAYERS if options.wants(f"layer {name}")),
    )
