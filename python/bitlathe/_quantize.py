"""Quantizing, measuring, saving and loading."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from bitlathe import _core
from bitlathe._arrays import Array, is_torch, plain_array
from bitlathe._errors import Error
from bitlathe._hessian import Hessian
from bitlathe._tensor import Activations, QuantizedTensor, make_params, tensor_of
from bitlathe._threads import context

if TYPE_CHECKING:
    from bitlathe._calibration import CalibrationData

PathLike: TypeAlias = str | os.PathLike[str]


class _Module(Protocol):
    def named_modules(self) -> Any: ...


_M = TypeVar("_M", bound=_Module)


@overload
def quantize(
    source: _M,
    scheme: str = "int8",
    *,
    granularity: str | None = None,
    exclude: str | Iterable[str | type] = (),
    activations: Activations = "auto",
    only_faster: bool = True,
    calibration: Any = None,
    max_error: float | None = None,
    metric: Callable[..., Any] | None = None,
) -> _M: ...
@overload
def quantize(
    source: ArrayLike,
    scheme: str = "int8",
    *,
    granularity: str | None = None,
    scales: ArrayLike | None = None,
    zero_points: ArrayLike | None = None,
    calibration: "CalibrationData | None" = None,
    method: str = "minmax",
    hessian: Hessian | None = None,
) -> QuantizedTensor: ...
def quantize(
    source: Any, scheme: str = "int8", *, granularity: str | None = None, **options: Any
) -> Any:
    """Quantizes an array or a PyTorch model. The source is left as it is.

    An array, of any float type, gives a `QuantizedTensor`. A `torch.nn.Module` gives a copy for
    inference in which linear, convolutional, recurrent, attention and embedding layers are replaced
    at any depth. Its `quantization_report` lists them, and each one left alone with the reason.

    Args:
        scheme: A type, then any options after commas: "int8", "uint4,group:32", "nf4", "q4_k".
        granularity: What shares a scale: "tensor", "channel[:AXIS]", "row" or "group:N[:AXIS]".
            The default is the tensor for arrays, and the output channel for layers.
        scales, zero_points: For arrays: parameters to use instead of fitting the data's range.
        calibration, method: For arrays: statistics to take the range from, and how; see
            `CalibrationData.range`.
        calibration: For models: real inputs, as a DataLoader, tensors, tuples or dicts. The layers
            are fitted to most of them, and the others measure the error.
        max_error: For models: the most relative error in any output, or with `metric` the most
            that it may fall. The fewest layers stay in float, or at more bits, to meet it.
        metric: For models: `metric(model)` or `metric(outputs, targets)`. Higher is better.
        hessian: For a matrix [outputs, columns]: what it multiplies. It is then rounded with error
            feedback, which keeps its products close instead of its weights.
        exclude: For models: classes, or names with * and ? as wildcards, to leave in float with
            all that they contain.
        activations: For models: "auto", "int7", "int8" or "exact"; see `matmul`.
        only_faster: For models: False also replaces layers too small or narrow to gain speed.
    """
    if granularity is not None:
        scheme = f"{scheme},{granularity}"
    if is_torch(source, "Module"):
        from bitlathe.nn._convert import quantize_module

        return quantize_module(source, scheme, **options)
    if isinstance(source, str | os.PathLike):
        raise Error("quantize takes an array or a PyTorch model; for a file, call quantize_file")
    return _quantize_array(source, _core.Scheme(scheme), **options)


def _quantize_array(
    source: Array,
    scheme: _core.Scheme,
    scales: ArrayLike | None = None,
    zero_points: ArrayLike | None = None,
    calibration: "CalibrationData | None" = None,
    method: str = "minmax",
    hessian: Hessian | None = None,
) -> QuantizedTensor:
    if scales is not None and calibration is not None:
        raise Error("give scales or calibration, not both")
    if hessian is not None and (scales is not None or calibration is not None):
        raise Error("give a hessian, or scales or calibration, not both")
    if scales is None and zero_points is not None:
        raise Error("zero_points need scales")
    if calibration is None and method != "minmax":
        raise Error(f'method "{method}" needs calibration=CalibrationData(...)')
    tensor = tensor_of(source)
    if hessian is not None:
        result = hessian._quantize(tensor, scheme)
    elif calibration is not None:
        result = _core.quantize(tensor, scheme, calibration._params(method, scheme), context())
    elif scales is not None:
        result = _core.quantize(tensor, scheme, make_params(scheme, scales, zero_points), context())
    else:
        result = _core.quantize(tensor, scheme, context())
    return QuantizedTensor(result, is_torch(source))


@dataclasses.dataclass(frozen=True)
class ErrorMeasures:
    """How far restored values are from their originals. Relative measures divide by the latter."""

    count: int
    l1_loss: float
    relative_l1_loss: float
    rmse: float
    relative_rmse: float
    snr_db: float
    max_error: float
    cosine: float
    share_clipped: float


def measure_error(
    original: "Array | QuantizedTensor", restored: "Array | QuantizedTensor"
) -> ErrorMeasures:
    """Compares two tensors of one shape and any types, in one pass and without a copy."""
    found = _core.measure_error(tensor_of(original), tensor_of(restored), context())
    return ErrorMeasures(*(getattr(found, it.name) for it in dataclasses.fields(ErrorMeasures)))


def save(path: PathLike, tensors: "Mapping[str, Any] | Array | QuantizedTensor") -> None:
    """Writes arrays and quantized tensors to .safetensors, .npz or .npy.

    One that is given without a name is called "arr_0".
    """
    if is_torch(tensors, "Module"):
        raise Error("save takes tensors; save a model, or its state_dict(), with torch.save")
    named = tensors if isinstance(tensors, Mapping) else {"arr_0": tensors}
    _core.save_tensors(Path(path), {name: tensor_of(it) for name, it in named.items()}, context())


def load(path: PathLike) -> dict[str, Any]:
    """Reads .safetensors, .npz, .npy or GGUF.

    Gives a NumPy array for each tensor whose type NumPy has, and otherwise a `QuantizedTensor`.
    """
    return {
        name: QuantizedTensor(tensor) if (array := plain_array(tensor)) is None else array
        for name, tensor in _core.load_tensors(Path(path), context()).items()
    }
