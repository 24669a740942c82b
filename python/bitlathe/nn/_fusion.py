"""Has layers do the batch norms and activations that follow them, where that is provably the same.

The proof has two parts. A module's `forward` is traced without values, which fails if they could
steer it, and must use the layer's result for that one step alone. A run of the model must then call
these modules only from there, and give the same outputs. The state_dict does not change.
"""

import copy
import inspect
import operator
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx
from torch import nn

from bitlathe.nn._convolutions import QuantizedConv1d, QuantizedConv2d, QuantizedConv3d
from bitlathe.nn._kinds import is_plain
from bitlathe.nn._layer import QuantizedLayer
from bitlathe.nn._linear import QuantizedLinear

# Each kind of layer that can take further steps, with the batch norm that can be among them.
_NORMS = {
    QuantizedLinear: None,
    QuantizedConv1d: nn.BatchNorm1d,
    QuantizedConv2d: nn.BatchNorm2d,
    QuantizedConv3d: nn.BatchNorm3d,
}
_CLAMPS = (nn.ReLU, nn.ReLU6, nn.Hardtanh)

#: Names of modules: a layer and the steps that it takes on, or a ReLU that may work in place.
Chain = list[str]


class FusedBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Keeps a batch norm's state, and passes its input on: the layer before it does the work."""

    def __init__(self, norm: nn.Module) -> None:
        self.__setstate__(vars(norm))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input

    def gain_and_offset(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each channel."""
        gain = (self.running_var.float() + self.eps).rsqrt()
        gain = gain if self.weight is None else gain * self.weight.detach()
        offset = -self.running_mean * gain
        return gain, offset if self.bias is None else offset + self.bias.detach()

    def _tell_users(self) -> None:
        for layer in list(self.users) if self.running_var.is_cpu else ():
            layer._refresh()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._tell_users()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._tell_users()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "users": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "users": weakref.WeakSet()})


class FusedActivation(nn.Identity):
    """Stands where a ReLU or another clamp was. The layer before it does the work."""


class _ChildrenAsLeaves(torch.fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _traced_nodes(module: nn.Module) -> list[torch.fx.Node]:
    """None, if what it does may depend on its arguments."""
    parameters = inspect.signature(module.forward).parameters.values()
    if any(it.default is not it.empty or it.kind > it.POSITIONAL_OR_KEYWORD for it in parameters):
        return []
    # Tracing may set attributes.
    twin = copy.copy(module)
    twin._buffers, twin._parameters = dict(module._buffers), dict(module._parameters)
    try:
        return list(_ChildrenAsLeaves().trace(twin).nodes)
    except Exception:
        return []


def _chains_in(parent: nn.Module) -> Iterator[Chain]:
    """With names within the parent."""
    kinds = {type(child) for child in parent.children()}
    if not is_plain(parent) or not kinds & {*_CLAMPS, *_NORMS.values()}:
        return
    nodes = _traced_nodes(parent)
    calls = [node for node in nodes if node.op == "call_module" and "." not in node.target]
    counts = Counter(node.target for node in calls)
    modules = {it: parent.get_submodule(it.target) for it in calls if counts[it.target] == 1}
    modules = {node: module for node, module in modules.items() if is_plain(module)}

    def sole_reader(node: torch.fx.Node, kinds: Any) -> torch.fx.Node | None:
        reader = next(iter(node.users)) if len(node.users) == 1 else None
        return reader if reader in modules and type(modules[reader]) in kinds else None

    for node in nodes:
        chain = [node]
        if type(modules.get(node)) in _NORMS:
            norm = sole_reader(node, [_NORMS[type(modules[node])]])
            chain += [norm] if norm and modules[norm].running_var is not None else []
            chain += filter(None, [sole_reader(chain[-1], _CLAMPS)])
            if len(chain) > 1:
                yield [it.target for it in chain]
        # The sum of a residual block, which nothing else reads.
        is_sum = node.target in (operator.add, operator.iadd) and node.args[0] in modules
        if is_sum and (clamp := sole_reader(node, _CLAMPS)) and not modules[clamp].inplace:
            yield [clamp.target]


def find_chains(model: nn.Module, run: Any) -> list[Chain]:
    """`run` runs the model once."""
    places = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    found = [
        (parent, [f"{name}.{it}" if name else it for it in chain])
        for name, parent in model.named_modules()
        for chain in _chains_in(parent)
    ]
    calls: Counter[int] = Counter()
    hooks = [
        it.register_forward_pre_hook(lambda it, _: calls.update([id(it)])) for it in model.modules()
    ]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return [
        chain
        for parent, chain in found
        if all(
            places[id(it)] == 1 and calls[id(it)] == calls[id(parent)] > 0
            for it in map(model.get_submodule, chain)
        )
    ]


def fuse(model: nn.Module, chain: Chain) -> None:
    layer = model.get_submodule(chain[0])
    if not isinstance(layer, QuantizedLayer):
        layer.inplace = True
        return
    for name in chain[1:]:
        step = model.get_submodule(name)
        if isinstance(step, _CLAMPS):
            layer._bounds = getattr(step, "min_val", 0.0), getattr(step, "max_val", torch.inf)
            replace(model, name, FusedActivation().eval())
        else:
            # Not as a child, which would store its state twice.
            layer.__dict__["_norm"] = FusedBatchNorm(step)
            replace(model, name, layer._norm)
    layer._refresh()


def unfuse(layer: QuantizedLayer) -> None:
    """For a model that does not have the fused steps."""
    for name in ("_norm", "_bounds", "_puts_channels_last"):
        layer.__dict__.pop(name, None)
    layer._refresh()


def replace(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    model.get_submodule(parent)._modules[child] = module
