"""The PyTorch layers that `bitlathe.quantize(model)` puts in place of float ones.

Importing this also registers their operators, which a program from torch.export needs.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("bitlathe.nn needs PyTorch: pip install torch") from error

from bitlathe.nn._attention import QuantizedMultiheadAttention
from bitlathe.nn._convolutions import (
    QuantizedConv1d,
    QuantizedConv2d,
    QuantizedConv3d,
    QuantizedConvTranspose,
)
from bitlathe.nn._fusion import FusedActivation, FusedBatchNorm
from bitlathe.nn._layer import QuantizedLayer
from bitlathe.nn._linear import QuantizedEmbedding, QuantizedLinear
from bitlathe.nn._recurrent import QuantizedRecurrent

__all__ = [
    "FusedActivation",
    "FusedBatchNorm",
    "QuantizedConv1d",
    "QuantizedConv2d",
    "QuantizedConv3d",
    "QuantizedConvTranspose",
    "QuantizedEmbedding",
    "QuantizedLayer",
    "QuantizedLinear",
    "QuantizedMultiheadAttention",
    "QuantizedRecurrent",
]

# Pickles then name the classes by where they are public, not by the files that hold them.
for _name in __all__:
    globals()[_name].__module__ = __name__
