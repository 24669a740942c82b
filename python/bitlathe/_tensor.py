"""Quantized tensors, and products with them."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitlathe import _core
from bitlathe._arrays import Array, borrow, is_torch, like, plain_array
from bitlathe._errors import Error
from bitlathe._pickling import VERSION, check_version
from bitlathe._threads import context

Activations: TypeAlias = Literal["auto", "exact", "int7", "int8"]


def activations_named(name: str) -> _core.Activations:
    if name == "auto":
        # Only these lack the byte dot product that makes an eighth bit free.
        name = "int7" if _core.simd_target() in ("AVX2", "AVX3") else "int8"
    if name not in _core.Activations.__members__:
        raise Error(f'activations are "auto", "exact", "int7" or "int8", not "{name}"')
    return _core.Activations[name]


def make_params(
    scheme: _core.Scheme,
    scales: ArrayLike,
    zero_points: ArrayLike | None,
    offsets: ArrayLike | None = None,
) -> _core.Params:
    points = np.ravel([] if zero_points is None else zero_points)
    if np.any(points != points.astype(np.int32)):
        raise Error("zero points must be whole numbers", "InvalidQuantizationZeroPoint")
    return _core.Params(
        np.ravel(scales).astype(np.float32),
        points.astype(np.int32),
        np.ravel([] if offsets is None else offsets).astype(np.float32),
        scheme,
    )


class QuantizedTensor:
    """Codes and what gives them meaning: value = (code - zero_point) * scale + offset.

    `bitlathe.quantize` and `bitlathe.load` make these. One cannot change, and it pickles. Its
    arrays are PyTorch tensors if it was quantized from one, and otherwise NumPy's.
    """

    # Makes NumPy leave `array @ quantized` to us.
    __array_ufunc__ = None

    def __init__(self, tensor: _core.Tensor, as_torch: bool = False) -> None:
        self._tensor = tensor
        self._as_torch = as_torch
        self._packed: dict[_core.WeightLayout, _core.PackedWeights] = {}

    @classmethod
    def from_codes(
        cls,
        codes: Array,
        scheme: str,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
    ) -> "QuantizedTensor":
        """Packs ready codes, one integer each. `scheme` gives their type and granularity."""
        parsed = _core.Scheme(scheme)
        params = make_params(parsed, scales, zero_points, offsets)
        return cls(_core.Tensor.from_codes(borrow(codes), parsed, params), is_torch(codes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        """The codes' type, such as "int4"."""
        return self._tensor.dtype

    @property
    def scheme(self) -> str:
        """The type with its options, such as "int4,group:32"."""
        return self._tensor.scheme.name if self._tensor.is_quantized else self.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the codes and their parameters take."""
        params = self._tensor.params
        lists = (params.scales, params.zero_points, params.offsets) if params else ()
        return int(self._tensor.storage.nbytes + sum(each.nbytes for each in lists))

    @property
    def data(self) -> NDArray[np.uint8]:
        """The stored bytes, read-only: packed codes, GGUF blocks or half floats."""
        view: NDArray[np.uint8] = self._tensor.storage
        view.flags.writeable = False
        return view

    @property
    def codes(self) -> Array:
        """One unpacked code for each element: int8 for signed integers, otherwise uint8."""
        codes = plain_array(self._tensor.codes())
        assert codes is not None
        return like(codes, self._as_torch)

    @property
    def scales(self) -> Array | None:
        """Shaped () for the tensor, (channels,), or as the tensor with its groups for one axis.

        None for half floats, and for GGUF blocks, which hold their own.
        """
        params = self._tensor.params
        return self._shaped(params.scales / np.float32(params.scale_divisor)) if params else None

    @property
    def zero_points(self) -> Array | None:
        """Shaped as the scales, or None if the scheme has none."""
        params = self._tensor.params
        return self._shaped(params.zero_points) if params else None

    @property
    def offsets(self) -> Array | None:
        """Shaped as the scales, or None if the scheme has none."""
        params = self._tensor.params
        return self._shaped(params.offsets) if params else None

    def dequantize(self) -> Array:
        """The values, as float32."""
        return like(_core.dequantize(self._tensor, context()), self._as_torch)

    def __matmul__(self, other: "Array | QuantizedTensor") -> Array:
        return matmul(self, other)

    def __rmatmul__(self, other: Array) -> Array:
        return matmul(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizedTensor) and self._tensor.equals(other._tensor)

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self.shape}, scheme={self.scheme!r})"

    def __getstate__(self) -> tuple[Any, ...]:
        return VERSION, self._tensor.serialize(), self._as_torch

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if isinstance(state[0], bytes):
            state = (1, *state)
        check_version(state[0], "a pickled tensor")
        QuantizedTensor.__init__(self, _core.Tensor.deserialize(state[1]), state[2])

    def _shaped(self, values: NDArray[Any]) -> Array | None:
        params = self._tensor.params
        if not params or values.size == 0:
            return None
        shape = [] if params.granularity == "tensor" else [-1]
        if params.granularity.startswith(("group", "row")):
            shape = list(self.shape)
            shape[params.axis] = -1
        return like(values.reshape(shape), self._as_torch)

    def _packed_as(self, layout: _core.WeightLayout) -> _core.PackedWeights:
        if layout not in self._packed:
            self._packed[layout] = _core.PackedWeights(self._tensor, layout, context())
        return self._packed[layout]


def tensor_of(value: "Array | QuantizedTensor") -> _core.Tensor:
    return value._tensor if isinstance(value, QuantizedTensor) else borrow(value)


def matmul(
    left: "Array | QuantizedTensor",
    right: "Array | QuantizedTensor",
    *,
    transpose_right: bool = False,
    activations: Activations = "exact",
) -> Array:
    """`left @ right` in float32, where either or both are quantized.

    A quantized matrix is packed for the kernels on first use, and keeps that copy.

    Args:
        transpose_right: `right` is (outputs, inputs), as the weight of a linear layer is.
        activations: What becomes of floats that meet integer codes. "exact" gives the product of
            the dequantized operands. "int7" and "int8" quantize them on the fly, which is faster.
            "auto" is "int8" on CPUs where that is as fast as "int7".
    """
    a, b = tensor_of(left), tensor_of(right)
    mode = activations_named(activations)
    floats = [each for each in (left, right) if not isinstance(each, QuantizedTensor)]
    as_torch = any(map(is_torch, floats)) if floats else left._as_torch
    if len(a.shape) == len(b.shape) == 1:
        return like(np.array(_core.dot(a, b, context()), np.float32), as_torch)[()]

    def product(rows: _core.Tensor, matrix: Any, transposed: bool) -> NDArray[np.float32]:
        layouts = _core.WeightLayout
        layout = layouts.outputs_by_inputs if transposed else layouts.inputs_by_outputs
        if isinstance(matrix, QuantizedTensor):
            packed = matrix._packed_as(layout)
        else:
            packed = _core.PackedWeights(borrow(matrix), layout, context())
        return _core.matmul(rows, packed, mode, context())

    if len(b.shape) == 1 and len(a.shape) == 2:
        return like(product(b, left, True), as_torch)
    if len(a.shape) == 2 and len(b.shape) > 1 and not isinstance(right, QuantizedTensor):
        # The quantized side is the one to pack: A B is the transpose of B' A'.
        columns = right if is_torch(right) else np.asarray(right)
        rows = columns if transpose_right else columns.swapaxes(-1, -2)
        return like(product(borrow(rows), left, True).swapaxes(-1, -2), as_torch)
    return like(product(a, right, transpose_right), as_torch)
