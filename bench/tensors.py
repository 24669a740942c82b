"""The tensor library beside ONNX Runtime, PyTorch and plain loops that move the same bytes."""

import json
import math
import re
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.ao.quantization.observer import HistogramObserver

from bench.support import (
    BITLATHE,
    BUILD,
    THREADS,
    Options,
    best_seconds,
    call,
    peak_bytes,
    print_table,
)

SHAPES = {"256 kB": (64, 1024), "128 MB": (8192, 4096)}
TORCH_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}

Work = Callable[[], object]
# Prepares a rival's ways of doing one job on a tensor. The fastest counts.
Rival = Callable[[Any], list[Work]]


@dataclass(frozen=True)
class Row:
    label: str
    ours: str
    rival_name: str = ""
    rival: Rival | None = None
    # Another operation of bench_tensors to compare with.
    baseline: str = ""


def room(like: Any, dtype: Any) -> Any:
    """From NumPy, which asks for huge pages as our own tensors do."""
    memory = torch.from_numpy(np.ones(like.numel() * dtype.itemsize, np.uint8))
    return memory.view(dtype).view(like.shape)


def quantize_linear(x: Any) -> list[Work]:
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT8, x.shape)],
        [
            numpy_helper.from_array(np.array(0.04, np.float32), "scale"),
            numpy_helper.from_array(np.array(0, np.int8), "zero"),
        ],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    out = onnxruntime.OrtValue.ortvalue_from_numpy(room(x, torch.int8).numpy())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x.numpy())
    binding.bind_ortvalue_output("y", out)
    return [lambda: (session.run_with_iobinding(binding), out)]


def per_channel(x: Any) -> list[Work]:
    scales, zeros = torch.full((len(x),), 0.04, dtype=torch.float64), torch.zeros(len(x)).long()
    return [lambda: torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8)]


def dequantize(x: Any) -> list[Work]:
    quantized = torch.quantize_per_tensor(x, 0.04, 0, torch.qint8)
    codes, out = quantized.int_repr(), room(x, torch.float32)
    return [quantized.dequantize, lambda: out.copy_(codes).mul_(0.04)]


def convert(source: Any, target: Any) -> Rival:
    def prepare(x: Any) -> list[Work]:
        before, after = room(x, source).copy_(x), room(x, target)
        return [lambda: after.copy_(before)]

    return prepare


def observe(x: Any) -> list[Work]:
    observer = HistogramObserver()
    return [lambda: observer(x)]


def rows() -> Iterator[Row]:
    yield Row("int8, given scale", "given int8", "ONNX Runtime", quantize_linear)
    yield Row("int8, given scales per row", "allocating int8,channel", "PyTorch", per_channel)
    yield Row("int8, finding row ranges", "chosen int8,channel", baseline="given int8")
    yield Row("uint8, finding row ranges", "chosen uint8,channel", baseline="given int8")
    yield Row("dequantize int8", "dequantize int8", "PyTorch", dequantize, "plain from 1")
    for name, dtype in TORCH_TYPES.items():
        narrow, widen = convert(torch.float32, dtype), convert(dtype, torch.float32)
        size = dtype.itemsize
        yield Row(f"f32 to {name}", f"narrow {name}", "PyTorch", narrow, f"plain to {size}")
        yield Row(f"{name} to f32", f"widen {name}", "PyTorch", widen, f"plain from {size}")
    yield Row("CalibrationData::update", "update", "PyTorch", observe)
    for name in ("int8,channel:1", "int4,group:32", "fp8_e4m3,channel", "mxfp4", "nvfp4", "nf4"):
        yield Row(f"quantize `{name}`", f"chosen {name}")
        yield Row(f"dequantize `{name}`", f"dequantize {name}")
    yield Row("measure_error of int8", "measure")


def our_seconds(names: set[str], shape: tuple[int, int], threads: int) -> dict[str, float]:
    pattern = "|".join(re.escape(name).replace("\\ ", " ") for name in sorted(names))
    flags = [
        f"--benchmark_filter=^({pattern})/",
        "--benchmark_min_time=0.02s",
        "--benchmark_repetitions=7",
        "--benchmark_enable_random_interleaving",
        "--benchmark_format=json",
    ]
    runs = json.loads(call(BUILD / "bench_tensors", *shape, threads, *flags).stdout)["benchmarks"]
    best = dict.fromkeys(names, math.inf)
    for result in runs:
        if result["run_type"] == "iteration":
            name = result["name"].split("/")[0]
            best[name] = min(best[name], result["real_time"] * 1e-9)
    return best


def rival_seconds(rival: Rival, x: Any) -> float:
    """Less the time of the same call on one value, which is Python's and the framework's."""

    def seconds(work: Work) -> float:
        count = math.ceil(0.02 / best_seconds(work, 1))
        return min(timeit.repeat(work, number=count, repeat=3 if count == 1 else 7)) / count

    pairs = zip(rival(x), rival(x[:1, :1].clone()), strict=True)
    return min(seconds(whole) - seconds(tiny) for whole, tiny in pairs)


def measure(wanted: list[Row], shape: tuple[int, int], threads: int) -> Iterator[list[str]]:
    names = {name for row in wanted for name in (row.ours, row.baseline) if name}
    ours = our_seconds(names, shape, threads)
    torch.set_num_threads(threads)
    x = torch.from_numpy(np.random.default_rng(1).standard_normal(shape, np.float32))

    def compared(name: str, seconds: float, row: Row) -> list[str]:
        return [f"{name} {x.numel() / seconds / 1e9:.3g}", f"{seconds / ours[row.ours]:.2f}"]

    for row in wanted:
        cells = [row.label, f"{x.numel() / ours[row.ours] / 1e9:.3g}"]
        cells += (
            compared(row.rival_name, rival_seconds(row.rival, x), row) if row.rival else ["", ""]
        )
        kind = "plain loop" if row.baseline.startswith("plain") else "given scale"
        yield cells + (compared(kind, ours[row.baseline], row) if row.baseline else ["", ""])


def command_rows(options: Options) -> Iterator[list[str]]:
    """Whole commands on a file of one f16 matrix, from and to the page cache."""
    for gigabytes in (0.5, 5):
        if not options.wants(f"commands on {gigabytes} GB"):
            continue
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            source, output = Path(folder, "in.npy"), Path(folder, "out.safetensors")
            block = np.random.default_rng(1).standard_normal((1000, 5000)).astype(np.float16)
            shape = (round(gigabytes * 100) * len(block), block.shape[1])
            matrix = np.lib.format.open_memmap(source, "w+", np.float16, shape)
            matrix.reshape(-1, *block.shape)[:] = block
            matrix.flush()
            del matrix
            commands: dict[str, list[object]] = {
                f"quantize --scheme {scheme}": [
                    "quantize",
                    source,
                    "-o",
                    output,
                    "--scheme",
                    scheme,
                ]
                for scheme in ("int8", "nvfp4")
            }
            commands |= {"compare": ["compare", source, output], "calibrate": ["calibrate", source]}
            for label, words in commands.items():
                start = time.perf_counter()
                peak = peak_bytes(BITLATHE, *words)
                yield [
                    f"`{label}`",
                    f"{gigabytes}",
                    f"{time.perf_counter() - start:.2f}",
                    f"{peak / 1e6:.0f}",
                ]


def run(options: Options) -> None:
    warnings.simplefilter("ignore")  # PyTorch's quantized tensors are deprecated.
    for size, shape in SHAPES.items():
        for threads in sorted({1, THREADS}):
            title = f"{size}, threads: {threads}"
            if wanted := [row for row in rows() if options.wants(f"{title}, {row.label}")]:
                header = [title, "G values/s", "rival", "ratio", "baseline", "ratio"]
                print_table(header, measure(wanted, shape, threads))
    print_table(["command", "GB", "s", "peak MB"], command_rows(options))
