"""A reader of bitlathe's quantized files, written from docs/tensor-files.md alone."""

import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import safetensors

NUMPY_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
SMALL_FLOATS = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}


def read_arrays(path):
    """The plain arrays and the metadata, through the containers' own libraries."""
    if path.suffix == ".npz":
        with np.load(path) as archive:
            arrays = dict(archive)
        text = arrays.pop("__metadata__", None)
        return arrays, {} if text is None else json.loads(text.tobytes())
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays = {
        name: np.frombuffer(array["data"], NUMPY_TYPES[array["dtype"]]).reshape(array["shape"])
        for name, array in safetensors.deserialize(path.read_bytes())
    }
    return arrays, metadata


@dataclass
class Quantized:
    """Each parameter is spread to the shape of the codes."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    offset: np.ndarray

    def values(self):
        return (self.codes - self.zero_point) * self.scale + self.offset


def unpack(stored, kind, length):
    bits = 8 if kind.startswith("fp8") else int(kind[-1]) if "int" in kind else 4
    digits = np.unpackbits(stored.view(np.uint8), axis=-1, bitorder="little")[..., : length * bits]
    fields = digits.reshape(*stored.shape[:-1], length, bits) @ (1 << np.arange(bits))
    if kind in SMALL_FLOATS:
        return fields.astype(np.uint8).view(SMALL_FLOATS[kind]).astype(np.float32)
    if kind.startswith("int"):
        fields -= (fields >> (bits - 1)) << bits
    return fields.astype(np.float32)


def spread(array, granularity, shape):
    kind, *numbers = granularity.split(":")
    if kind == "channel":
        sizes = [1] * len(shape)
        sizes[int(numbers[0]) if numbers else 0] = -1
        array = array.reshape(sizes)
    elif kind == "group":
        axis = int(numbers[1]) if len(numbers) == 2 else -1
        array = array.take(np.arange(shape[axis]) // int(numbers[0]), axis)
    return np.broadcast_to(array.astype(np.float32), shape)


def read_quantized(path, name):
    arrays, metadata = read_arrays(path)
    assert metadata["bitlathe.version"] == "1"
    entry = json.loads(metadata["bitlathe.tensors"])[name]
    kind, shape = entry["type"], entry["shape"]
    scale = arrays[entry["scale"]]
    if kind == "mxfp4":
        scale = scale.view(ml_dtypes.float8_e8m0fnu)
    if kind == "nvfp4":
        scale = scale.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        scale = scale / arrays[entry["scale_divisor"]]
    others = [
        arrays[entry[part]] if part in entry else np.zeros(scale.shape)
        for part in ("zero_point", "offset")
    ]
    return Quantized(
        unpack(arrays[name], kind, shape[-1]),
        *(spread(array, entry["granularity"], shape) for array in (scale, *others)),
    )
