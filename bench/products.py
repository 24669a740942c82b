"""int8 products beside ONNX Runtime's MatMulInteger, and 4-bit matrix-vector ones beside ggml."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import bitlathe
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from bench.support import BUILD, THREADS, Options, best_seconds, call, print_table

SHAPES = [(4096, 4096), (768, 3072)]
ROWS = [1, 16, 128, 1024]


def mat_mul_integer(codes: Any, threads: int) -> Callable[[Any], Any]:
    """uint8 by constant int8, which it packs once: its fastest form."""
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b", "zero"], ["y"])],
        "product",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [None, codes.shape[0]])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(codes, "b"), numpy_helper.from_array(np.uint8(128), "zero")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 13)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda a: session.run(None, {"a": a})[0]


def timed(work: Callable[[], object]) -> float:
    # The threads of the last call spin for a while.
    time.sleep(0.08)
    return best_seconds(work, max(2, min(2000, int(0.1 / best_seconds(work, 1)))))


def int8_rows(threads: int) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    bitlathe.set_num_threads(threads)
    ratios: list[tuple[float, float]] = []
    for inputs, outputs in SHAPES:
        weights = bitlathe.quantize(
            random.standard_normal((inputs, outputs), "f"), "int8,channel:1"
        )
        for rows in ROWS:
            floats = random.standard_normal((rows, inputs), "f")
            left = bitlathe.quantize(floats, "int8")
            unsigned = left.codes.view(np.uint8) ^ 128
            rival = mat_mul_integer(weights.codes, threads)
            # In integers, so that no BLAS threads are left spinning.
            exact = left.codes[:4].astype(int) @ weights.codes[:, :512].astype(int)
            wrong = np.mean(rival(unsigned)[:4, :512] != exact)
            calls = [
                partial(rival, unsigned),
                partial(bitlathe.matmul, left, weights),
                partial(bitlathe.matmul, floats, weights, activations="int7"),
            ]
            theirs, *ours = np.min([[timed(each) for each in calls] for _ in range(2)], axis=0)
            ratios.append((theirs / ours[0], theirs / ours[1]))
            operations = 2e-9 * rows * inputs * outputs
            yield [
                f"{rows} x {inputs} x {outputs}",
                f"{operations / theirs:.0f}",
                f"{wrong:.0%}",
                *(f"{operations / each:.0f} ({theirs / each:.2f}x)" for each in ours),
            ]
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    yield ["geometric mean", "", "", *(f"{mean:.2f}x" for mean in means)]


def int4_row(inputs: int, outputs: int, threads: int) -> list[str]:
    result = call(BUILD / "bench_products", threads, outputs, inputs)
    ours, *theirs = (1e6 * float(word) for word in result.stdout.split())
    cells = ["not in this build" if np.isnan(each) else f"{each:.0f}" for each in theirs]
    return [
        f"{inputs} x {outputs}",
        str(threads),
        *cells,
        f"{ours:.0f} ({np.nanmin(theirs) / ours:.2f}x)",
    ]


def run(options: Options) -> None:
    counts = sorted({1, THREADS})
    for threads in counts:
        if options.wants(f"int8 on {threads}"):
            header = [f"GOP/s, {threads} threads", "MatMulInteger", "its sums that saturated"]
            print_table([*header, "int8 by int8", "floats by int8"], int8_rows(threads))
    if options.wants("int4"):
        print_table(
            ["microseconds", "threads", "ggml Q4_0", "ggml Q4_0 repacked", "int4, group 32"],
            (int4_row(*shape, threads) for shape in SHAPES for threads in counts),
        )
