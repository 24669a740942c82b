"""Which layers of a PyTorch model are quantized, and the copy that has them."""

import copy
import sys
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from bitlathe import _core
from bitlathe._errors import Error
from bitlathe._tensor import Activations, activations_named
from bitlathe.nn import QuantizedConv2d, QuantizedLayer, QuantizedLinear

# Below this, a call takes longer than the float product.
_FEWEST_WEIGHTS = 4096
# The kernels make this many outputs at a time, and short sums do not repay quantizing the input.
_FEWEST_CHANNELS = 16
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _layer_types() -> Any:
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (torch.nn.Linear, torch.nn.Conv2d, *([utilities.Conv1D] if utilities else []))


def _excluded(model: torch.nn.Module, exclude: str | Iterable[str | type]) -> set[int]:
    found: set[int] = set()
    for rule in [exclude] if isinstance(exclude, str | type) else exclude:
        matches = [
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if (fnmatchcase(name, rule) if isinstance(rule, str) else isinstance(module, rule))
        ]
        if not matches and isinstance(rule, str):
            raise Error(f'exclude has "{rule}", which matches none of model.named_modules()')
        found.update(id(inner) for module in matches for inner in module.modules())
    return found


def _why_it_would_break(layer: torch.nn.Module) -> str | None:
    if type(layer) not in _layer_types():
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks or a forward of its own"
    weight = layer.weight
    if type(weight) is not torch.nn.Parameter or weight.dtype not in _FLOATS or not weight.is_cpu:
        return f"its weight is a {type(weight).__name__} of {weight.dtype} on {weight.device}"
    return None if weight.numel() else "it has no weights"


def _why_it_would_be_slower(layer: torch.nn.Module) -> str | None:
    weight = layer.weight
    outputs, inputs = weight.shape[0] // getattr(layer, "groups", 1), weight[0].numel()
    if min(outputs, inputs) < _FEWEST_CHANNELS:
        return f"products of {inputs} by {outputs} are too narrow to gain speed"
    if weight.numel() < _FEWEST_WEIGHTS:
        return f"{weight.numel()} weights are too few to gain speed"
    return None


def _layer_scheme(scheme: str, layer: torch.nn.Module) -> str:
    """Gives a scheme that does not say what shares a scale the usual choice for such a layer."""
    parsed = _core.Scheme(scheme)
    usual = _core.layer_granularity(parsed, layer.weight.ndim)
    is_settled = parsed.granularity != "tensor" or "tensor" in scheme.lower() or usual == "tensor"
    return scheme if is_settled else f"{scheme},{usual}"


def _quantized(layer: torch.nn.Module, scheme: str, activations: Activations) -> QuantizedLayer:
    scheme = _layer_scheme(scheme, layer)
    if isinstance(layer, torch.nn.Conv2d):
        return QuantizedConv2d(layer, scheme, activations)
    transposed = not isinstance(layer, torch.nn.Linear)
    return QuantizedLinear(layer, scheme, activations, transposed=transposed)


def quantize_module(
    model: torch.nn.Module,
    scheme: str,
    exclude: str | Iterable[str | type] = (),
    activations: Activations = "auto",
    only_faster: bool = True,
) -> torch.nn.Module:
    _core.Scheme(scheme)
    activations_named(activations)
    excluded = _excluded(model, exclude)
    owners = defaultdict(list)
    # Copying takes what is here in place of an object, so float weights are never duplicated.
    replacements: dict[int, Any] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(name)
        for value in vars(module).values():
            # Such as weight_norm leaves, and deepcopy refuses.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                replacements[id(value)] = value.detach().clone()

    report: dict[str, Any] = {"quantized": {}, "skipped": {}, "float_bytes": 0, "bytes": 0}
    for name, layer in model.named_modules():
        if not isinstance(layer, _layer_types()):
            continue
        reason = "excluded" if id(layer) in excluded else _why_it_would_break(layer)
        if not reason and (others := [it for it in owners[id(layer.weight)] if it != name]):
            reason = f"its weight is tied to {others[0] or 'the model'}"
        if not reason and only_faster:
            reason = _why_it_would_be_slower(layer)
        if not reason:
            try:
                quantized = replacements[id(layer)] = _quantized(layer, scheme, activations)
            except Error as error:
                if error.code == "NonFinite":
                    raise Error(f"{name}.weight: {error}", error.code) from None
                reason = str(error)
        if reason:
            report["skipped"][name] = reason
            continue
        report["quantized"][name] = quantized.scheme
        report["float_bytes"] += sum(each.nbytes for each in layer.parameters())
        report["bytes"] += quantized.nbytes

    result = copy.deepcopy(model, replacements).eval()
    result.quantization_report = report
    return result
