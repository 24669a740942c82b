"""What every layer with one quantized matrix has: its kernel, its state and its pickles."""

import math
from typing import Any

import torch

import bitlathe.nn._operators  # noqa: F401
from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._pickling import VERSION, check_version
from bitlathe._tensor import Activations, QuantizedTensor
from bitlathe.nn._kernel import Geometry, Kernel, Steps
from bitlathe.nn._weights import PackedWeight, from_bytes, lazy_weight, marker

FITTED_KEYS = ("input_scale", "bias_correction")


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor.detach().clone(), requires_grad=False)


class QuantizedLayer(torch.nn.Module):
    """Takes and returns floats, and quantizes its input on the fly. For inference on the CPU.

    It pickles. Its state_dict has "quantized_weight", the bytes of a tensor file; any "bias"; what
    calibration found; and as "weight" one byte, so that a float model refuses it. Given None as
    its scheme, a layer is empty until a state_dict is loaded.
    """

    bias: Any
    # PyTorch puts this in a state_dict's metadata.
    _version = VERSION
    #: Of tied layers, only the first stores the weight.
    _owns_weight = True
    #: The first release left such a layer in float, so its state_dicts have the float weight.
    _takes_float_state = True
    _adds_own_bias = False
    #: A FusedBatchNorm, and the bounds of a FusedActivation.
    _norm: Any = None
    _bounds = (-math.inf, math.inf)

    def __init__(
        self,
        layer: Any,
        scheme: str | None,
        activations: Activations,
        geometry: Geometry | None = None,
    ) -> None:
        super().__init__()
        self.activations = activations
        self.training = False
        self._float_shape = tuple(layer.weight.shape)
        self._shape = tuple(self._matrix(torch.empty_like(layer.weight, device="meta")).shape)
        self._add_parameters(getattr(layer, "bias", None), layer.weight.dtype)
        self._fitted: dict[str, torch.Tensor] = {}
        self._packed = PackedWeight(geometry)
        self._packed.users.add(self)
        if scheme is not None:
            self._packed.set(borrow(self._matrix(layer.weight)), scheme)

    @property
    def scheme(self) -> str:
        return self._packed.scheme

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A copy of the codes and scales, with the outputs first.

        They multiply the input after any "input_scale" of the state_dict.
        """
        return QuantizedTensor(self._packed.core.weight(), as_torch=True)

    @property
    def weight(self) -> torch.Tensor:
        """Stands for the float weight, and cannot be changed. Each use of its values is slow."""
        return lazy_weight(self._float_shape, self._float_dtype, self._dequantized)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer holds."""
        return int(self._kernel.core.byte_size) - (
            0 if self._owns_weight else self._packed.core.byte_size
        )

    @property
    def _float_dtype(self) -> torch.dtype:
        # As an attribute, torch.fx would turn it into a proxy, which PyTorch's C++ misreads.
        return self._parameters["_float_type"].dtype

    def _matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """From the float layer's weight to the kernel's."""
        return weight

    def _float_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        """And back."""
        return matrix.reshape(self._float_shape)

    def _parts(self, layer: Any) -> list[tuple["QuantizedLayer", torch.Tensor]]:
        """Each layer within this one that has a matrix, and the float values that it stands for."""
        return [(self, self._matrix(layer.weight.detach()))]

    def _add_parameters(self, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        self.register_parameter("bias", None if bias is None else _frozen(bias))
        # It follows `to`, and tells code that looks at parameters of the type and the device.
        self._float_type = _frozen(torch.empty(0, dtype=dtype, device="cpu"))

    def _tie_to(self, owner: "QuantizedLayer") -> None:
        self._packed, self._owns_weight = owner._packed, False
        self._packed.users.add(self)

    def _dequantized(self) -> torch.Tensor:
        matrix = self._kernel("weight")
        if "input_scale" in self._fitted:
            matrix = scale_columns(matrix, self._fitted["input_scale"])
        return self._float_weight(matrix).to(self._float_dtype)

    def _refresh(self) -> None:
        """Makes the kernel anew, after a change to anything that it holds."""
        if self._packed.core is None or (self.bias is not None and not self.bias.is_cpu):
            return
        terms = [self._fitted.get("bias_correction"), None if self._adds_own_bias else self.bias]
        bias = sum(it.float() for it in terms if it is not None)
        gain = None
        if self._norm is not None:
            self._norm.users.add(self)
            gain, offset = self._norm.gain_and_offset()
            bias = bias * gain + offset
        steps = Steps(
            self._activation_mode(),
            *self._bounds,
            self._fitted.get("input_scale"),
            gain,
            bias if torch.is_tensor(bias) else None,
        )
        self._kernel: Any = Kernel(self._packed.core, self._shape, self._packed.geometry, steps)

    def _activation_mode(self) -> str:
        # A tied head cannot be smoothed, and its inputs often have a few huge channels.
        return "exact" if self.activations == "auto" and not self._owns_weight else self.activations

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._refresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_version": VERSION}
        state.pop("_kernel", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("_version", 1)
        check_version(version, "a pickled layer")
        super().__setstate__(state)
        if version < 3:
            self._upgrade()
        self._packed.users.add(self)
        self._refresh()

    def _upgrade(self, geometry: Geometry | None = None) -> None:
        """From the attributes of versions 1 and 2."""
        old = self.__dict__
        del old["scheme"]
        self._add_parameters(old.pop("bias"), old.pop("_dtype"))
        self._fitted, self._packed = {}, PackedWeight(geometry)
        self._packed.set(from_bytes(old.pop("_layer")))
        self._shape = tuple(self._shape)
        self._float_shape = self._shape[:: -1 if old.get("_transposed") else 1]

    def _state_keys(self) -> list[str]:
        """Those that must be there."""
        return ["quantized_weight"] * self._owns_weight + ["bias"] * (self.bias is not None)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._owns_weight:
            destination[prefix + "quantized_weight"] = self._packed.to_bytes()
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias if keep_vars else self.bias.detach()
        for key, values in {**self._fitted, "weight": marker()}.items():
            destination[prefix + key] = values

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        metadata, _, missing, unexpected, errors = arguments
        check_version(metadata.get("version", 1), "the state_dict")
        own = {key[len(prefix) :]: state[key] for key in state if key.startswith(prefix)}
        keys, known = self._state_keys(), {"weight", *FITTED_KEYS}
        unexpected += [prefix + key for key in own if key not in known and key not in keys]
        weight: _core.Tensor | None = None
        if self._takes_float_state and getattr(own.get("weight"), "shape", ()) == self._float_shape:
            keys = [key for key in keys if key != "quantized_weight"]
            weight = borrow(self._matrix(own["weight"]).float()) if self._owns_weight else None
        if absent := [prefix + key for key in keys if key not in own]:
            missing += absent
            return
        if "quantized_weight" in keys:
            weight = from_bytes(own["quantized_weight"])
        if weight is not None and tuple(weight.shape) != self._shape:
            errors.append(
                f"{prefix}{keys[0]} has shape {weight.shape}, and the layer {self._shape}"
            )
            return
        if self.bias is not None:
            self.bias = _frozen(own["bias"].to(self._float_dtype))
        self._fitted = {key: own[key].float().clone() for key in FITTED_KEYS if key in own}
        if weight is not None:
            self._packed.set(weight)
        self._refresh()


def scale_columns(matrix: torch.Tensor, by_channel: torch.Tensor) -> torch.Tensor:
    """Of [outputs, channels of a group, taps...], by a factor for each channel of every group."""
    factors = by_channel.view(-1, 1, matrix.shape[1], *[1] * (matrix.ndim - 2))
    return (matrix.unflatten(0, (len(factors), -1)) * factors).flatten(0, 1)
