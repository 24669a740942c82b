"""Runs a quantized layer on its float weights, to observe it or to try the model without it."""

from collections.abc import Callable
from typing import Any

import torch

from bitlathe._arrays import borrow
from bitlathe.nn._kernel import Kernel, Steps, pack
from bitlathe.nn._layer import QuantizedLayer, scale_columns


class FloatKernel:
    """Is called as a Kernel is. `observe` is given what the matrix multiplies."""

    def __init__(self, layer: QuantizedLayer, matrix: torch.Tensor) -> None:
        self.layer, self.matrix, self.geometry = layer, matrix, layer._packed.geometry
        self.bias = None if layer._adds_own_bias else layer.bias
        self.groups = self.geometry.groups if self.geometry else 1
        self.observe: Callable[[FloatKernel, torch.Tensor], None] | None = None

    def __call__(self, operator: str, *arguments: Any) -> torch.Tensor:
        if operator == "weight":
            scale = self.layer._fitted.get("input_scale")
            return self.matrix if scale is None else scale_columns(self.matrix, 1 / scale)
        if operator == "rows":
            return torch.nn.functional.embedding(arguments[0], self.matrix)
        if operator == "recurrence":
            packed = pack(borrow(self.matrix.float()), None)
            result = Kernel(packed, self.matrix.shape, None, Steps(bias=self.bias))(
                operator, *arguments
            )
            if self.observe:
                self.observe(self, result[: len(arguments[0])])
            return result
        if self.observe:
            self.observe(self, *arguments)
        if self.geometry is None:
            return torch.nn.functional.linear(*arguments, self.matrix, self.bias)
        return torch.nn.functional.conv2d(*arguments, self.matrix, self.bias, *self.geometry)

    def vectors(self, input: torch.Tensor, most: int, generator: torch.Generator) -> torch.Tensor:
        """Some of those that the rows multiply, as f32 [count, channels, taps]. All are finite."""
        if self.geometry is None:
            windows = input.reshape(-1, 1, 1, input.shape[-1])
        else:
            stride, (top, left), dilation, _ = self.geometry
            windows = torch.nn.functional.pad(input, (left, left, top, top))
            for axis in (0, 1):
                reach = (self.matrix.shape[2 + axis] - 1) * dilation[axis] + 1
                windows = windows.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
            windows = windows.movedim(1, 3)
        positions = windows.shape[:3]
        chosen = torch.randperm(positions.numel(), generator=generator)[:most]
        picked = windows[torch.unravel_index(chosen, positions)].float()
        picked = picked.reshape(*picked.shape[:2], picked.shape[2:].numel())
        return picked[picked.sum((1, 2)).isfinite()]
