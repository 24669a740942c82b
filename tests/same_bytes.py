"""same_bytes.py COMMAND...: a build for another CPU writes the files that this machine's writes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from generated import importance_for, write_imatrix, write_llama_gguf

NATIVE = [Path(__file__).resolve().parent.parent / "build/release/bitlathe"]


def differs(folder, *arguments, output):
    written = []
    for command in (sys.argv[1:], NATIVE):
        words = [*command, *arguments, "-o", folder / output, "--json"]
        subprocess.run(words, check=True, capture_output=True)
        written.append((folder / output).read_bytes())
    print(
        "same     " if written[0] == written[1] else "DIFFERENT", *(Path(a).name for a in arguments)
    )
    return written[0] != written[1]


def make_hard(arrays):
    """Heavy tails, and rows that are zero, constant, subnormal or large."""
    for array in (array for array in arrays.values() if array.ndim == 2):
        array *= np.random.default_rng(1).lognormal(0, 0.5, array.shape)
        array[:5] *= np.float32([[0], [1e-40], [1e-20], [1e-6], [300]])
        array[5] = -0.37


def runs(folder):
    model = write_llama_gguf(folder / "f32.gguf", layers=1, hidden=256, dtype="f32", edit=make_hard)
    imatrix = write_imatrix(folder / "imatrix.gguf", importance_for(model))
    arrays = {"ragged": np.random.default_rng(0).standard_normal((37, 301), np.float32)}
    make_hard(arrays)
    np.savez(ragged := folder / "ragged.npz", **arrays)
    listed = json.loads(subprocess.check_output([*NATIVE, "schemes", "--json"]))
    for preset in listed["presets"]:
        job = ("quantize", model, "--scheme", preset["name"])
        if not preset["needs_imatrix"]:
            yield differs(folder, *job, output="q.gguf")
        yield differs(folder, *job, "--imatrix", imatrix, output="q.gguf")
        yield differs(folder, "dequantize", folder / "q.gguf", output="back.safetensors")
    for name in (row["name"] for row in listed["tensor_schemes"]):
        yield differs(folder, "quantize", ragged, "--scheme", name, output="q.safetensors")
        yield differs(folder, "dequantize", folder / "q.safetensors", output="back.npz")


with tempfile.TemporaryDirectory() as scratch:
    sys.exit(sum(runs(Path(scratch))))
