"""The commands of `bitlathe`. Each returns what `--json` prints, as a dict."""

import json
import os
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from bitlathe import _core
from bitlathe._quantize import PathLike
from bitlathe._threads import context

Report: TypeAlias = dict[str, Any]


def put_downloader_on_path() -> None:
    """`hf` is installed beside the interpreter, whose environment need not be activated."""
    folders = os.get_exec_path()
    if (scripts := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


def _source(value: PathLike) -> str:
    text = os.fspath(value)
    if text.lower().startswith("hf://"):
        put_downloader_on_path()
    return text


def _run(command: Callable[..., _core.Report], *arguments: object) -> Report:
    report: Report = json.loads(command(*arguments, context()).to_json())
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return report


def _filled(options: object, values: Mapping[str, Any]) -> object:
    for name, value in values.items():
        if value is not None:
            setattr(options, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return options


def quantize_file(
    input: PathLike,
    output: PathLike,
    scheme: str | None = None,
    *,
    granularity: str | None = None,
    overrides: Mapping[str, str] | Iterable[str] = (),
    imatrix: PathLike | None = None,
    calibration: PathLike | None = None,
    tokens: int | None = None,
    size: str | None = None,
    max_memory: str | None = None,
    validation: PathLike | None = None,
    max_error: float | None = None,
    range: str | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> Report:
    """`bitlathe quantize`: makes a model smaller, and reports what it lost.

    Each keyword is the command's flag of that name.

    Args:
        input: A file, a checkpoint's folder, or hf://ORG/NAME.
        output: Its ending picks the format; a folder is a compressed-tensors checkpoint.
        overrides: {regex: scheme}, or "REGEX=SCHEME" texts. The first that matches a name decides.
    """
    input = _source(input)
    if isinstance(overrides, Mapping):
        overrides = list(map("=".join, overrides.items()))
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    return _run(_core.quantize_file, _filled(_core.QuantizeFileOptions(), locals()))


def dequantize_file(input: PathLike, output: PathLike) -> Report:
    """`bitlathe dequantize`: writes every quantized tensor of `input` as float32."""
    return _run(_core.dequantize_file, _source(input), Path(output))


def calibrate_file(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    *,
    scheme: str | None = None,
    data: PathLike | None = None,
    tokens: int | None = None,
    bins: int | None = None,
    skip_non_finite: bool = False,
) -> Report:
    """`bitlathe calibrate`: gathers statistics, and saves them to `output` if it is given."""
    inputs = list(map(_source, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    return _run(_core.calibrate_file, _filled(_core.CalibrateFileOptions(), locals()))


def compare_files(
    original: PathLike,
    quantized: PathLike,
    *,
    data: PathLike | None = None,
    tokens: int | None = None,
) -> Report:
    """`bitlathe compare`: measures how far a model is from its original."""
    original, quantized = _source(original), _source(quantized)
    return _run(_core.compare_files, _filled(_core.CompareFilesOptions(), locals()))


def inspect_file(input: PathLike) -> Report:
    """`bitlathe inspect`: what a model file holds, from its header alone."""
    return _run(_core.inspect_file, _source(input))


def list_schemes() -> Report:
    """`bitlathe schemes`: every name that `scheme` takes."""
    return _run(lambda _: _core.list_schemes())
