"""Quantizing ONNX models, judged by the ONNX checker and ONNX Runtime."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import (
    Builder,
    constants,
    error,
    images,
    kernels,
    relative_error,
    residual_network,
    run,
    text_encoder,
    tokens,
    value,
)

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


@pytest.fixture
def quantize(bitlathe, tmp_path):
    """Gives the output's path and the report."""

    def call(model, *flags, **samples):
        if samples:
            np.savez(tmp_path / "samples.npz", **samples)
            flags = (*flags, "--calibration", tmp_path / "samples.npz")
        output = tmp_path / "quantized.onnx"
        return output, bitlathe("quantize", model, "-o", output, *flags)

    return call


@pytest.fixture
def source(tmp_path):
    return tmp_path / "model.onnx"


def trial_errors(report):
    return {(t["range_method"], t["error_feedback"]): t["output_error"] for t in report["trials"]}


def test_static_int8_is_accurate_and_runs_in_integer_kernels(quantize, source):
    output, report = quantize(residual_network(source), image=images(32))
    assert error(source, output, {"image": images(5, seed=2, side=20)}) < 0.02
    ran = kernels(output)
    assert not FLOAT_KERNELS & set(ran)
    assert (ran["QLinearConv"], ran["QGemm"], ran["QLinearAdd"]) == (6, 1, 1)
    assert (ran["QuantizeLinear"], ran["DequantizeLinear"]) == (1, 0)
    assert (report["calibration_samples"], report["held_out_samples"]) == (24, 8)
    assert report["output_bytes"] == output.stat().st_size < source.stat().st_size / 2.5
    held_out = {"image": images(32)[24:]}
    assert report["output_error"] == pytest.approx(error(source, output, held_out), rel=0.01)
    assert any("not faster" in text for text in report["warnings"]) == (report["speedup"] <= 1)

    trials = trial_errors(report)
    methods = {method.split(":")[0] for method, _ in trials}
    assert methods == {"minmax", "percentile", "stddev", "entropy", "mse"}
    assert min(trials, key=trials.get) == (report["range_method"], report["error_feedback"])

    graph, stored = onnx.load(output).graph, constants(output)
    makers = {node.output[0]: node for node in graph.node}
    for node in (node for node in graph.node if node.op_type == "Conv"):
        codes, scales = (stored[name] for name in makers[node.input[1]].input[:2])
        assert codes.dtype == np.int8 and scales.shape == codes.shape[:1]
        assert stored[makers[node.input[2]].input[0]].dtype == np.int32


def test_the_same_command_writes_the_same_bytes(quantize, source):
    residual_network(source)
    first = quantize(source, image=images(8))[0].read_bytes()
    assert quantize(source, image=images(8))[0].read_bytes() == first


@pytest.mark.parametrize("method", ["minmax", "percentile:99.9", "stddev:4", "entropy", "mse"])
def test_a_range_method_can_be_named(quantize, source, method):
    output, report = quantize(residual_network(source), "--range", method, image=images(8))
    assert report["range_method"] == method
    assert error(source, output, {"image": images(4, seed=2)}) < 0.1


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "group"),
    [(3, 16, 3, 1), (16, 16, 3, 1), (5, 7, 3, 1), (32, 16, 1, 1), (12, 8, 3, 4), (16, 16, 3, 16)],
)
def test_integer_sums_never_saturate(quantize, source, inputs, outputs, size, group):
    # Large inputs meet large weights of one sign: the worst case for x86 without VNNI.
    b = Builder()
    weights = b.random.random((outputs, inputs // group, size, size), np.float32) ** 4
    x = b.Flatten(b.Conv("x", weights, group=group, pads=[size // 2] * 4))
    b.MatMul(x, b.random.random((outputs * 9, 8), np.float32) ** 4, name="y")
    b.save(source, [value("x", ["n", inputs, 3, 3])], [value("y", ["n", 8])])
    x = b.random.uniform(0.9, 1, (8, inputs, 3, 3)).astype(np.float32)
    output, _ = quantize(source, "--max-error", "inf", x=x)
    assert not FLOAT_KERNELS & set(kernels(output))
    exact = run(output, {"x": x}, optimize=False)
    assert relative_error(run(output, {"x": x}), exact) < 5e-4
    assert max(abs(c).max() for c in constants(output).values() if c.dtype == np.int8) > 100


def test_error_feedback_helps_where_inputs_are_alike(quantize, source):
    b = Builder()
    b.linear("x", 128, 64, name="y")
    b.save(source, [value("x", ["n", "t", 128])], [value("y", ["n", "t", 64])])
    x = b.normal(20, 64, 8) @ b.normal(8, 128) + b.normal(20, 64, 128, scale=0.1)
    plain = error(source, quantize(source, "--scheme", "int4")[0], {"x": x[16:]})
    output, report = quantize(source, "--scheme", "int4", x=x[:16])
    assert report["error_feedback"]
    assert error(source, output, {"x": x[16:]}) < plain / 3


def test_bias_correction_removes_the_mean_error(quantize, source):
    b = Builder()
    # Rounding takes the same from every small weight.
    weights = np.full((2, 4), 0.003, np.float32)
    weights[0] = 1
    b.Gemm("x", weights, name="y")
    b.save(source, [value("x", ["n", 2])], [value("y", ["n", 4])])
    x = np.stack([b.random.random(400), np.ones(400)], 1).astype(np.float32)
    output, _ = quantize(source, "--range", "minmax", x=x)
    assert abs((run(output, {"x": x}) - run(source, {"x": x})).mean()) < 5e-4


def test_an_outlier_channel_is_smoothed(quantize, source):
    output, report = quantize(text_encoder(source, outlier=300), **tokens(32))
    assert report["in_float"] == []
    assert error(source, output, tokens(3, 30, seed=2)) < 0.04
    assert not FLOAT_KERNELS & set(kernels(output))


def test_channels_are_smoothed_between_convolutions_without_a_node(quantize, source):
    b = Builder()
    gains = np.geomspace(1, 100, 16, dtype=np.float32)
    x = b.Relu(b.Conv("image", b.normal(16, 3, 3, 3) * gains[:, None, None, None]))
    b.Conv(x, b.normal(8, 16, 1, 1) / gains[:, None, None], name="y")
    b.save(source, [value("image", ["n", 3, 16, 16])], [value("y", ["n", 8, 14, 14])])
    output, _ = quantize(source, "--max-error", "inf", image=images(32))
    assert error(source, output, {"image": images(32)}) < 0.06
    assert "Mul" not in kernels(output)


@pytest.mark.parametrize(
    ("scheme", "kernel", "limit", "smaller"),
    [
        ("int8", "DynamicQuantizeMatMul", 0.03, 3.3),
        ("INT4", "MatMulNBits", 0.15, 4),
        ("f16", None, 0.002, 1.9),
    ],
)
def test_schemes_that_need_no_samples(quantize, source, scheme, kernel, limit, smaller):
    output, report = quantize(text_encoder(source), "--scheme", scheme)
    assert 0 < error(source, output, tokens(3)) < limit
    assert report["compression"] > smaller
    assert kernel is None or kernels(output)[kernel] == 2
    assert any("made-up" in text for text in report["warnings"])

    output, report = quantize(residual_network(source), "--scheme", scheme)
    assert 0 < error(source, output, {"image": images(3)}) < limit


def test_int4_takes_rows_that_end_in_a_short_block(quantize, source):
    b = Builder()
    b.linear("x", 75, 7, name="y")
    b.save(source, [value("x", ["n", 75])], [value("y", ["n", 7])], opset=11)
    output, _ = quantize(source, "--scheme", "int4", "--granularity", "group:16")
    assert error(source, output, {"x": b.normal(9, 75)}) < 0.12
    assert (5, 7) in [array.shape for array in constants(output).values()]


def test_f16_leaves_what_would_overflow(quantize, source):
    b = Builder()
    x = b.MatMul("x", b.normal(8, 8, scale=1e6), name="large_weights")
    x = b.MatMul(x, b.normal(8, 8, scale=1e-3), name="large_input")
    b.MatMul(b.Softsign(x), b.normal(8, 8), name="y")
    b.save(source, [value("x", ["n", 8])], [value("y", ["n", 8])])
    output, report = quantize(source, "--scheme", "f16", x=b.normal(8, 8))
    assert [node["name"] for node in report["in_float"]] == ["large_weights", "large_input"]
    assert 0 < error(source, output, {"x": b.normal(4, 8)}) < 0.002


def test_a_fixed_shape_still_fuses(quantize, source):
    b = Builder()
    b.linear(b.Relu(b.linear("x", 32, 48)), 48, 16, name="y")
    b.save(source, [value("x", [2, 5, 32])], [value("y", [2, 5, 16])])
    output, report = quantize(source, x=b.normal(32, 5, 32))
    assert report["calibration_samples"] == 12
    assert error(source, output, {"x": b.normal(2, 5, 32)}) < 0.04
    assert not FLOAT_KERNELS & set(kernels(output))


def test_opset_8_with_initializers_as_inputs(quantize, source):
    b = Builder()
    x = b.Add(b.Conv("image", b.normal(8, 3, 5, 5), auto_pad="SAME_UPPER"), b.normal(8, 1, 1))
    x = b.MaxPool(b.Clip(b.Dropout(x), min=0.0, max=20.0), kernel_shape=[4, 4], strides=[4, 4])
    weights = b.Reshape(b.normal(8, 4, 4, 10), np.array([128, 10]))
    x = b.Add(b.MatMul(b.Reshape(x, np.array([1, 128])), weights), b.normal(1, 10))
    b.Unsqueeze(x, axes=[0], name="y")
    listed = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in b.constants]
    b.constants[0] = helper.make_tensor("c0", 1, (8, 3, 5, 5), b.normal(600))  # as float_data
    inputs = [value("image", [1, 3, 16, 16]), *listed]
    b.save(source, inputs, [value("y", [1, 1, 10])], opset=8, ir_version=3)
    output, _ = quantize(source, image=images(32))
    assert error(source, output, {"image": images(1)}) < 0.04
    assert not FLOAT_KERNELS & set(kernels(output))


def test_shared_weights_are_stored_once_and_names_stay_unique(quantize, source):
    b = Builder()
    weights, bias = b.constant(b.normal(16, 16, 3, 3, scale=0.1), "w"), b.constant(b.normal(16))
    # These are names that the quantizer would like for itself.
    x = b.Conv("x", weights, bias, pads=[1] * 4, name="w_q")
    b.Conv(b.Relu(x, name="x_q"), weights, bias, pads=[1] * 4, name="w_s")
    b.save(source, [value("x", ["n", 16, 6, 6])], [value("w_s", ["n", 16, 6, 6])])
    output, _ = quantize(source, x=b.normal(16, 16, 6, 6))
    assert error(source, output, {"x": b.normal(2, 16, 6, 6)}) < 0.04
    assert [c.dtype for c in constants(output).values() if c.ndim == 4] == [np.int8]
    assert kernels(output)["QLinearConv"] == 2


@pytest.mark.parametrize("kept", ["first", "second", "first|second"])
def test_keeping_shared_weights_in_float_costs_what_the_file_grows(quantize, source, kept):
    b = Builder()
    b.constant(b.normal(256, 256, scale=0.1), "w")
    b.MatMul(b.Tanh(b.MatMul("x", "w", name="first")), "w", name="second")
    b.save(source, [value("x", [1, 256])], [value("second", [1, 256])])
    smallest = quantize(source)[1]["output_bytes"]
    report = quantize(source, "--override", f"{kept}=f32")[1]
    cost = sum(node["extra_bytes"] for node in report["in_float"])
    assert cost == pytest.approx(report["output_bytes"] - smallest, rel=0.02)


def test_tiny_weights_beside_a_large_bias(quantize, source):
    b = Builder()
    weights = b.normal(8, 3, 3, 3) * np.float32([1e-9, 1e-42, 0, *[0.1] * 5])[:, None, None, None]
    b.Conv("image", weights, np.full(8, 5.1, np.float32), name="y")
    b.save(source, [value("image", ["n", 3, 16, 16])], [value("y", ["n", 8, 14, 14])])
    output, report = quantize(source, image=images(8))
    assert report["in_float"] == []
    assert np.allclose(run(output, {"image": images(2)})[:, :3], 5.1, atol=0.03)


@pytest.mark.parametrize("calibrated", [False, True])
def test_subgraphs_and_functions(quantize, source, calibrated):
    b = Builder()
    x = b.linear("x", 32, 32)
    outer = b.constant(b.normal(32, 32, scale=0.2), "outer")

    def branch(seed):
        # Both branches use the same names for different things.
        inner = Builder(seed)
        own = inner.constant(inner.normal(32, 32, scale=0.2), "own")
        inner.MatMul(inner.MatMul(x, own, name="first"), outer, name="out")
        return inner.graph([], [value("out", ["n", 32])])

    chosen = b.If("flag", then_branch=branch(1), else_branch=branch(2))
    b.Project(chosen, b.normal(32, 8), domain="local", name="y")
    body = [helper.make_node("MatMul", ["a", "w"], ["p"])]
    opsets = [helper.make_opsetid("", 14)]
    function = helper.make_function("local", "Project", ["a", "w"], ["p"], body, opsets)
    inputs = [value("x", ["n", 32]), value("flag", [], bool)]
    b.save(source, inputs, [value("y", ["n", 8])], functions=[function])
    samples = {"x": b.normal(64, 32), "flag": np.arange(64) % 3 == 0} if calibrated else {}
    output, report = quantize(source, **samples)
    forms = [node["form"] for node in report["nodes"]]
    assert forms.count("dynamic int8") == (4 if calibrated else 6) and len(forms) == 6
    for flag in (False, True):
        x = b.normal(4, 32).clip(-3, 3)  # within what calibration saw
        assert error(source, output, {"x": x, "flag": np.array(flag)}) < 0.06


def test_external_data_stays_external(bitlathe, tmp_path):
    (tmp_path / "é in").mkdir()
    source = tmp_path / "é in" / "model.ONNX"
    residual_network(source, format="protobuf", save_as_external_data=True, location="weights")
    np.save(tmp_path / "samples.npy", images(8))
    output = tmp_path / "out.onnx"
    report = bitlathe("quantize", source, "-o", output, "--calibration", tmp_path / "samples.npy")
    data = tmp_path / "out.onnx.data"
    assert report["output_bytes"] == output.stat().st_size + data.stat().st_size
    assert len(list(tmp_path.iterdir())) == 4
    assert error(source, output, {"image": images(2)}) < 0.03
    assert bitlathe("inspect", source)["external_data"]

    weights = source.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "cut short" in bitlathe.fails("quantize", source, "-o", output)
    weights.unlink()
    assert "weights, which is missing" in bitlathe.fails("quantize", source, "-o", output)


def detector(path, one_head):
    b = Builder()
    x = b.Relu(b.conv(b.Relu(b.conv("image", 3, 16)), 16, 16))
    sizes = np.float32([300] * 4 + [0.2] * 4)[:, None, None, None]
    weights = b.normal(8, 16, 1, 1, scale=0.3) * sizes
    if one_head:
        head = b.Conv(x, weights, name="head")
        boxes, scores = (
            b.Slice(head, np.array([i]), np.array([i + 4]), np.array([1])) for i in (0, 4)
        )
    else:
        boxes, scores = b.Conv(x, weights[:4]), b.Conv(x, weights[4:] * 5)
    b.Concat(boxes, b.Sigmoid(scores) if not one_head else scores, axis=1, name="found")
    return b.save(path, [value("image", ["n", 3, 16, 16])], [value("found", ["n", 8, 16, 16])])


@pytest.mark.parametrize("one_head", [False, True])
def test_a_detector_keeps_its_scores(quantize, source, one_head):
    output, report = quantize(detector(source, one_head), image=images(32))
    feeds = {"image": images(4, seed=2)}
    assert relative_error(run(output, feeds)[:, 4:], run(source, feeds)[:, 4:]) < 0.06
    assert [row["name"] for row in report["outputs"]] == ["found", "found[:, 0:4]", "found[:, 4:8]"]
    assert [node["name"] for node in report["in_float"]] == (["head"] if one_head else [])
    assert all("alone gives an output error" in node["reason"] for node in report["in_float"])
    assert kernels(output)["QLinearConv"] == (2 if one_head else 4)


def test_the_guard_keeps_only_the_harmful_nodes(quantize, bitlathe, source, tmp_path):
    b = Builder()
    x = "x"
    for i in range(8):
        # The signal rides on an offset that takes up all of the codes.
        offset = np.float32(2000 if i in (2, 5) else 0)
        weights = np.linalg.qr(b.normal(16, 16))[0]
        x = b.Gemm(b.Sub(x, -offset), weights, -offset * weights.sum(0), name=f"layer{i}")
    b.save(source, [value("x", ["n", 16])], [value(x, ["n", 16])])
    x = b.normal(64, 16)
    output, report = quantize(source, x=x)
    assert [node["name"] for node in report["in_float"]] == ["layer2", "layer5"]
    assert error(source, output, {"x": x}) < 0.1
    assert quantize(source, "--max-error", "inf", x=x)[1]["output_error"] > 0.5
    # The last samples reach beyond the ranges of the others, unless they are the same again.
    missed = quantize(source, "--max-error", "0.015", x=x)[1]
    assert any("is over the limit of 1.5%" in warning for warning in missed["warnings"])
    strict = quantize(source, "--max-error", "0.015", x=np.tile(x[:32], (2, 1)))[1]
    assert 2 < len(strict["in_float"]) < 8 and strict["output_error"] <= 0.015
    np.savez(tmp_path / "samples.npz", x=x)

    output, report = quantize(source, "--validation", tmp_path / "samples.npz")
    assert report["form"] == "dynamic int8"
    assert (report["choosing_samples"], report["held_out_samples"]) == (32, 32)
    assert [node["name"] for node in report["in_float"]] == ["layer2", "layer5"]


def test_a_node_kept_in_float_really_runs_in_float(quantize, source):
    b = Builder()
    x = b.conv(b.Relu(b.conv("image", 3, 8)), 8, 8, name="middle")
    b.conv(b.Relu(x), 8, 8, name="y")
    b.save(source, [value("image", ["n", 3, 16, 16])], [value("y", ["n", 8, 16, 16])])
    output, report = quantize(
        source, "--override", "middle=f32", "--max-error=inf", image=images(8)
    )
    assert report["in_float"] == [
        {"name": "middle", "op": "Conv", "extra_bytes": 1728, "reason": "--override middle=f32"}
    ]
    assert kernels(output)["QLinearConv"] == 2


def test_the_examples_in_the_docs(bitlathe, tmp_path):
    residual_network(tmp_path / "model.onnx")
    np.savez(tmp_path / "samples.npz", image=images(8))
    page = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text()
    commands = re.findall(r"^bitlathe (.*)", page, re.MULTILINE)
    assert len(commands) >= 6
    for command in commands:
        result = bitlathe.run(*shlex.split(command, comments=True), cwd=tmp_path)
        assert result.returncode == 0 and "Summary" in result.stdout, result.stderr


@pytest.mark.models
def test_a_sentence_encoder_from_the_hub(quantize):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_truncation()
    text = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text()
    ids = np.array(tokenizer.encode(text).ids[1 : 1 + 20 * 46]).reshape(20, 46)
    ids = np.pad(ids, ((0, 0), (1, 1)), constant_values=((0, 0), (101, 102)))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    seen, unseen = ({k: v[part] for k, v in feeds.items()} for part in (np.s_[:16], np.s_[16:]))
    output, report = quantize(f"hf://{repository}/onnx/model.onnx", **seen)
    # Its error is near the limit, so the guard may keep a node in float.
    assert report["compression"] > 3.5
    assert error(hf_hub_download(repository, "onnx/model.onnx"), output, unseen) < 0.11
