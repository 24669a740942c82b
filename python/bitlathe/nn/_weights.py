"""A layer's weight: as the kernels read it, and as code that inspects the layer sees it."""

import multiprocessing.context
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from bitlathe import _core
from bitlathe._errors import Error
from bitlathe._tensor import QuantizedTensor
from bitlathe.nn._kernel import Geometry, pack


class PackedWeight:
    """Tied layers share one. It is empty until `set`."""

    def __init__(self, geometry: Geometry | None) -> None:
        self.geometry = geometry
        self.core: Any = None
        self.scheme = ""
        #: The layers to tell when it changes.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()

    def set(self, weight: _core.Tensor, scheme: str | None = None) -> None:
        """Without a scheme, the weight is taken as it is."""
        self.core = pack(weight, self.geometry, scheme)
        self.scheme = scheme or QuantizedTensor(weight).scheme
        for layer in list(self.users):
            layer._refresh()

    def to_bytes(self) -> torch.Tensor:
        """Those of a tensor file."""
        return torch.from_numpy(np.frombuffer(self.core.weight().serialize(), np.uint8).copy())

    def __getstate__(self) -> tuple[Any, ...]:
        stored = self.to_bytes()
        # A new process is sent a tensor's memory, and this one's would be gone before it starts.
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return self.geometry and tuple(self.geometry), stored.numpy() if is_spawning else stored

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        PackedWeight.__init__(self, state[0] and Geometry(*state[0]))
        self.set(from_bytes(state[1]))


def from_bytes(stored: Any) -> _core.Tensor:
    return _core.Tensor.deserialize(np.asarray(stored).tobytes())


class _LazyWeight(torch.Tensor):
    make: Callable[[], torch.Tensor]

    # Having this also steers nn.TransformerEncoderLayer away from its fused float path.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise Error("a quantized weight cannot change; edit the float model", "Unsupported")
        args, kwargs = tree_map_only(cls, lambda it: it.make(), (args, kwargs or {}))
        return func(*args, **kwargs)


def lazy_weight(
    shape: Sequence[int], dtype: torch.dtype, make: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """It calls `make` only if its values are used. A graph drops the call if they are not."""
    if torch.compiler.is_compiling():
        return make()
    weight = torch.Tensor._make_wrapper_subclass(_LazyWeight, shape, dtype=dtype, device="cpu")
    weight.make = make
    return weight


def marker() -> torch.Tensor:
    """Stands in a state_dict where the float weight was.

    Its shape makes a float model refuse the state, even one that would pass over a missing key.
    """
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
