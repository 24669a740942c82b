"""The layers of a model that are quantized, in groups that share their fate."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from bitlathe._arrays import borrow
from bitlathe._errors import Error
from bitlathe._tensor import Activations
from bitlathe.nn import _kinds as kinds
from bitlathe.nn._layer import QuantizedLayer
from bitlathe.nn._linear import QuantizedEmbedding


@dataclass
class Unit:
    """One layer, or several that are tied to one weight."""

    floats: dict[str, nn.Module]
    layers: dict[str, Any]

    def parts(self) -> list[tuple[QuantizedLayer, torch.Tensor]]:
        return [it for name, layer in self.layers.items() for it in layer._parts(self.floats[name])]

    @property
    def is_table(self) -> bool:
        return any(isinstance(it, QuantizedEmbedding) for it in self.layers.values())

    def round_plainly(self, scheme: str) -> None:
        # An embedding gains no speed from fewer bits, and all else rests on it.
        scheme = "int8" if self.is_table and kinds.is_narrow(scheme) else scheme
        for part, matrix in self.parts():
            part._fitted = {}
            if part._owns_weight:
                part._packed.set(borrow(matrix), kinds.layer_scheme(scheme, matrix))


def empty_unit(floats: dict[str, nn.Module], activations: Activations) -> Unit:
    known = kinds.quantized_kinds()
    layers = {name: known[type(it)](it, None, activations) for name, it in floats.items()}
    owner, *others = sorted(layers.values(), key=lambda it: not isinstance(it, QuantizedEmbedding))
    for layer in others:
        layer._tie_to(owner)
        layer._takes_float_state = owner._takes_float_state = True
    return Unit(floats, layers)


def _excluded(model: nn.Module, exclude: str | Iterable[str | type]) -> set[int]:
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


def find_units(
    model: nn.Module,
    scheme: str,
    exclude: str | Iterable[str | type],
    activations: Activations,
    only_faster: bool,
) -> tuple[list[Unit], dict[str, str]]:
    """They are rounded plainly. Also gives the reason for each layer that is left."""
    excluded, modules = _excluded(model, exclude), dict(model.named_modules())
    owners = defaultdict(list)
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(name)

    def objection(layer: nn.Module) -> str | None:
        is_excluded = any(id(it) in excluded for it in layer.modules())
        return "excluded" if is_excluded else kinds.why_it_would_break(layer)

    def unit_for(name: str, layer: nn.Module) -> Unit | str:
        if reason := objection(layer):
            return reason
        matrices = [it for it in layer.parameters(recurse=False) if it.ndim > 1]
        tied = {it: modules[it] for weight in matrices for it in owners[id(weight)]}
        for other, module in tied.items():
            can_share = all(type(it) in (nn.Linear, nn.Embedding) for it in (layer, module))
            if other != name and (not can_share or objection(module)):
                return f"its weight is tied to {other or 'the model'}"
        unit = empty_unit(tied, activations)
        if only_faster and (reason := kinds.why_it_would_be_slower(unit.layers[name])):
            return reason
        try:
            unit.round_plainly(scheme)
        except Error as error:
            if error.code == "NonFinite":
                raise Error(f"{name}.weight: {error}", error.code) from None
            return str(error)
        return unit

    units, skipped = [], {}
    replaced: set[int] = set()
    for name, layer in modules.items():
        if id(layer) in replaced or not isinstance(layer, tuple(kinds.quantized_kinds())):
            continue
        if isinstance(unit := unit_for(name, layer), str):
            skipped[name] = unit
        else:
            units.append(unit)
            replaced.update(id(inner) for it in unit.floats.values() for inner in it.modules())
    return units, skipped


def copy_with(model: nn.Module, units: Iterable[Unit]) -> nn.Module:
    """A copy for inference, which has those very layers."""
    # Copying takes what is here in place of an object, so float weights are never duplicated.
    memo = {id(unit.floats[name]): unit.layers[name] for unit in units for name in unit.floats}
    for module in model.modules():
        for value in vars(module).values():
            # Such as weight_norm leaves, and deepcopy refuses.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    result = copy.deepcopy(model, memo).eval()
    keep_off_fast_paths(result)
    return result


def keep_off_fast_paths(model: nn.Module) -> None:
    """nn.TransformerEncoder would hand its layers nested tensors."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder)
        if is_encoder and any(isinstance(it, QuantizedLayer) for it in module.modules()):
            module.use_nested_tensor = False
