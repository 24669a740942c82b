"""transformers' save_pretrained and from_pretrained, for models that hold quantized layers.

config.json lists those layers. On loading, each is made from the model's empty float layer, and a
holder takes its place while transformers reads the tensors.
"""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers import auto, base
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitlathe._errors import Error
from bitlathe._pickling import VERSION, check_version
from bitlathe.nn import _fusion as fusion
from bitlathe.nn._layer import FITTED_KEYS, QuantizedLayer
from bitlathe.nn._linear import LinearLayers
from bitlathe.nn._units import empty_unit, keep_off_fast_paths

_METHOD = "bitlathe"


class Settings(QuantizationConfigMixin):
    """`layers` has lists of the names that share a weight, and `fused` has chains. `fitted` gives,
    for a calibrated layer, the endings that lead from its name to those of its calibrated parts."""

    def __init__(self, **settings: Any) -> None:
        check_version(settings.get("version", VERSION), "the saved model")
        self.__dict__.update({"quant_method": _METHOD, "version": VERSION, **settings})


def _holder(layer: nn.Module, name: str, fitted: set[str]) -> nn.Module:
    """Has an empty buffer for each key of the layer's state_dict."""
    holder = nn.Module()
    if isinstance(layer, LinearLayers):
        keys = layer._float_keys[:1]
        for child, part in layer.named_children():
            holder.add_module(child, _holder(part, f"{name}.{child}", fitted))
    else:
        keys = [*layer._state_keys(), "weight", *(FITTED_KEYS if name in fitted else ())]
    for key in keys:
        dtype = torch.uint8 if "weight" in key else torch.float32
        holder.register_buffer(key, torch.empty(0, dtype=dtype))
    if not hasattr(holder, "bias"):
        holder.bias = None
    return holder


class _Quantizer(base.HfQuantizer):
    requires_calibration = True
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True


class Loader(_Quantizer):
    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        """Spares the holders' buffers the check of their shape."""
        return param_name in self._held

    def _present(self, model: Any, names: list[str]) -> list[str]:
        """The model may be loaded with another head than it was saved with, or with none."""
        prefix = f"{model.base_model_prefix}."
        choices = [(name, name.removeprefix(prefix), prefix + name) for name in names]
        found = [next((it for it in each if it in self._floats), None) for each in choices]
        return [it for it in found if it is not None]

    def _with_tied_heads(self, model: Any, group: list[str]) -> list[str]:
        """Adds those that the saved model did not have."""
        for pair in model.all_tied_weights_keys.items():
            head, table = (key.removesuffix(".weight") for key in pair)
            is_new = head not in group and type(self._floats.get(head)) is nn.Linear
            group = [*group, head] if table in group and is_new else group
        return group

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        settings = self.quantization_config
        self._floats = dict(model.named_modules(remove_duplicate=False))
        self._layers: dict[str, nn.Module] = {}
        fitted: set[str] = set()
        for saved in settings.layers:
            if group := self._with_tied_heads(model, self._present(model, saved)):
                floats = {name: self._floats[name] for name in group}
                self._layers |= empty_unit(floats, settings.activations).layers
                fitted.update(group[0] + ending for ending in settings.fitted.get(saved[0], ()))
        # A module may be in several places.
        names = {id(self._floats[name]): name for name in self._layers}
        self._places = {at: names[id(it)] for at, it in self._floats.items() if id(it) in names}
        holders = {name: _holder(layer, name, fitted) for name, layer in self._layers.items()}
        self._held: set[str] = set()
        for place, name in self._places.items():
            fusion.replace(model, place, holders[name])
            self._held.update(holders[name].state_dict(prefix=f"{place}."))
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {a: b for a, b in ties if not self._held & {a, b}}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, layer in self._layers.items():
            state = model.get_submodule(name).state_dict()
            if absent := [key for key, it in state.items() if not it.numel() and key != "weight"]:
                raise Error(f"the saved model lacks {name}.{absent[0]}", "BadFile")
            layer.load_state_dict(state)
        for place, name in self._places.items():
            fusion.replace(model, place, self._layers[name])
        saved = self.quantization_config.fused
        chains = [found for it in saved if len(found := self._present(model, it)) == len(it)]
        for chain in chains:
            fusion.fuse(model, chain)
        for name in self._present(model, self.quantization_config.channels_last):
            model.get_submodule(name)._puts_channels_last = True
        keep_off_fast_paths(model)
        prepare_for_saving(model, chains)
        return model


class Saver(_Quantizer):
    """An outer and an inner model may share one config, so it is told only as one is saved."""

    def __init__(self, chains: list[fusion.Chain]) -> None:
        super().__init__(Settings())
        self.chains = chains

    def get_state_dict_and_metadata(self, model: Any, **_: Any) -> tuple[Any, dict[str, str]]:
        parts = {name: it for name, it in model.named_modules() if isinstance(it, QuantizedLayer)}
        groups: dict[int, list[str]] = {}
        fitted: dict[str, list[str]] = {}
        for name, part in parts.items():
            owner = name.rpartition(".")[0]
            if isinstance(whole := model.get_submodule(owner), LinearLayers):
                groups[id(whole)] = [owner]
            else:
                groups.setdefault(id(part._packed), []).append(owner := name)
            if part._fitted:
                fitted.setdefault(owner, []).append(name.removeprefix(owner))
        reordered = [name for name, it in parts.items() if vars(it).get("_puts_channels_last")]
        model.config.quantization_config = Settings(
            activations=next(iter(parts.values())).activations,
            layers=list(groups.values()),
            fitted=fitted,
            fused=self.chains,
            channels_last=reordered,
        )
        # Of a module in two places. safetensors refuses tensors that share their memory.
        places = dict(model.named_modules(remove_duplicate=False))
        again = {name for name in places.keys() - parts if isinstance(places[name], QuantizedLayer)}
        state = model.state_dict().items()
        return {key: it.clone() if key.rpartition(".")[0] in again else it for key, it in state}, {}


def prepare_for_saving(model: nn.Module, chains: list[fusion.Chain]) -> None:
    """Does so for each model of transformers within `model` that has a quantized layer."""
    for name, module in model.named_modules():
        is_pretrained = isinstance(module, transformers.PreTrainedModel)
        if is_pretrained and any(isinstance(it, QuantizedLayer) for it in module.modules()):
            prefix = f"{name}." if name else ""
            own = [chain for chain in chains if chain[0].startswith(prefix)]
            module.hf_quantizer = Saver(
                [[it.removeprefix(prefix) for it in chain] for chain in own]
            )
            # The keys keep the names that the modules have.
            module._weight_conversions = []


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[_METHOD] = Settings
auto.AUTO_QUANTIZER_MAPPING[_METHOD] = Loader
