"""The PyTorch layers that `bitlathe.quantize(model)` puts in place of float ones."""

import ctypes
import functools
from typing import Any, NoReturn

import numpy as np

from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._errors import Error
from bitlathe._pickling import VERSION, check_version
from bitlathe._tensor import Activations, QuantizedTensor, activations_named

try:
    import torch
    from torch.utils._pytree import tree_map_only
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("bitlathe.nn needs PyTorch: pip install torch") from error

__all__ = ["QuantizedConv2d", "QuantizedLayer", "QuantizedLinear"]


@functools.cache
def _context(threads: int) -> _core.Context:
    """Runs on PyTorch's OpenMP threads. They spin after each operator, and would starve others."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return _core.Context(threads, ctypes.cast(parallel, ctypes.c_void_p).value or 0)


class _InferenceOnly(torch.autograd.Function):
    # An input that needs a gradient, so that every backward pass through a layer gets here.
    anchor = torch.empty(0, device="cpu", requires_grad=True)

    @staticmethod
    def forward(ctx: Any, layer: "QuantizedLayer", input: torch.Tensor, anchor: Any) -> Any:
        return layer._run(input)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(
            "a quantized layer is for inference and has no gradients; train the float model, or "
            "name the layer in quantize(exclude=...)",
            "Unsupported",
        )


class _LazyWeight(torch.Tensor):
    """A layer's weight for code that looks at it: dequantized only if its values are used."""

    layer: "QuantizedLayer"

    # Having this also steers nn.TransformerEncoderLayer away from its fused float path.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise Error("a quantized weight cannot change; edit the float model", "Unsupported")
        args, kwargs = tree_map_only(cls, lambda it: it.layer._dequantized(), (args, kwargs or {}))
        return func(*args, **kwargs)


class QuantizedLayer(torch.nn.Module):
    """Takes and returns floats, and quantizes its input on the fly. For inference on the CPU.

    It pickles. Its state_dict has "quantized_weight", the bytes of a tensor file, and any "bias".
    """

    _layer: _core.Linear | _core.Conv2d
    # PyTorch puts this in a state_dict's metadata.
    _version = VERSION

    def __init__(self, layer: torch.nn.Module, activations: Activations) -> None:
        super().__init__()
        self.activations = activations
        self.bias = None if layer.bias is None else layer.bias.detach().clone()
        self._dtype = layer.weight.dtype
        self.training = False

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A copy of the codes and scales, with the outputs first."""
        return QuantizedTensor(self._layer.weight(), as_torch=True)

    @property
    def weight(self) -> torch.Tensor:
        """Stands for the float weight, and cannot be changed. Each use of its values is slow."""
        weight = torch.Tensor._make_wrapper_subclass(
            _LazyWeight, self._weight_shape(), dtype=self._dtype, device="cpu"
        )
        weight.layer = self
        return weight

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer holds."""
        return self._layer.byte_size

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_tracing():
            raise Error("a quantized layer cannot be traced; trace the float model", "Unsupported")
        if torch.is_grad_enabled():
            return _InferenceOnly.apply(self, input, _InferenceOnly.anchor)
        return self._run(input)

    def _run(self, input: torch.Tensor) -> torch.Tensor:
        output = self._layer.forward(borrow(input), _context(torch.get_num_threads()))
        return torch.from_numpy(output).to(input.dtype)

    def _weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _make(self, *arguments: Any) -> _core.Linear | _core.Conv2d:
        raise NotImplementedError

    def _dequantized(self) -> torch.Tensor:
        return self.quantized_weight.dequantize().to(self._dtype)

    def _build(self, weight: _core.Tensor, scheme: str | None = None) -> None:
        """Without a scheme, the weight is one that a layer gave."""
        self.scheme = scheme or QuantizedTensor(weight).scheme
        options = _core.LayerOptions(_core.Scheme(self.scheme), activations_named(self.activations))
        bias = None if self.bias is None else borrow(self.bias)
        self._layer = self._make(weight, bias, options, _context(torch.get_num_threads()))
        self._shape = weight.shape

    def _stored_weight(self) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(self._layer.weight().serialize(), np.uint8).copy())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layer": self._stored_weight(), "_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.pop("_version", 1), "a pickled layer")
        super().__setstate__(state)
        self._build(_core.Tensor.deserialize(state["_layer"].numpy().tobytes()))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "quantized_weight"] = self._stored_weight()
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        metadata, _, missing, unexpected, errors = arguments
        check_version(metadata.get("version", 1), "the state_dict")
        keys = [prefix + "quantized_weight"] + ([] if self.bias is None else [prefix + "bias"])
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        if absent := [key for key in keys if key not in state]:
            missing += absent
            return
        weight = _core.Tensor.deserialize(state[keys[0]].numpy().tobytes())
        if weight.shape != self._shape:
            errors.append(f"{keys[0]} has shape {weight.shape}, and the layer {self._shape}")
            return
        if self.bias is not None:
            self.bias = state[keys[1]].detach().clone()
        self._build(weight)


class QuantizedLinear(QuantizedLayer):
    """In place of an nn.Linear, or with `transposed` of transformers' Conv1D.

    The scheme's axis 0 is the outputs.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        scheme: str = "int8,channel",
        activations: Activations = "auto",
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__(layer, activations)
        weight = layer.weight.T if transposed else layer.weight
        self.out_features, self.in_features = weight.shape
        self._transposed = transposed
        self._build(borrow(weight), scheme)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, scheme={self.scheme!r}"

    def _weight_shape(self) -> tuple[int, ...]:
        return tuple(self._shape[:: -1 if self._transposed else 1])

    def _dequantized(self) -> torch.Tensor:
        weight = super()._dequantized()
        return weight.T.contiguous() if self._transposed else weight

    def _make(self, *arguments: Any) -> _core.Linear:
        return _core.Linear(*arguments)


class QuantizedConv2d(QuantizedLayer):
    """In place of an nn.Conv2d. Its result has the memory format of its input."""

    def __init__(
        self,
        layer: torch.nn.Conv2d,
        scheme: str = "int8,channel",
        activations: Activations = "auto",
    ) -> None:
        super().__init__(layer, activations)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        self.kernel_size, self.stride = layer.kernel_size, layer.stride
        self.padding, self.padding_mode = layer.padding, layer.padding_mode
        self.dilation, self.groups = layer.dilation, layer.groups
        left, right, top, bottom = self._margins = layer._reversed_padding_repeated_twice
        self._pads_first = layer.padding_mode != "zeros" or left != right or top != bottom
        self._build(borrow(layer.weight), scheme)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, scheme={self.scheme!r}"
        )

    def _run(self, input: torch.Tensor) -> torch.Tensor:
        if self._pads_first:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = torch.nn.functional.pad(input, self._margins, mode)
        return super()._run(input)

    def _weight_shape(self) -> tuple[int, ...]:
        return tuple(self._shape)

    def _make(self, *arguments: Any) -> _core.Conv2d:
        weight, bias, options, context = arguments
        padding = (0, 0) if self._pads_first else (self._margins[2], self._margins[0])
        geometry = _core.ConvGeometry(self.stride, padding, self.dilation, self.groups)
        return _core.Conv2d(weight, bias, geometry, options, context)
