"""The wheel that `./dev dist` built, beside the checkout: each encoder, and the whole command."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from clean_install import CleanInstall

from bench.command import OUTPUT, fresh_seconds, quantize_command
from bench.encoders import trained_matrix
from bench.language_support import float_model
from bench.support import BITLATHE, ROOT, Options, call, print_table

# Prints the best seconds of each type's encoder, on one thread.
TIME_ENCODERS = """
import json, sys, timeit, bitlathe, numpy
weights = numpy.fromfile(sys.argv[1], "<f4").reshape(-1, 256)
bitlathe.set_num_threads(1)
def seconds(name):
    return min(timeit.repeat(lambda: bitlathe.quantize(weights, name), number=1, repeat=20))
names = [it["name"] for it in bitlathe.list_schemes()["gguf_types"] if it["name"] != "f32"]
print(json.dumps({name: seconds(name) for name in names}))
"""
ROUNDS = 5
Timings = dict[str, float]


def encoder_seconds(*python: object) -> Timings:
    return dict(json.loads(call(*python, "-c", TIME_ENCODERS, trained_matrix()).stdout))


def command_seconds(*program: object) -> Timings:
    def seconds(name: str) -> float:
        arguments = quantize_command(float_model(name))[1:]
        return fresh_seconds(lambda: call(*program, *arguments), 1)

    return {name: seconds(name) for name in ("GPT-2-medium", "SmolLM2-360M")}


def ratios(wheel: Callable[[], Timings], checkout: Callable[[], Timings]) -> Timings:
    """The two take turns, so that other load on the machine meets both alike."""
    ours, usual = zip(*((wheel(), checkout()) for _ in range(ROUNDS)), strict=True)
    return {name: min(it[name] for it in ours) / min(it[name] for it in usual) for name in ours[0]}


def run(options: Options) -> None:
    wheel = next((ROOT / "dist").glob("*-abi3-*.whl"), None)
    if wheel is None:
        print("There is no wheel to time: run ./dev dist first.")
        return
    with TemporaryDirectory() as folder:
        installed = CleanInstall(Path(folder), wheel)
        # The checkout's package is on PYTHONPATH.
        alone = ("env", "-u", "PYTHONPATH")
        found: Timings = {}
        if options.wants("encoders"):
            found = ratios(
                partial(encoder_seconds, *alone, installed.interpreter.path),
                partial(encoder_seconds, sys.executable),
            )
            found["geometric mean of the encoders"] = statistics.geometric_mean(found.values())
        if options.wants("command"):
            found |= ratios(
                partial(command_seconds, *alone, installed.bitlathe.path),
                partial(command_seconds, BITLATHE),
            )
            OUTPUT.unlink()
    rows = ([name, f"{ratio:.2f}x"] for name, ratio in found.items())
    print_table(["job", "the wheel's time over the checkout's"], rows)
