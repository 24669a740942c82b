"""Quantizes arrays, PyTorch models and model files, and computes on the results.

>>> import numpy as np, bitlathe
>>> weights = bitlathe.quantize(np.eye(4, dtype=np.float32), "int8")
>>> np.ones(4, np.float32) @ weights
array([1., 1., 1., 1.], dtype=float32)
"""

from bitlathe import _core
from bitlathe._calibration import CalibrationData, load_statistics, save_statistics
from bitlathe._commands import (
    calibrate_file,
    compare_files,
    dequantize_file,
    inspect_file,
    list_schemes,
    quantize_file,
)
from bitlathe._errors import Error
from bitlathe._hessian import Hessian
from bitlathe._quantize import ErrorMeasures, load, measure_error, quantize, save
from bitlathe._tensor import QuantizedTensor, matmul
from bitlathe._threads import get_num_threads, set_num_threads
from bitlathe._transformers_hook import teach_transformers as _teach_transformers

__version__: str = _core.version()
__all__ = [
    "CalibrationData",
    "Error",
    "ErrorMeasures",
    "Hessian",
    "QuantizedTensor",
    "calibrate_file",
    "compare_files",
    "dequantize_file",
    "get_num_threads",
    "inspect_file",
    "list_schemes",
    "load",
    "load_statistics",
    "matmul",
    "measure_error",
    "quantize",
    "quantize_file",
    "save",
    "save_statistics",
    "set_num_threads",
]

# Pickles then name the classes by where they are public, not by the files that hold them.
for _type in (CalibrationData, Error, ErrorMeasures, Hessian, QuantizedTensor):
    _type.__module__ = __name__

_teach_transformers()
