"""The operators that stand for kernels in torch.compile and torch.export.

Each takes Kernel.stored(), and `sizes`: the weight's shape, then for a convolution its stride,
padding and dilation. Exported programs name them, so their schemas never change.
"""

from collections.abc import Callable
from typing import Any

import torch

from bitlathe.nn._kernel import Kernel, refuse_gradient

_LIBRARY = torch.library.Library("bitlathe", "DEF")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema + " -> Tensor")
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(f"bitlathe::{name}", fake, lib=_LIBRARY)


def _fail_on_backward(name: str) -> None:
    """The error must wait until gradients are computed, as compiling traces them in any case."""

    def keep_inputs(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.count = len(inputs)

    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        refused = torch.ops.bitlathe.gradient(gradient, *ctx.saved_tensors)
        return None, None, refused, *[None] * (ctx.count - 3)

    torch.library.register_autograd(
        f"bitlathe::{name}", backward, setup_context=keep_inputs, lib=_LIBRARY
    )


def _product(stored: torch.Tensor, sizes: list[int], input: torch.Tensor) -> torch.Tensor:
    if len(sizes) == 2:
        return Kernel.of(stored).run_product(input)
    layout = torch.channels_last
    output = Kernel.of(stored).run_product(input.contiguous(memory_format=layout))
    return output.contiguous(memory_format=layout)


def _fake_product(stored: torch.Tensor, sizes: list[int], input: torch.Tensor) -> torch.Tensor:
    if len(sizes) == 2:
        return input.new_empty(*input.shape[:-1], sizes[0])
    extent = []
    for axis in (2, 3):
        taps, stride, padding, dilation = sizes[axis::2]
        extent.append((input.shape[axis] + 2 * padding - (taps - 1) * dilation - 1) // stride + 1)
    return input.new_empty(input.shape[0], *extent, sizes[0]).permute(0, 3, 1, 2)


_define("product(Tensor stored, int[] sizes, Tensor input)", _product, _fake_product)
_define(
    "rows(Tensor stored, int[] sizes, Tensor ids)",
    lambda stored, sizes, ids: Kernel.of(stored).run_rows(ids),
    lambda stored, sizes, ids: ids.new_empty(*ids.shape, sizes[1], dtype=torch.float32),
)
_define(
    "recurrence(Tensor stored, int[] sizes, Tensor gates, Tensor state, Tensor batch_sizes, "
    "bool backwards)",
    lambda stored, sizes, *rest: Kernel.of(stored).run_recurrence(*rest),
    lambda stored, sizes, gates, state, *rest: gates.new_empty(
        gates.shape[0] + state.shape[0], sizes[1]
    ),
)
_define(
    "weight(Tensor stored, int[] sizes)",
    lambda stored, sizes: Kernel.of(stored).run_weight(),
    lambda stored, sizes: stored.new_empty(sizes[:4], dtype=torch.float32),
)
_define(
    "gradient(Tensor output, Tensor input)",
    lambda output, input: refuse_gradient(),
    lambda output, input: torch.empty_like(input),
)
_fail_on_backward("product")
_fail_on_backward("recurrence")
