"""How the time of the search for `max_error` grows with the model."""

import tempfile
import time
from pathlib import Path

import bitlathe
import numpy as np
import torch
from onnx_models import Builder, value

from bench.support import BITLATHE, Options, call, print_table

WIDTH = 64


def row(layers: int, folder: Path) -> list[str]:
    """Every layer does equal harm, and half must stay in float: the search's worst case."""
    builder, name = Builder(), "x"
    model = torch.nn.Sequential()
    for _ in range(layers):
        weights = np.linalg.qr(builder.normal(WIDTH, WIDTH))[0]
        name = builder.Gemm(name, weights)
        model.append(torch.nn.Linear(WIDTH, WIDTH, bias=False))
        model[-1].weight.data = torch.tensor(weights.T.copy())
    ends = [value("x", ["n", WIDTH])], [value(name, ["n", WIDTH])]
    source, samples = builder.save(folder / "in.onnx", *ends), builder.normal(32, WIDTH)
    np.save(folder / "x.npy", samples)
    limit = 0.007 * layers**0.5

    start = time.perf_counter()
    flags = ["--validation", folder / "x.npy", "--max-error", limit]
    call(BITLATHE, "quantize", source, "-o", folder / "out.onnx", *flags)
    middle = time.perf_counter()
    bitlathe.quantize(model, calibration=samples, max_error=limit, activations="int7")
    return [str(layers), f"{middle - start:.1f}", f"{time.perf_counter() - middle:.1f}"]


def run(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = (row(it, Path(folder)) for it in (100, 300, 1000) if options.wants(str(it)))
        print_table(["layers", "ONNX, s", "PyTorch, s"], rows)
