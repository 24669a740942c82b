"""The library's arithmetic against ONNX's own cases, ml_dtypes, PyTorch, NumPy and gguf."""

import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from conftest import BUILD
from tensor_format import read_quantized
from torch.ao.quantization import observer

ONNX_CASES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
OUR_NAMES = {
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float4_e2m1fn": "fp4_e2m1",
    "float16": "f16",
    "bfloat16": "bf16",
} | {name: name for name in ("int2", "uint2", "int4", "uint4", "int8", "uint8")}
FLOAT_TYPES = [np.dtype(name) for name in OUR_NAMES if "float" in name]


@pytest.fixture
def library(tmp_path):
    def call(operation, argument, **arrays):
        np.savez(tmp_path / "in.npz", **arrays)
        files = [tmp_path / "in.npz", tmp_path / "out.npy"]
        subprocess.run([BUILD / "tensor_tool", operation, argument, *files], check=True)
        return np.load(tmp_path / "out.npy")

    return call


@pytest.fixture
def quantized(bitlathe, tmp_path):
    def call(array, scheme):
        np.save(tmp_path / "x.npy", array)
        bitlathe("quantize", tmp_path / "x.npy", "-o", tmp_path / "q.npz", "--scheme", scheme)
        return read_quantized(tmp_path / "q.npz", "arr_0")

    return call


def codes_of(array):
    """Integers as their numbers, and floats as their bits."""
    if "int" in array.dtype.name:
        return array.astype(np.int16)
    return array.view(f"u{array.itemsize}")


def onnx_cases(operator):
    for folder in sorted(ONNX_CASES.glob(f"test_{operator}*")):
        inputs, outputs = (
            [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in sorted(files)]
            for files in (folder.glob("*/input_*.pb"), folder.glob("*/output_*.pb"))
        )
        codes = inputs[0] if operator == "dequantizelinear" else outputs[0]
        if codes.dtype.name in OUR_NAMES:
            attributes = onnx.load(folder / "model.onnx").graph.node[0].attribute
            yield pytest.param(inputs, outputs, {a.name: a.i for a in attributes}, id=folder.name)


def onnx_arguments(codes, inputs, attributes):
    scale = inputs[1].astype(np.float32)
    zero_point = inputs[2].astype(np.int16) if len(inputs) == 3 else np.zeros(scale.shape, np.int16)
    axis = attributes.get("axis", 1)
    granularity = "tensor" if scale.size == 1 else f"channel:{axis}"
    if attributes.get("block_size"):
        granularity = f"group:{attributes['block_size']}:{axis}"
    return f"{OUR_NAMES[codes.dtype.name]},{granularity}", {
        "scale": scale,
        "zero_point": zero_point,
    }


def test_onnx_ships_its_cases():
    for operator in ("quantizelinear", "dequantizelinear", "dynamicquantizelinear"):
        assert len(list(onnx_cases(operator))) >= 3


@pytest.mark.parametrize(("inputs", "outputs", "attributes"), list(onnx_cases("quantizelinear")))
def test_onnx_quantize_linear(library, inputs, outputs, attributes):
    scheme, params = onnx_arguments(outputs[0], inputs, attributes)
    found = library("quantize", scheme, x=inputs[0], **params)
    np.testing.assert_array_equal(found, codes_of(outputs[0]))


@pytest.mark.parametrize(("inputs", "outputs", "attributes"), list(onnx_cases("dequantizelinear")))
def test_onnx_dequantize_linear(library, inputs, outputs, attributes):
    scheme, params = onnx_arguments(inputs[0], inputs, attributes)
    found = library("dequantize", scheme, x=codes_of(inputs[0]), **params)
    np.testing.assert_array_equal(codes_of(found.astype(outputs[0].dtype)), codes_of(outputs[0]))


@pytest.mark.parametrize(("inputs", "outputs", "_"), list(onnx_cases("dynamicquantizelinear")))
def test_onnx_dynamic_quantize_linear(quantized, inputs, outputs, _):
    found = quantized(inputs[0], "uint8,tensor")
    for ours, theirs in zip((found.codes, found.scale, found.zero_point), outputs, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def every_code(dtype):
    return np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}")


def assert_same_floats(found, expected):
    """By bits, but any NaN equals any other."""
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(found), numbers)
    np.testing.assert_array_equal(codes_of(found)[numbers], codes_of(expected)[numbers])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_code_decodes_as_in_ml_dtypes(library, dtype):
    codes = every_code(dtype)
    found = library("widen", OUR_NAMES[dtype.name], x=codes, scale=1.0, zero_point=0)
    assert_same_floats(found, codes.view(dtype).astype(np.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_tie_and_overflow_rounds_as_in_ml_dtypes(library, dtype):
    levels = every_code(dtype).view(dtype).astype(np.float64)
    levels = np.unique(np.abs(levels[np.isfinite(levels)]))
    # One more step, as if the format went on, gives the tie at which overflow starts.
    levels = np.append(levels, 2 * levels[-1] - levels[-2])
    points = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, [1e-45, 1e30, np.inf]])
    points = points.astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    points = np.concatenate(
        [points, -points, np.float32([np.nan] * (dtype.name != "float4_e2m1fn"))]
    )
    name = OUR_NAMES[dtype.name]
    assert_same_floats(library("narrow", name, x=points).view(dtype), points.astype(dtype))

    if dtype.itemsize == 1:
        finite = points[np.isfinite(points) & (points != 0)]
        found = library("quantize", name, x=finite, scale=1.0, zero_point=0)
        assert_same_floats(found.view(dtype), finite.clip(-levels[-2], levels[-2]).astype(dtype))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.qint8), ("uint8", torch.quint8)])
def test_given_parameters_agree_with_pytorch(library, name, dtype, axis):
    random = np.random.default_rng(1)
    x = (random.integers(-6000, 6000, (7, 33, 50)) / 512).astype(np.float32)
    count = 1 if axis is None else x.shape[axis]
    zero_point = random.integers(0, 64, count) * 2
    # PyTorch multiplies by 1 / scale, and may add the zero point before rounding. With powers of
    # two and even zero points that makes no difference, even at ties.
    powers = np.exp2(random.integers(-6, -2, count)).astype(np.float32)
    for scale in (powers, (powers * random.uniform(1, 2, count)).astype(np.float32)):
        if axis is None:
            theirs = torch.quantize_per_tensor(torch.tensor(x), scale[0], int(zero_point[0]), dtype)
        else:
            tensors = map(torch.tensor, (x, scale, zero_point))
            theirs = torch.quantize_per_channel(*tensors, axis, dtype)
        scheme = name if axis is None else f"{name},channel:{axis}"
        params = {"scale": scale, "zero_point": zero_point}
        codes = theirs.int_repr().numpy()
        differs = library("quantize", scheme, x=x, **params) != codes
        steps = np.moveaxis(np.moveaxis(x, axis or 0, -1) / scale.astype(float), -1, axis or 0)
        near_a_tie = np.abs(steps % 1 - 0.5) < 1e-4
        assert not (differs if scale is powers else differs & ~near_a_tie).any()
        found = library("dequantize", scheme, x=codes, **params)
        np.testing.assert_array_equal(found, theirs.dequantize().numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("uint8", {"dtype": torch.quint8}),
        ("int8,affine", {"dtype": torch.qint8}),
        ("uint4", {"dtype": torch.quint8, "quant_min": 0, "quant_max": 15}),
        ("int8", {"dtype": torch.qint8, "quant_min": -127, "quant_max": 127}),
    ],
)
def test_chosen_parameters_agree_with_pytorchs_observers(quantized, scheme, settings):
    x = np.random.default_rng(2).normal(np.linspace(-5, 5, 9), 1, (40, 9)).astype(np.float32)
    mapping = "symmetric" if scheme == "int8" else "affine"
    for granularity, make in {
        "tensor": observer.MinMaxObserver,
        "channel:1": lambda **options: observer.PerChannelMinMaxObserver(1, **options),
    }.items():
        qscheme = getattr(torch, f"per_{granularity.split(':')[0]}_{mapping}")
        watcher = make(qscheme=qscheme, **settings)
        watcher(torch.tensor(x))
        scale, zero_point = watcher.calculate_qparams()
        found = quantized(x, f"{scheme},{granularity}")
        np.testing.assert_array_equal(found.scale[0], np.broadcast_to(scale, 9))
        np.testing.assert_array_equal(found.zero_point[0], np.broadcast_to(zero_point, 9))


def test_mxfp4_agrees_with_gguf(quantized):
    x = np.random.default_rng(3).standard_t(4, (50, 96)).astype(np.float32)
    x *= np.exp2(np.arange(-100, 100, 4, dtype=np.float32))[:, None]
    kind = gguf.GGMLQuantizationType.MXFP4
    expected = gguf.dequantize(gguf.quantize(x, kind), kind)
    np.testing.assert_array_equal(quantized(x, "mxfp4").values(), expected)


def test_nvfp4_follows_its_definition_in_ml_dtypes(quantized):
    x = np.random.default_rng(4).standard_t(4, (50, 6, 16)).astype(np.float32)
    largest = np.abs(x).max(-1, keepdims=True)
    divisor = np.float32(448 * 6) / largest.max()
    scale = (divisor * (largest / 6)).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / divisor
    expected = (x / scale).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    np.testing.assert_array_equal(quantized(x, "nvfp4").values(), expected)


@pytest.mark.parametrize("bins", [100, 2048])
@pytest.mark.parametrize("growth", [np.linspace(1, 1000, 1000), np.geomspace(1e-12, 1e3, 1000)])
def test_percentiles_agree_with_numpy_after_growing_batches(library, growth, bins):
    x = (np.random.default_rng(5).normal(0.3, 1, (1000, 500)) * growth[:, None]).astype(np.float32)
    percents = np.array([0, 0.001, 0.01, 0.1, 1, 10, 25, 50, 75, 90, 99, 99.9, 99.99, 100])
    found = library("percentiles", str(bins), x=x, percents=percents)
    one_bin = np.ptp(x) / bins
    exact = np.percentile(x.astype(float), percents, method="inverted_cdf")
    np.testing.assert_allclose(found, exact, rtol=0, atol=one_bin)
    # NumPy's default interpolates between neighbours, which in the far tails are bins apart.
    np.testing.assert_allclose(found[3:-2], np.percentile(x, percents[3:-2]), rtol=0, atol=one_bin)
