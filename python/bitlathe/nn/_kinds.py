"""Which float layers have a quantized form, and when they are better left as they are."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitlathe import _core
from bitlathe.nn._attention import QuantizedMultiheadAttention
from bitlathe.nn._convolutions import (
    QuantizedConv1d,
    QuantizedConv2d,
    QuantizedConv3d,
    QuantizedConvTranspose,
)
from bitlathe.nn._layer import QuantizedLayer
from bitlathe.nn._linear import QuantizedEmbedding, QuantizedLinear
from bitlathe.nn._recurrent import QuantizedRecurrent

# Below this, a call takes longer than the float product.
_FEWEST_WEIGHTS = 4096
# The kernels make this many outputs at a time, and short sums do not repay quantizing the input.
_FEWEST_CHANNELS = 16
# Each group of inputs has a range of its own, so one large value then coarsens only its neighbours.
_LONGEST_WHOLE_ROW = 1024
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNKNOWN_SETTINGS = ("max_norm", "proj_size", "bias_k", "add_zero_attn")


def quantized_kinds() -> dict[type, Callable[..., Any]]:
    """Each takes the float layer, a scheme and the activations."""
    kinds: dict[type, Callable[..., Any]] = {
        nn.Linear: QuantizedLinear,
        nn.Embedding: QuantizedEmbedding,
        nn.Conv1d: QuantizedConv1d,
        nn.Conv2d: QuantizedConv2d,
        nn.Conv3d: QuantizedConv3d,
        nn.ConvTranspose1d: QuantizedConvTranspose,
        nn.ConvTranspose2d: QuantizedConvTranspose,
        nn.ConvTranspose3d: QuantizedConvTranspose,
        nn.LSTM: QuantizedRecurrent,
        nn.GRU: QuantizedRecurrent,
        nn.MultiheadAttention: QuantizedMultiheadAttention,
    }
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        kinds[utilities.Conv1D] = functools.partial(QuantizedLinear, transposed=True)
    return kinds


def is_plain(module: nn.Module) -> bool:
    """Whether it runs as its class says."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def why_it_would_break(layer: nn.Module) -> str | None:
    if type(layer) not in quantized_kinds():
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if not all(map(is_plain, layer.modules())):
        return "it has hooks or a forward of its own"
    for name in _UNKNOWN_SETTINGS:
        if torch.is_tensor(value := getattr(layer, name, None)) or value:
            return f"there is no kernel for its {name}"
    for weight in [layer.weight] if hasattr(layer, "weight") else layer.parameters():
        if type(weight) is not nn.Parameter or weight.dtype not in _FLOATS or not weight.is_cpu:
            return f"its weight is a {type(weight).__name__} of {weight.dtype} on {weight.device}"
        if not weight.numel():
            return "it has no weights"
    return None


def why_it_would_be_slower(quantized: nn.Module) -> str | None:
    """Goes by its largest matrix."""
    parts = [it for it in quantized.modules() if isinstance(it, QuantizedLayer)]
    largest = max(parts, key=lambda it: torch.Size(it._shape).numel())
    weights, rows = torch.Size(largest._shape).numel(), largest._shape[0]
    outputs, inputs = rows // getattr(largest, "groups", 1), weights // rows
    if min(outputs, inputs) < _FEWEST_CHANNELS:
        return f"products of {inputs} by {outputs} are too narrow to gain speed"
    return f"{weights} weights are too few to gain speed" if weights < _FEWEST_WEIGHTS else None


def is_narrow(scheme: str) -> bool:
    """Whether its weights take clearly less than a byte each."""
    zeros = _core.Tensor(torch.zeros(1, 256).numpy(), "f32")
    probe = _core.quantize(zeros, _core.Scheme(_core.Scheme(scheme).dtype), _core.Context(1, 0))
    return bool(probe.storage.size < 256)


def layer_scheme(scheme: str, matrix: torch.Tensor, is_calibrated: bool = False) -> str:
    """Gives a scheme that does not say what shares a scale the usual choice for such a layer."""
    parsed = _core.Scheme(scheme)
    usual = _core.layer_granularity(parsed, matrix.ndim)
    is_settled = parsed.granularity != "tensor" or "tensor" in scheme.lower() or usual == "tensor"
    is_long = matrix.ndim == 2 and matrix.shape[1] > _LONGEST_WHOLE_ROW
    if is_calibrated and is_long and parsed.dtype in ("int8", "uint8"):
        usual = "group:256"
    return scheme if is_settled else f"{scheme},{usual}"
