"""The `bitlathe` program that comes with the package.

ONNX models go through it, because the ONNX library aborts a process that also imports `onnx`.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

from _bitlathe_command import PROGRAM

from bitlathe._errors import Error
from bitlathe._threads import get_num_threads

_POSITIONAL = ("input", "inputs", "original", "quantized", "others")
_FLAGS = {"overrides": "override", "calibrations": "calibration", "context_tokens": "context"}
_FLAGS |= {"schemes": "scheme", "sizes": "size"}
_USAGE_ERROR = 2
_QUESTION = "score "


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]


def needs_program(values: Mapping[str, Any]) -> bool:
    paths = [word for name in (*_POSITIONAL, "output") for word in _words(values.get(name))]
    return any(path.lower().endswith(".onnx") for path in paths)


def _converse(process: Any, metric: Any) -> str:
    """Answers each line that asks for a model's score, and gives the other lines."""
    lines = []
    for line in map(os.fsdecode, process.stdout):
        if line.startswith(_QUESTION):
            score = float(metric(line.removeprefix(_QUESTION).removesuffix("\n")))
            process.stdin.write(f"{score}\n".encode())
            process.stdin.flush()
        else:
            lines.append(line)
    return "".join(lines)


def run_program(command: str, values: Mapping[str, Any]) -> str:
    """Gives the report as JSON. Each of `values` is the flag or argument of its name."""
    words = [command, "--json", "--quiet", f"--threads={get_num_threads()}"]
    metric = values.get("metric")
    values = {**values, "metric": None, "ask_for_metric": metric is not None}
    for name, value in values.items():
        flag = "--" + _FLAGS.get(name, name).replace("_", "-")
        if isinstance(value, bool):
            words += [flag] * value
        elif name not in _POSITIONAL:
            words += [f"{flag}={word}" for word in _words(value) if word]
    words += ["--", *(word for name in _POSITIONAL for word in _words(values.get(name)))]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as errors,
        subprocess.Popen([PROGRAM, *words], stdin=pipe, stdout=pipe, stderr=errors) as process,
    ):
        try:
            report = _converse(process, metric)
        except BaseException:
            # It then removes its temporary files.
            process.send_signal(signal.SIGTERM)
            process.communicate()
            raise
        process.wait()
        errors.seek(0)
        messages = errors.read()
    if process.returncode == 0:
        return report
    message = (
        messages.strip().removeprefix("error: ") or f"{command} ended with {process.returncode}"
    )
    raise Error(message, "InvalidArgument" if process.returncode == _USAGE_ERROR else "Failed")
