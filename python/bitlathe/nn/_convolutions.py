"""Convolutions of any rank, each run as one over a height and a width."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from bitlathe._tensor import Activations
from bitlathe.nn._kernel import Geometry
from bitlathe.nn._layer import QuantizedLayer

_SETTINGS = "in_channels out_channels kernel_size stride padding padding_mode dilation groups"


def _in_format_of(input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    has_channels_last = input.stride(1) == 1 and not input.is_contiguous()
    return output if has_channels_last else output.contiguous()


class _Convolution(QuantizedLayer):
    """Its result has the memory format of its input."""

    def __init__(
        self, layer: Any, scheme: str | None = "int8,channel", activations: Activations = "auto"
    ) -> None:
        for name in _SETTINGS.split():
            setattr(self, name, getattr(layer, name))
        # Before and after each axis, from the last.
        self._margins = margins = layer._reversed_padding_repeated_twice
        self._pads_first = (
            layer.padding_mode != "zeros" or margins[::2] != margins[1::2] or any(margins[4:])
        )
        super().__init__(layer, scheme, activations, self._geometry())

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, scheme={self.scheme!r}"
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.ndim == len(self.kernel_size) + 1:
            return self.forward(input[None])[0]
        if self._pads_first:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = torch.nn.functional.pad(input, self._margins, mode)
        return self._convolve(input)

    def _convolve(self, input: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _geometry(self) -> Geometry:
        padding = [0, 0] if self._pads_first else [0, *self._margins[::-2]]
        stride, dilation = (1, *self.stride), (1, *self.dilation)
        return Geometry(stride[-2:], tuple(padding[-2:]), dilation[-2:], self.groups)


class QuantizedConv1d(_Convolution):
    """In place of an nn.Conv1d."""

    def _matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.unsqueeze(2)

    def _convolve(self, input: torch.Tensor) -> torch.Tensor:
        return _in_format_of(input, self._kernel("product", input.unsqueeze(2)).squeeze(2))


class QuantizedConv2d(_Convolution):
    """In place of an nn.Conv2d. Its result has the memory format of its input.

    After calibration has shown that the model allows it, the channels always come last.
    """

    _takes_float_state = False
    _puts_channels_last = False

    def _convolve(self, input: torch.Tensor) -> torch.Tensor:
        if self._puts_channels_last and input.ndim == 4:
            return self._kernel("product", input.contiguous(memory_format=torch.channels_last))
        output = self._kernel("product", input)
        return _in_format_of(input, output) if torch.compiler.is_compiling() else output

    def _upgrade(self, geometry: Geometry | None = None) -> None:
        super()._upgrade(self._geometry())


class QuantizedConv3d(_Convolution):
    """In place of an nn.Conv3d. The slices that its kernel spans count as further channels."""

    def _matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.flatten(1, 2)

    def _convolve(self, input: torch.Tensor) -> torch.Tensor:
        reach = (self.kernel_size[0] - 1) * self.dilation[0] + 1
        slabs = input.unfold(2, reach, self.stride[0])[..., :: self.dilation[0]]
        images = slabs.permute(0, 2, 3, 4, 1, 5).flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
        output = self._kernel("product", images).unflatten(0, (input.shape[0], slabs.shape[2]))
        return _in_format_of(input, output.transpose(1, 2))


class QuantizedConvTranspose(_Convolution):
    """In place of an nn.ConvTranspose1d, 2d or 3d.

    One product gives what each input position adds at each tap, and those are then summed.
    """

    _adds_own_bias = True

    def __init__(
        self, layer: Any, scheme: str | None = "int8,channel", activations: Activations = "auto"
    ) -> None:
        self.output_padding = layer.output_padding
        super().__init__(layer, scheme, activations)

    def forward(self, input: torch.Tensor, output_size: Sequence[int] | None = None) -> Any:
        rank = len(self.kernel_size)
        settings = self.stride, self.padding, self.kernel_size, rank, self.dilation
        extra = torch.nn.ConvTranspose1d._output_padding(self, input, output_size, *settings)
        batch = input if input.ndim == rank + 2 else input[None]
        count, extent = batch.shape[0], batch.shape[2:]
        rows = batch.flatten(2).unsqueeze(2).contiguous(memory_format=torch.channels_last)
        shares = self._kernel("product", rows).squeeze(2).transpose(1, 2)
        outputs = self.out_channels // self.groups
        shares = shares.reshape(count, *extent, self.groups, math.prod(self.kernel_size), outputs)

        spans = [(extent[i] - 1) * self.stride[i] + 1 for i in range(rank)]
        sizes = [
            spans[i] + (self.kernel_size[i] - 1) * self.dilation[i] + extra[i] for i in range(rank)
        ]
        sums = shares.new_zeros(count, *sizes, self.groups, outputs)
        for tap, place in enumerate(itertools.product(*map(range, self.kernel_size))):
            starts = [place[i] * self.dilation[i] for i in range(rank)]
            window = [slice(starts[i], starts[i] + spans[i], self.stride[i]) for i in range(rank)]
            sums[(slice(None), *window)].add_(shares[..., tap, :])
        kept = [slice(self.padding[i], sizes[i] - self.padding[i]) for i in range(rank)]
        output = sums[(slice(None), *kept)].flatten(-2)
        output = output.contiguous() if self.bias is None else output + self.bias
        output = _in_format_of(batch, output.movedim(-1, 1))
        return output if input.ndim == rank + 2 else output[0]

    def _geometry(self) -> Geometry:
        return Geometry((1, 1), (0, 0), (1, 1), self.groups)

    def _matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """Its rows run over groups, taps and outputs."""
        by_group = weight.flatten(2).unflatten(0, (self.groups, -1))
        return by_group.permute(0, 3, 2, 1).flatten(0, 2)[..., None, None]

    def _float_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        by_group = matrix.view(self.groups, -1, self._float_shape[1], matrix.shape[1])
        return by_group.permute(0, 3, 2, 1).reshape(self._float_shape)
