"""ONNX models as exporters and optimizers leave them, and figures that do not mislead."""

import bitlathe as bl
import numpy as np
import onnx
import pytest
from onnx_models import Builder, error, kernels, relative_error, run, session, value
from test_onnx import quantize, source  # noqa: F401

# ruff: noqa: F811


def runtime_error(source, output, x):
    """Without the checker, which refuses these models themselves."""
    return relative_error(run(output, {"x": x}).astype("f8"), run(source, {"x": x}).astype("f8"))


@pytest.mark.parametrize(
    ("op", "opset", "mode", "scale"),
    [
        ("Resize", 10, "linear", 2),
        ("Resize", 10, "nearest", 1.5),
        ("Resize", 10, "nearest", 0.6),
        ("Upsample", 9, "linear", 3),
        ("Hardmax", 11, None, None),
    ],
)
def test_an_old_operator_keeps_its_meaning(quantize, source, op, opset, mode, scale):
    b = Builder()
    x = getattr(b, op)("x", np.float32([1, 1, scale, scale]), mode=mode) if mode else b.Hardmax("x")
    b.conv(x, 8, 8, name="y")
    b.save(source, [value("x", ["n", 8, 10, 10])], [value("y", ["n", 8, "h", "w"])], opset=opset)
    assert error(source, quantize(source, "--scheme=f16")[0], {"x": b.normal(2, 8, 10, 10)}) < 0.002


@pytest.mark.parametrize("are_inputs", [False, True])
def test_an_old_resize_rounds_each_axis_by_its_own_scale(quantize, source, are_inputs):
    b = Builder()
    scales = np.float32([1, 1, 0.6, 1.5])
    b.conv(b.Resize("x", "scales" if are_inputs else scales, mode="nearest"), 8, 8, name="y")
    feeds = {"x": b.normal(2, 8, 10, 10)} | ({"scales": scales} if are_inputs else {})
    inputs = [value(name, list(array.shape)) for name, array in feeds.items()]
    b.save(source, inputs, [value("y", [2, 8, "h", "w"])], opset=10)
    assert error(source, quantize(source, "--scheme=f16")[0], feeds) < 0.002


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("fault", ["unsorted", "fused norm", "group norm", "no output shape"])
def test_what_only_the_checker_refuses_is_taken(quantize, source, fault, scheme):
    b = Builder()
    x = b.linear("x", 64, 64)
    if fault == "fused norm":
        x = b.SimplifiedLayerNormalization(b.LayerNormalization(x, b.normal(64)), b.normal(64))
    if fault == "group norm":
        x = b.GroupNormalization(x, b.normal(4), b.normal(4), num_groups=4)
    b.linear(x, 64, 64, name="y")
    b.nodes = b.nodes[:: -1 if fault == "unsorted" else 1]
    outputs = [value("y", None if fault == "no output shape" else ["n", 8, 64])]
    b.save(source, [value("x", ["n", 8, 64])], outputs, opset=18 if fault == "group norm" else 14)
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(source)
    output, report = quantize(source, "--scheme", scheme)
    assert report["compression"] > 2.5
    assert runtime_error(source, output, b.normal(2, 8, 64)) < (0.04 if scheme == "int8" else 0.2)


def test_nodes_in_a_circle_are_refused(bitlathe, source):
    b = Builder()
    b.Add("x", b.MatMul("y", b.normal(4, 4)), name="y")
    b.save(source, [value("x", [1, 4])], [value("y", [1, 4])])
    assert "its own result" in bitlathe.fails("quantize", source, "-o", source.with_stem("out"))


@pytest.mark.parametrize("calibrated", [False, True])
def test_weights_in_other_positions_and_ranks(quantize, source, calibrated):
    b = Builder()
    x = b.MatMul(b.normal(64, 64, scale=0.1), b.MatMul("x", b.normal(4, 64, 64, scale=0.1)))
    b.Einsum(x, b.normal(64, 64), equation="hij,jk->hik", name="y")
    b.save(source, [value("x", [1, 64, 64])], [value("y", [4, 64, 64])])
    output, report = quantize(source, **({"x": b.normal(8, 64, 64)} if calibrated else {}))
    assert report["form"] == "int8 weights" and report["compression"] > 3.4
    assert error(source, output, {"x": b.normal(1, 64, 64)}) < 0.02


@pytest.mark.parametrize(("dtype", "smaller"), [(np.float16, 1.7), (np.float64, 7)])
def test_a_model_of_another_float_type(quantize, source, dtype, smaller):
    b = Builder()
    x = b.MatMul("x", b.normal(128, 128, scale=0.1).astype(dtype))
    b.MatMul(b.Add(b.Relu(x), dtype(0.5)), b.normal(128, 128).astype(dtype), name="y")
    b.save(source, [value("x", ["n", 128], dtype)], [value("y", ["n", 128], dtype)])
    x = b.normal(64, 128).astype(dtype)
    for samples in ({}, {"x": x}):
        output, report = quantize(source, **samples)
        assert report["compression"] > smaller and run(output, {"x": x}).dtype == dtype
        assert runtime_error(source, output, x) < 0.04


@pytest.mark.parametrize(
    ("op", "gates", "kernel"), [("LSTM", 4, "DynamicQuantizeLSTM"), ("GRU", 3, "GRU")]
)
def test_recurrent_layers(quantize, source, op, gates, kernel):
    b = Builder()
    weights = [b.normal(2, gates * 64, width, scale=0.1) for width in (48, 64)]
    bias = b.normal(2, gates * 128, scale=0.1)
    getattr(b, op)("x", *weights, bias, hidden_size=64, direction="bidirectional", name="y")
    b.save(source, [value("x", ["time", "batch", 48])], [value("y", ["time", 2, "batch", 64])])
    output, report = quantize(source, x=b.normal(8, 5, 3, 48))
    assert kernels(output)[kernel] == 1 and report["compression"] > 3.2
    assert error(source, output, {"x": b.normal(7, 2, 48)}) < 0.03


def linear_model(path, after=lambda b, x: x, outputs=16):
    b = Builder()
    b.Identity(after(b, b.linear("x", 64, outputs, name="product")), name="y")
    b.save(path, [value("x", ["n", 64])], [value("y", ["rows", "columns"])])
    return b


def test_the_figure_comes_from_samples_that_chose_nothing(quantize, source):
    x = linear_model(source).normal(32, 64)
    x[24:] *= 3
    output, report = quantize(source, "--max-error=inf", x=x, names=np.array(["a.png"] * 32))
    assert report["output_error"] == pytest.approx(error(source, output, {"x": x[24:]}), rel=0.01)
    assert report["output_error"] > 5 * error(source, output, {"x": x[:24]})
    assert 24 <= report["outputs"][0]["worst_sample"] < 32
    assert any("few samples (2)" in it for it in quantize(source, x=x[:8])[1]["warnings"])


def test_a_small_column_is_shown(quantize, source):
    b = linear_model(
        source, lambda b, x: b.Softmax(b.Add(b.Mul(x, np.float32(3)), np.float32([16, 0]))), 2
    )
    report = quantize(source, "--scheme=int4", "--max-error=0.01", x=b.normal(64, 64))[1]
    (row,) = report["outputs"]
    assert row["worst_column"] == "y[:, 1]" and row["worst_column_error"] > 10 * row["error"]
    assert any("y[:, 1]" in warning for warning in report["warnings"])


def test_random_numbers_are_no_error_and_stay_random(quantize, bitlathe, source, tmp_path):
    b = linear_model(source, lambda b, x: b.Add(x, b.RandomNormalLike(x)))
    output, report = quantize(source, x=b.normal(64, 64))
    assert report["output_error"] < 0.05 and not report["in_float"]
    assert not any(
        it.name == "seed" for node in onnx.load(output).graph.node for it in node.attribute
    )
    assert (
        bitlathe("compare", source, output, "--data", tmp_path / "samples.npz")["output_error"]
        < 0.05
    )


def test_outputs_of_another_length_are_named(quantize, source):
    def cut_by_duration(b, x):
        duration = b.Mul(b.ReduceMean(b.Abs(x), axes=[1], keepdims=0), np.float32(2000))
        return b.Slice(x, np.array([0]), b.Cast(duration, to=7), np.array([1]))

    b = linear_model(source, cut_by_duration, 4096)
    report = quantize(source, x=b.normal(64, 64))[1]
    assert any('"y" changes its shape' in warning for warning in report["warnings"])
    assert report["output_error"] < 0.1 and not report["in_float"]


def test_a_made_up_input_gives_no_verdict(quantize, source):
    linear_model(source, lambda b, x: b.Sin(b.Mul(x, np.float32(1000))))
    report = quantize(source)[1]
    assert report["output_error"] > 0.5 and not any("limit" in it for it in report["warnings"])


def test_a_batch_on_another_axis_gets_its_cure(bitlathe, source, tmp_path):
    b = Builder()
    b.linear(b.Reshape("x", np.array([5, -1, 16])), 16, 16, name="y")
    b.save(source, [value("x", ["a", "b", 16])], [value("y", ["a", "b", 16])])
    np.save(tmp_path / "x.npy", b.normal(5, 8, 16))
    flags = ["-o", tmp_path / "out.onnx", "--calibration", tmp_path / "x.npy"]
    assert "one more axis in front" in bitlathe.fails("quantize", source, *flags)


@pytest.mark.filterwarnings("ignore")
def test_a_metric_from_python_decides(source, tmp_path):
    b, x = Builder(), "x"
    for i in range(6):
        offset, weights = np.float32(2000 if i == 4 else 0), np.linalg.qr(b.normal(16, 16))[0]
        x = b.Gemm(b.Sub(x, -offset), weights, -offset * weights.sum(0), name=f"layer{i}")
    b.save(source, [value("x", ["n", 16])], [value(x, ["n", 16])])
    feeds = {"x": b.normal(500, 16)}
    labels = run(source, feeds).argmax(1)

    def accuracy(path):
        return (session(path).run(None, feeds)[0].argmax(1) == labels).mean()

    output = tmp_path / "out.onnx"
    report = bl.quantize_file(source, output, metric=accuracy, max_error=0.1)
    assert [node["name"] for node in report["in_float"]] == ["layer4"]
    assert (report["original_metric"], report["quantized_metric"]) == (1, accuracy(output))
    with pytest.raises(ZeroDivisionError):
        bl.quantize_file(source, tmp_path / "other.onnx", metric=lambda path: 1 / 0)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "out.onnx"}
