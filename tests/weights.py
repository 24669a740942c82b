"""Compares what two checkpoints become. test_families.py holds plain ones to transformers."""

import gguf
import numpy as np


def converted(bitlathe, folder, *flags):
    """The path of an f32 file, and the warnings."""
    out = folder.with_suffix(".gguf")
    return out, bitlathe("quantize", folder, "-o", out, "--scheme", "f32", *flags)["warnings"]


def weights_of(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def assert_same_tensors(path, reference, tolerance):
    """`tolerance` is a share of each tensor's largest value."""
    actual, expected = weights_of(path), weights_of(reference)
    assert list(actual) == list(expected)
    for name, values in expected.items():
        limit = tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=limit, err_msg=name)


def assert_same_weights(bitlathe, folder, plain, *flags, tolerance=1e-6):
    """`folder` with those flags is the model in `plain`. Gives its warnings."""
    out, warnings = converted(bitlathe, folder, *flags)
    assert_same_tensors(out, converted(bitlathe, plain)[0], tolerance)
    return warnings
