"""Linear layers and embeddings, which hold their matrix alike and so can share it."""

from types import SimpleNamespace
from typing import Any

import torch

from bitlathe._tensor import Activations
from bitlathe.nn._layer import QuantizedLayer
from bitlathe.nn._weights import marker


class QuantizedLinear(QuantizedLayer):
    """In place of an nn.Linear, or with `transposed` of transformers' Conv1D.

    The scheme's axis 0 is the outputs.
    """

    _takes_float_state = False

    def __init__(
        self,
        layer: Any,
        scheme: str | None = "int8,channel",
        activations: Activations = "auto",
        *,
        transposed: bool = False,
    ) -> None:
        self._transposed = transposed
        super().__init__(layer, scheme, activations)
        self.out_features, self.in_features = self._shape
        if transposed:
            self.nf, self.nx = self._shape

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, scheme={self.scheme!r}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._kernel("product", input)

    def _matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.T if self._transposed else weight

    def _float_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        return self._matrix(matrix).contiguous()


class QuantizedEmbedding(QuantizedLayer):
    """In place of an nn.Embedding."""

    def __init__(
        self, layer: Any, scheme: str | None = "int8,channel", activations: Activations = "auto"
    ) -> None:
        super().__init__(layer, scheme, activations)
        self.num_embeddings, self.embedding_dim = self._shape
        self.padding_idx = layer.padding_idx

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, scheme={self.scheme!r}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._kernel("rows", input).to(self._float_dtype)


class LinearLayers(torch.nn.Module):
    """In place of a module with several matrices, each of which becomes a child of its own."""

    #: The attributes that are taken over.
    _settings: tuple[str, ...] = ()

    def __init__(
        self, layer: Any, scheme: str | None = "int8,channel", activations: Activations = "auto"
    ) -> None:
        super().__init__()
        for name in self._settings:
            setattr(self, name, getattr(layer, name))
        self.activations = activations
        for name, (weight, bias) in self._split(layer.state_dict()).items():
            part = QuantizedLinear(SimpleNamespace(weight=weight, bias=bias), scheme, activations)
            part._takes_float_state = True
            self.add_module(name, part)
        self._float_keys = [key for key, _ in layer.named_parameters(recurse=False)]
        self.eval()

    @property
    def scheme(self) -> str:
        return str(next(self.children()).scheme)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layers hold."""
        return sum(part.nbytes for part in self.children())

    def _split(self, state: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
        """From the float module's state_dict to each child's weight and bias."""
        raise NotImplementedError

    def _parts(self, layer: Any) -> list[tuple[QuantizedLayer, torch.Tensor]]:
        matrices = self._split(layer.state_dict())
        return [(part, matrices[name][0]) for name, part in self.named_children()]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + self._float_keys[0]] = marker()

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Hands on to the children what the first release stored in float."""
        own = {key[len(prefix) :]: state[key] for key in state if key.startswith(prefix)}
        known = (*self._float_keys, *self._modules)
        arguments[3].extend(prefix + key for key in own if key.split(".")[0] not in known)
        if not all(key in own and own[key].is_floating_point() for key in self._float_keys):
            return
        for name, (weight, bias) in self._split(own).items():
            state[f"{prefix}{name}.weight"] = weight
            if bias is not None:
                state[f"{prefix}{name}.bias"] = bias
