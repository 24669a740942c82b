"""NumPy arrays and PyTorch tensors on their way in and out, without copies."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe import _core
from bitlathe._errors import Error

#: A NumPy array, a PyTorch tensor, or what NumPy can make an array of.
Array: TypeAlias = Any

_NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    f"{kind}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
} | {"bool": np.dtype(bool)}
_NAMES = {dtype: name for name, dtype in _NUMPY_TYPES.items()}
# By their names in PyTorch and ml_dtypes. NumPy lacks them, so they travel as integers.
_SMALL_FLOATS = {"bfloat16": "bf16", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


def is_torch(value: object, kind: str = "Tensor") -> bool:
    """Never imports PyTorch: whoever has one of its objects has done that."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        value, torch.Tensor if kind == "Tensor" else torch.nn.Module
    )


def like(array: NDArray[Any], as_torch: bool) -> Array:
    if not as_torch:
        return array
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())


def borrow(value: Array) -> _core.Tensor:
    """A view of the value's elements, or of a copy if their layout needs one."""
    name = None
    if is_torch(value):
        torch = sys.modules["torch"]
        if not value.is_cpu or value.layout != torch.strided or value.is_quantized:
            raise Error(
                f"bitlathe needs a dense tensor on the CPU, and this is {value.dtype} in "
                f"{value.layout} on {value.device}; call .cpu(), .to_dense() or .dequantize()",
                "Unsupported",
            )
        if name := _SMALL_FLOATS.get(str(value.dtype).removeprefix("torch.")):
            value = value.detach().view(torch.int16 if name == "bf16" else torch.int8)
        array = value.numpy(force=True)
    elif not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        array = np.from_dlpack(value)
    else:
        array = np.asarray(value)

    name = name or _NAMES.get(array.dtype)
    if name is None:
        if name := _SMALL_FLOATS.get(array.dtype.name):
            array = array.view(f"i{array.itemsize}")
        elif name := _NAMES.get(array.dtype.newbyteorder()):
            array = array.astype(array.dtype.newbyteorder())
        else:
            raise Error(f"bitlathe needs real numbers, not {array.dtype}", "TypeMismatch")
    if not array.flags.c_contiguous and any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    return _core.Tensor(array, name)


def plain_array(tensor: _core.Tensor) -> NDArray[Any] | None:
    """A view of a contiguous tensor that the library made, if NumPy has its type."""
    dtype = _NUMPY_TYPES.get(tensor.dtype)
    return None if dtype is None else tensor.storage.view(dtype).reshape(tensor.shape)
