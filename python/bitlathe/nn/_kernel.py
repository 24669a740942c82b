"""Packed weights with the steps around their product, run directly or as PyTorch operators."""

import copy
import ctypes
import functools
import io
import json
import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._errors import Error
from bitlathe._pickling import VERSION, check_version
from bitlathe._tensor import QuantizedTensor, activations_named


@functools.cache
def _context_of(threads: int) -> _core.Context:
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return _core.Context(threads, ctypes.cast(parallel, ctypes.c_void_p).value or 0)


def torch_context() -> _core.Context:
    """Runs on PyTorch's OpenMP threads. They spin after each operator, and would starve others."""
    return _context_of(torch.get_num_threads())


class Geometry(NamedTuple):
    """Of a convolution over a height and a width, in the order that conv2d takes."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


class Steps(NamedTuple):
    """As LayerSteps in bitlathe/layers.h."""

    activations: str = "exact"
    lowest: float = -math.inf
    highest: float = math.inf
    input_scale: torch.Tensor | None = None
    output_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def arrays(self) -> list[Any]:
        return [
            np.asarray([] if it is None else it.float().numpy(force=True), "f4") for it in self[3:]
        ]


def pack(weight: _core.Tensor, geometry: Geometry | None, scheme: str | None = None) -> Any:
    """A layer of the core. Without a scheme, the weight is taken as it is."""
    options = _core.LayerOptions(
        _core.Scheme(scheme or QuantizedTensor(weight).scheme), _core.Activations.exact
    )
    if geometry is None:
        return _core.Linear(weight, None, options, torch_context())
    return _core.Conv2d(weight, None, _core.ConvGeometry(*geometry), options, torch_context())


def refuse_gradient() -> NoReturn:
    raise Error(
        "a quantized layer is for inference and has no gradients; train the float model, or name "
        "the layer in quantize(exclude=...)",
        "Unsupported",
    )


class _InferenceOnly(torch.autograd.Function):
    # An input that needs a gradient, so that every backward pass through a layer gets here.
    anchor = torch.empty(0, device="cpu", requires_grad=True)

    @staticmethod
    def forward(ctx: Any, run: Callable[..., torch.Tensor], anchor: Any, *arguments: Any) -> Any:
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        refuse_gradient()


class Kernel:
    """It cannot change. Each of its `run_` methods is the operator of that name."""

    def __init__(self, packed: Any, shape: Sequence[int], geometry: Geometry | None, steps: Steps):
        self.shape, self.geometry, self.steps = list(shape), geometry, steps
        mode = activations_named(steps.activations)
        self.core = packed.with_steps(
            _core.LayerSteps(mode, *steps.arrays(), steps.lowest, steps.highest)  # type: ignore[call-arg]
        )
        self.key = uuid.uuid4().hex
        self._stored: torch.Tensor | None = None
        _by_key[self.key] = self

    def run_product(self, input: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.core.forward(borrow(input), torch_context())).to(input.dtype)

    def run_rows(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.is_floating_point():
            raise Error(f"an embedding takes integers, not {ids.dtype}", "TypeMismatch")
        rows = self.core.rows(ids.long().contiguous().view(-1).numpy(), torch_context())
        return torch.from_numpy(rows).view(*ids.shape, self.shape[1])

    def run_recurrence(
        self, gates: torch.Tensor, state: torch.Tensor, batch_sizes: torch.Tensor, backwards: bool
    ) -> torch.Tensor:
        arguments = batch_sizes.tolist(), self.shape[0] == 4 * self.shape[1], backwards
        result = self.core.recur(borrow(gates), borrow(state), *arguments, torch_context())
        return torch.from_numpy(result).to(gates.dtype)

    def run_weight(self) -> torch.Tensor:
        return QuantizedTensor(self.core.weight(), as_torch=True).dequantize()

    def __call__(self, operator: str, *arguments: Any) -> torch.Tensor:
        if torch.compiler.is_compiling():
            geometry = self.geometry or Geometry((), (), (), 1)
            sizes = [*self.shape, *geometry.stride, *geometry.padding, *geometry.dilation]
            return getattr(torch.ops.bitlathe, operator)(_stored(self.key), sizes, *arguments)
        if torch.jit.is_tracing():
            raise Error("a quantized layer cannot be traced; use torch.export", "Unsupported")
        run = getattr(self, "run_" + operator)
        if torch.is_grad_enabled() and arguments:
            return _InferenceOnly.apply(run, _InferenceOnly.anchor, *arguments)
        return run(*arguments)

    def stored(self) -> torch.Tensor:
        """All of it as bytes, for a graph to hold. It is a second copy, so it is made on demand."""
        if self._stored is None:
            file = io.BytesIO()
            settings = json.dumps([VERSION, self.geometry, self.steps[:3]])
            weight = np.frombuffer(self.core.weight().serialize(), np.uint8)
            # While a graph is traced, PyTorch's own functions give no values.
            with torch.utils._python_dispatch._disable_current_modes():
                np.savez(file, *self.steps.arrays(), settings=settings, weight=weight)
                self._stored = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
            # A twin that does not keep those bytes alive.
            twin = _by_storage[self._stored.untyped_storage()] = copy.copy(self)
            twin._stored = None
        return self._stored

    @staticmethod
    def of(stored: torch.Tensor) -> "Kernel":
        """Packs the weights on the first call, and keeps them for as long as `stored` lasts."""
        storage = stored.untyped_storage()
        if storage not in _by_storage:
            arrays = np.load(io.BytesIO(stored.numpy()))
            version, sizes, settings = json.loads(arrays["settings"].item())
            check_version(version, "an exported layer")
            geometry = sizes and Geometry(*sizes)
            vectors = (torch.from_numpy(arrays[f"arr_{i}"]) for i in range(3))
            weight = _core.Tensor.deserialize(arrays["weight"].tobytes())
            steps = Steps(*settings, *vectors)
            _by_storage[storage] = Kernel(pack(weight, geometry), weight.shape, geometry, steps)
        return _by_storage[storage]


_by_key: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_by_storage: weakref.WeakKeyDictionary[Any, Kernel] = weakref.WeakKeyDictionary()


def _stored(key: str) -> torch.Tensor:
    return _by_key[key].stored()


# What torch.compiler.assume_constant_result sets, without the second that importing it takes.
_stored._dynamo_marked_constant = True  # type: ignore[attr-defined]
