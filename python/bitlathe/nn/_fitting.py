"""Fits layers to what they multiply: smoothing, error feedback and bias correction."""

from collections.abc import Iterator, Sequence

import torch

from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._tensor import activations_named
from bitlathe.nn._batches import Batch
from bitlathe.nn._float_kernel import FloatKernel
from bitlathe.nn._kernel import torch_context
from bitlathe.nn._kinds import layer_scheme
from bitlathe.nn._search import in_float
from bitlathe.nn._units import Unit

# For each layer, over all batches. More take time and change its Hessian little.
_VECTORS = 8192
# A larger model is run again for each further share of its layers.
_HESSIAN_BYTES = 1 << 31
_BYTES_PER_COLUMN = 4 * 1536


def _shares(kernels: list[FloatKernel]) -> Iterator[list[FloatKernel]]:
    share: list[FloatKernel] = []
    columns = 0
    for kernel in kernels:
        share.append(kernel)
        columns += kernel.groups * kernel.matrix[0].numel()
        if columns * _BYTES_PER_COLUMN >= _HESSIAN_BYTES or kernel is kernels[-1]:
            yield share
            share, columns = [], 0


def _observed(
    model: torch.nn.Module, kernels: list[FloatKernel], batches: Sequence[Batch]
) -> dict[FloatKernel, _core.LayerCalibration]:
    generator, most = torch.Generator().manual_seed(0), -(-_VECTORS // len(batches))
    seen: dict[FloatKernel, _core.LayerCalibration] = {}

    def observe(kernel: FloatKernel, input: torch.Tensor) -> None:
        vectors = kernel.vectors(input, most, generator)
        if len(vectors) and kernel not in seen:
            seen[kernel] = _core.LayerCalibration(borrow(kernel.matrix), kernel.groups)
        if len(vectors):
            seen[kernel].update(vectors.flatten().numpy(), torch_context())

    for kernel in kernels:
        kernel.observe = observe
    for batch in batches:
        batch.run(model)
    for kernel in kernels:
        kernel.observe = None
    return seen


def fit(
    model: torch.nn.Module, units: Sequence[Unit], batches: Sequence[Batch], scheme: str
) -> None:
    """A layer that the batches never reach keeps its plain rounding, as tied layers do."""
    fitted = {}
    with in_float(units) as kernels:
        alone = [it for it in kernels if len(it.layer._packed.users) == 1]
        for share in _shares(alone if batches else []):
            for kernel, seen in _observed(model, share, batches).items():
                layer = kernel.layer
                mode = activations_named(layer.activations)
                own = layer_scheme(scheme, kernel.matrix, is_calibrated=True)
                options = _core.LayerOptions(_core.Scheme(own), mode)
                fitted[layer] = own, seen.fit(options, torch_context())
    for layer, (own, result) in fitted.items():
        layer._fitted = {
            "input_scale": torch.tensor(result.input_scales, dtype=torch.float32),
            "bias_correction": torch.tensor(result.bias_correction, dtype=torch.float32),
        }
        layer._packed.set(result.weight, own)
