"""The commands of `bitlathe`. Each returns what `--json` prints, as a dict."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from _bitlathe_command import put_downloader_on_path

from bitlathe import _core
from bitlathe._errors import Error
from bitlathe._program import needs_program, run_program
from bitlathe._quantize import PathLike
from bitlathe._ray import ray_cluster
from bitlathe._threads import context

Report: TypeAlias = dict[str, Any]
Options = TypeVar("Options")


def _source(value: PathLike) -> str:
    text = os.fspath(value)
    if not os.path.exists(text):
        put_downloader_on_path()
    return text


def _paths(values: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(v) for v in ([values] if isinstance(values, str | os.PathLike) else values)]


def _sources(values: PathLike | Iterable[PathLike]) -> list[str]:
    return list(map(_source, _paths(values)))


def _run(name: str, values: Mapping[str, Any], call: Callable[[], _core.Report]) -> Report:
    """`values` are the function's arguments by name."""
    report: Report = json.loads(
        run_program(name, values) if needs_program(values) else call().to_json()
    )
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return report


def _filled(options: Options, values: Mapping[str, Any]) -> Options:
    for name, value in values.items():
        if value is not None:
            setattr(options, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return options


def _quantize_part(folder: str, values: Mapping[str, Any], part: str, threads: int) -> None:
    """On a worker. `folder` is the one that relative paths start from."""
    if os.path.isdir(folder):
        os.chdir(folder)
    put_downloader_on_path()
    options = _filled(_core.QuantizeFileOptions(), values)
    _core.quantize_part(options, part, _core.Context(threads, 0))


def quantize_file(
    input: PathLike,
    output: PathLike,
    scheme: str | Iterable[str] | None = None,
    *,
    granularity: str | None = None,
    overrides: Mapping[str, str] | Iterable[str] = (),
    lora: PathLike | Iterable[PathLike] = (),
    mmproj: PathLike | None = None,
    imatrix: PathLike | None = None,
    calibration: PathLike | Iterable[PathLike] | None = None,
    tokens: int | None = None,
    context_tokens: int | None = None,
    device: str | None = None,
    smooth: bool = False,
    effort: str | None = None,
    size: str | Iterable[str] | None = None,
    split_size: str | None = None,
    kv_cache: str | None = None,
    max_memory: str | None = None,
    validation: PathLike | None = None,
    max_error: float | None = None,
    metric: Callable[[str], float] | None = None,
    range: str | None = None,
    report: PathLike | None = None,
    force: bool = False,
    dry_run: bool = False,
    ray: bool = False,
) -> Report:
    """`bitlathe quantize`: makes a model smaller, and reports what it lost.

    Each keyword is the command's flag of that name, and `context_tokens` is `--context`.

    Args:
        input: A file, a checkpoint's folder, or hf://ORG/NAME.
        output: Its ending picks the format; a folder is a compressed-tensors checkpoint.
        scheme: For GGUF this and `size` may be lists, with "{scheme}" in the output's name.
        overrides: {regex: scheme}, or "REGEX=SCHEME" texts. The first that matches a name decides.
        calibration: A path, "auto", or for a language model a list of those.
        metric: For ONNX: scores the model at a path, and higher is better. `max_error` is then the
            most that the score may fall.
        ray: Share the calibration among the machines of a running Ray cluster.
    """
    input, lora = _source(input), _sources(lora)
    if isinstance(overrides, Mapping):
        overrides = list(map("=".join, overrides.items()))
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    values = dict(locals())
    for name in ("calibration", "scheme", "size"):
        values[f"{name}s"] = _paths(values.pop(name) or ())
    if values.pop("metric") is not None and not needs_program(values):
        raise Error("a metric applies only to ONNX output")
    if values.pop("ray"):
        if needs_program(values):
            raise Error("ray=True applies only to GGUF output", "InvalidArgument")
        values["cluster"] = ray_cluster(partial(_quantize_part, os.getcwd(), dict(values)))
    options = _filled(_core.QuantizeFileOptions(), values)
    return _run(
        "quantize", values | {"metric": metric}, lambda: _core.quantize_file(options, context())
    )


def dequantize_file(input: PathLike, output: PathLike) -> Report:
    """`bitlathe dequantize`: writes every quantized tensor of `input` as float32."""
    return _run("dequantize", {}, lambda: _core.dequantize_file(_source(input), output, context()))


def calibrate_file(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    *,
    scheme: str | None = None,
    data: PathLike | None = None,
    tokens: int | None = None,
    context_tokens: int | None = None,
    device: str | None = None,
    max_memory: str | None = None,
    bins: int | None = None,
    skip_non_finite: bool = False,
) -> Report:
    """`bitlathe calibrate`: gathers statistics, and saves them to `output` if it is given."""
    inputs = _sources(inputs)
    values = dict(locals())
    options = _filled(_core.CalibrateFileOptions(), values)
    return _run("calibrate", values, lambda: _core.calibrate_file(options, context()))


def compare_files(
    original: PathLike,
    quantized: PathLike,
    *others: PathLike,
    data: PathLike | None = None,
    tokens: int | None = None,
    context_tokens: int | None = None,
    device: str | None = None,
    max_memory: str | None = None,
    report: PathLike | None = None,
) -> Report:
    """`bitlathe compare`: measures how far one model, or several, are from their original."""
    original, quantized = _source(original), _source(quantized)
    values = dict(locals(), others=_sources(others))
    options = _filled(_core.CompareFilesOptions(), values)
    return _run("compare", values, lambda: _core.compare_files(options, context()))


def inspect_file(input: PathLike) -> Report:
    """`bitlathe inspect`: what a model file holds, from its header alone."""
    return _run("inspect", {"input": input}, lambda: _core.inspect_file(_source(input), context()))


def list_schemes() -> Report:
    """`bitlathe schemes`: every name that `scheme` takes."""
    return _run("schemes", {}, _core.list_schemes)
