"""Error feedback from Python, held to a plain GPTQ in NumPy."""

import pickle

import bitlathe
import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
MIXING = np.eye(256) + 0.3 * RANDOM.standard_normal((256, 16)) @ RANDOM.standard_normal((16, 256))
INPUTS, UNSEEN = (RANDOM.standard_normal((2, 2048, 256)) @ MIXING).astype(np.float32)
WEIGHTS = RANDOM.standard_normal((70, 256), np.float32)


def product_error(restored):
    return np.square((WEIGHTS - restored) @ UNSEEN.T).sum()


def gptq(scales):
    """Column by column, the largest inputs first, with the damping that the docs give."""
    hessian = INPUTS.T.astype(np.float64) @ INPUTS
    diagonal = hessian.diagonal().copy()
    hessian += np.diag(diagonal * (0.05 + 256 / 2048) + 0.05 * np.median(diagonal))
    order = np.argsort(-diagonal)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    weights = WEIGHTS[:, order].astype(np.float64)
    for j in range(256):
        rounded = np.clip(np.round(weights[:, j] / scales), -7, 7) * scales
        weights[:, j:] -= np.outer((weights[:, j] - rounded) / upper[j, j], upper[j, j:])
    return weights[:, np.argsort(order)]


def test_batches_merged_hessians_and_pickles_add_up_to_the_plain_sum():
    first = bitlathe.Hessian(256).update(INPUTS[:500]).update(np.full((3, 256), np.nan))
    second = bitlathe.Hessian(256).update(INPUTS[500:].reshape(4, -1, 256).astype(np.float64))
    whole = pickle.loads(pickle.dumps(first.merge(second)))
    assert (whole.columns, whole.num_samples, whole.num_skipped) == (256, 2048, 3)
    np.testing.assert_allclose(whole.matrix(), INPUTS.T @ INPUTS, atol=0.5)


def test_the_codes_are_those_of_gptq():
    hessian = bitlathe.Hessian.from_matrix(INPUTS.T @ INPUTS, len(INPUTS))
    ours = bitlathe.quantize(WEIGHTS, "int4,channel", hessian=hessian)
    assert np.isclose(ours.dequantize(), gptq(ours.scales), atol=1e-4).mean() > 0.98


@pytest.mark.parametrize("scheme", ["int4,group:32", "nf4", "fp8_e4m3", "q4_k", "iq3_s"])
def test_products_lose_far_less_than_with_plain_rounding(scheme):
    ours = bitlathe.quantize(WEIGHTS, scheme, hessian=bitlathe.Hessian(256).update(INPUTS))
    plain = bitlathe.quantize(WEIGHTS, scheme)
    assert ours.scheme == plain.scheme
    assert product_error(ours.dequantize()) < 0.3 * product_error(plain.dequantize())


def test_mistakes_are_named():
    hessian = bitlathe.Hessian(256)
    for call, cause in [
        (lambda: bitlathe.quantize(WEIGHTS, hessian=hessian), "no finite input"),
        (lambda: hessian.update(INPUTS.T), r"\[..., 256\]"),
        (lambda: hessian.merge(bitlathe.Hessian(8)), "256 and 8"),
        (lambda: bitlathe.quantize(WEIGHTS.T, hessian=hessian), r"\[outputs, 256\]"),
        (lambda: bitlathe.quantize(WEIGHTS, hessian=hessian, scales=1), "not both"),
        (lambda: bitlathe.Hessian(10**6), "131072"),
        (lambda: bitlathe.Hessian.from_matrix(-np.eye(2), 1), "sums of squares"),
        (lambda: bitlathe.Hessian.from_matrix(np.full((2, 2), np.nan), 1), "must be finite"),
    ]:
        with pytest.raises(bitlathe.Error, match=cause):
            call()
