"""Samples and models as users bring them, and inspect, compare and calibrate for ONNX."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import Builder, error, images, residual_network, text_encoder, tokens, value
from oversized import append_table, external_tensor
from safetensors.numpy import save_file


@pytest.fixture
def network(tmp_path):
    return residual_network(tmp_path / "model.onnx")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


def test_every_container_gives_the_same_statistics(bitlathe, network, tmp_path):
    x = images(6)
    np.save(tmp_path / "plain.npy", x)
    np.save(tmp_path / "odd.npy", np.asfortranarray(x.astype(">f8")))
    np.save(tmp_path / "stacked.npy", x[:, None])
    np.savez(tmp_path / "unnamed.npz", x)
    np.savez_compressed(tmp_path / "labelled.npz", labels=np.arange(6), image=x)
    save_file({"image": x}, tmp_path / "named.safetensors")
    (tmp_path / "folder").mkdir()
    for i, image in enumerate(x):
        np.save(tmp_path / "folder" / f"{i}.npy", image)
    results = [
        bitlathe("calibrate", network, "--data", path)["tensors"]
        for path in tmp_path.iterdir()
        if path != network
    ]
    assert len(results) == 7 and all(result == results[0] for result in results)
    (image,) = (row for row in results[0] if row["name"] == "image")
    assert (image["count"], image["min"], image["max"]) == (x.size, x.min(), x.max())


def test_saved_statistics_can_be_read_again(bitlathe, network, tmp_path):
    np.save(tmp_path / "x.npy", images(2))
    saved = tmp_path / "statistics.safetensors"
    report = bitlathe("calibrate", network, "--data", tmp_path / "x.npy", "-o", saved)
    assert bitlathe("calibrate", saved)["ranges"] == report["ranges"]
    assert "--data" in bitlathe.fails("calibrate", network, status=2)


def test_samples_of_different_lengths(bitlathe, tmp_path, output):
    source = text_encoder(tmp_path / "model.onnx")
    (tmp_path / "samples").mkdir()
    for length in range(3, 19):
        arrays = {name: x.astype(np.int32) for name, x in tokens(2, length, length).items()}
        np.savez(tmp_path / "samples" / f"{length}.npz", **arrays)
    report = bitlathe("quantize", source, "-o", output, "--calibration", tmp_path / "samples")
    assert report["calibration_samples"] + report["held_out_samples"] == 32
    assert error(source, output, tokens(2, 40)) < 0.04


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pixels": images(2)}, 'no array is named "image"'),
        ({"image": images(2).transpose(0, 2, 3, 1)}, "wrong shape"),
        ({"image": images(2).astype(np.int8)}, "wrong type"),
    ],
)
def test_wrong_samples_show_what_the_model_expects(bitlathe, network, output, arrays, cause):
    samples = output.with_name("samples.npz")
    np.savez(samples, **arrays)
    message = bitlathe.fails("quantize", network, "-o", output, "--calibration", samples)
    assert cause in message and '"image": f32 [batch, 3, height, width]' in message
    assert str(list(next(iter(arrays.values())).shape)) in message
    assert set(output.parent.iterdir()) == {network, samples}


def test_a_sample_that_the_model_rejects_is_named(bitlathe, tmp_path, output):
    source = text_encoder(tmp_path / "model.onnx")
    arrays = tokens(8)
    arrays["ids"][5, 0] = 1000
    np.savez(tmp_path / "x.npz", **arrays)
    message = bitlathe.fails("quantize", source, "-o", output, "--calibration", tmp_path / "x.npz")
    assert "on sample 5 of" in message


def test_nan_activations_are_skipped_and_counted(bitlathe, tmp_path, output):
    b = Builder()
    b.linear("x", 16, 16, name="y")
    shape = ["n", "t", 16]
    source = b.save(tmp_path / "model.onnx", [value("x", shape)], [value("y", shape)])
    x = b.normal(16, 10, 16)
    x[:, -1] = np.nan
    np.save(tmp_path / "x.npy", x)
    command = ("quantize", source, "-o", output, "--calibration", tmp_path / "x.npy")
    report = bitlathe(*command)
    assert any("skipped 192 values" in text for text in report["warnings"])
    assert 0 < error(source, output, {"x": x[:, :-1]}) < 0.03
    np.save(tmp_path / "x.npy", x * np.nan)
    assert "NaN or infinite on every sample" in bitlathe.fails(*command)


def test_bad_models_leave_the_output_alone(bitlathe, network, output):
    def refusal():
        output.write_text("before")
        message = bitlathe.fails("quantize", network, "-o", output)
        assert output.read_text() == "before"
        return message

    good = network.read_bytes()
    bitlathe("quantize", network, "-o", output)
    bitlathe("quantize", network, "-o", output, "--scheme", "int4")
    network.write_bytes(output.read_bytes())
    assert "already quantized" in refusal()
    network.write_bytes(good[: len(good) // 2])
    assert "cut short" in refusal()
    network.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "LFS" in refusal()

    model = onnx.load_from_string(good)
    model.graph.node[0].input[0] = "nowhere"
    onnx.save(model, network)
    assert "not a valid ONNX model" in refusal()

    model = onnx.load_from_string(good)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../elsewhere")
    network.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal()

    b = Builder()
    weights = b.normal(4, 4)
    weights[1, 2] = np.inf
    b.MatMul("x", b.constant(weights, "w"), name="y")
    b.save(network, [value("x", [1, 4])], [value("y", [1, 4])])
    assert '"w" holds inf at index 6' in refusal()

    b = Builder()
    b.Relu("x", name="y")
    b.save(network, [value("x", [1, 4])], [value("y", [1, 4])])
    assert "nothing to quantize" in refusal()


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--scheme", "q4_k_m"], "int8, int4 or f16"),
        (["--range", "mse"], "--calibration"),
        (["--max-error", "0.1"], "--validation"),
        (["--max-error", "nan"], "such as 0.05"),
        (["--override", "x=int4"], "REGEX=f32"),
        (["--scheme", "int4", "--granularity", "group:20"], "group:16"),
        (["--size", "1MB"], "language models"),
    ],
)
def test_flags_that_make_no_sense(bitlathe, network, output, flags, cure):
    assert cure in bitlathe.fails("quantize", network, "-o", output, *flags, status=2)


def test_outputs_that_make_no_sense(bitlathe, network, output):
    assert "also an input" in bitlathe.fails("quantize", network, "-o", network, status=2)
    other = output.with_suffix(".gguf")
    assert ".onnx" in bitlathe.fails("quantize", network, "-o", other, status=2)
    message = bitlathe.fails("quantize", "in.gguf", "-o", other, "--max-error", "1", status=2)
    assert "ONNX" in message


def test_a_dry_run_gives_the_exact_size(bitlathe, network, output):
    planned = bitlathe("quantize", network, "-o", output, "--dry-run")
    assert not output.exists()
    bitlathe("quantize", network, "-o", output)
    assert planned["output_bytes"] == output.stat().st_size


def test_inspect(bitlathe, network):
    report = bitlathe("inspect", network)
    graph = onnx.load(network).graph
    assert (report["format"], report["opset"], report["node_count"]) == (
        "onnx",
        17,
        len(graph.node),
    )
    assert report["weights"] == sum(np.prod(tensor.dims) for tensor in graph.initializer)
    assert report["inputs"] == [{"name": "image", "type": "f32 [batch, 3, height, width]"}]
    assert {"op": "Conv", "nodes": 6} in report["operators"]


def test_compare_agrees_with_onnx_runtime(bitlathe, network, output, tmp_path):
    bitlathe("quantize", network, "-o", output)
    data = ("--data", tmp_path / "x.npy")
    np.save(data[1], images(5))
    report = bitlathe("compare", network, output, *data)
    wanted = error(network, output, {"image": images(5)})
    assert report["output_error"] == pytest.approx(wanted, rel=0.01)
    assert report["samples"] == 5 and report["speedup"] > 0
    assert bitlathe("compare", network, network, *data)["output_error"] == 0
    assert "--data" in bitlathe.fails("compare", network, output, status=2)
    assert 'no input named "image"' in bitlathe.fails(
        "compare", network, text_encoder(output), *data
    )


@pytest.mark.models
def test_a_model_over_two_gigabytes(bitlathe, tmp_path):
    """It needs no download, but 6 GB of memory. All but the last layer's weights are zeros."""
    size, layers = 4096, 33
    b = Builder()
    last, products = b.normal(size, size), []
    for i in range(layers):
        tensor = external_tensor(f"w{i}", last.nbytes)
        tensor.dims[:] = last.shape
        tensor.external_data.add(key="offset", value=str(i * last.nbytes))
        b.constants.append(tensor)
        products.append(b.MatMul("x", tensor.name))
    with (tmp_path / "weights.data").open("wb") as file:
        assert file.seek((layers - 1) * last.nbytes) >= 2**31
        last.tofile(file)
    ends = [value("x", [1, size])], [value(b.Sum(*products), [1, size])]
    source, output = b.save(tmp_path / "big.onnx", *ends), tmp_path / "small.onnx"
    assert bitlathe("quantize", source, "-o", output)["compression"] > 3.9
    x = b.normal(1, size)
    (result,) = onnxruntime.InferenceSession(output).run(None, {"x": x})
    assert np.linalg.norm(result - x @ last) < 0.03 * np.linalg.norm(x @ last)


@pytest.mark.models
def test_an_output_over_two_gigabytes_gets_external_data(bitlathe, tmp_path, output):
    """The input has none. Its table of integers stays as it is, and is a hole in the file."""
    b, rows, width = Builder(), 2_001_000, 1000
    weights = b.normal(width, 64)
    looked_up = b.Cast(b.Gather("table", "ids"), to=onnx.TensorProto.FLOAT)
    ends = [value("ids", [2], np.int64)], [value(b.MatMul(looked_up, weights), [2, 64])]
    source = b.save(tmp_path / "big.onnx", *ends)
    last = np.arange(width).astype(np.uint8)
    append_table(source, "table", (rows, width), last.tobytes())
    bitlathe("quantize", source, "-o", output)
    assert output.stat().st_size < 1e6 and output.with_suffix(".onnx.data").stat().st_size > 2e9
    (result,) = onnxruntime.InferenceSession(output).run(None, {"ids": np.int64([0, rows - 1])})
    expected = np.stack([0 * last, last]) @ weights
    assert np.linalg.norm(result - expected) < 0.03 * np.linalg.norm(expected)
    output.with_suffix(".onnx.data").unlink()


def one_product(path, seed=0, listed=False, **options):
    b = Builder(seed)
    y = b.MatMul("x", b.normal(64, 64))
    output = value(y, ["n", 64])
    if listed:
        output = onnx.helper.make_tensor_sequence_value_info(b.SequenceConstruct(y), 1, None)
    b.save(path, [value("x", ["n", 64])], [output], **options)
    return path


def test_no_error_is_reported_where_nothing_can_be_compared(bitlathe, tmp_path, output):
    samples = np.ones((8, 64), "f4")
    np.save(data := tmp_path / "x.npy", samples)
    lists = [one_product(tmp_path / f"{seed}.onnx", seed, listed=True) for seed in (1, 2)]
    assert "no output is a tensor" in bitlathe.fails("compare", *lists, "--data", data)

    samples[:, 3] = np.nan
    np.save(data, samples)
    models = [one_product(tmp_path / f"{seed}.onnx", seed) for seed in (1, 2)]
    assert "NaN or infinite" in bitlathe.fails("compare", *models, "--data", data)
    flags = ("--scheme=int4", "--validation", data, "--max-error=0.0001")
    assert "NaN or infinite" in bitlathe.fails("quantize", models[0], "-o", output, *flags)


def test_an_impossible_opset_is_refused(bitlathe, tmp_path):
    np.save(data := tmp_path / "x.npy", np.ones((8, 64), "f4"))
    model = one_product(tmp_path / "m.onnx", opset=1 << 31)
    assert "its opset is 2147483648" in bitlathe.fails("calibrate", model, "--data", data)


def test_countless_empty_samples_are_refused(bitlathe, tmp_path):
    np.save(data := tmp_path / "x.npy", np.ones((40_000_000, 0, 64), "f4"))
    model = one_product(tmp_path / "m.onnx")
    assert "samples are empty" in bitlathe.fails("calibrate", model, "--data", data)


def test_a_mask_is_not_written_out_as_a_constant(bitlathe, tmp_path, output):
    b = Builder()
    positions = b.Range(np.int64(0), np.int64(1024), np.int64(1))
    earlier = b.Less(*(b.Unsqueeze(positions, np.int64([axis])) for axis in (0, 1)))
    mask = b.Where(earlier, np.float32(0), np.float32(-1))
    y = b.Add(b.MatMul("x", b.normal(64, 1024)), mask)
    b.save(source := tmp_path / "m.onnx", [value("x", [1024, 64])], [value(y, [1024, 1024])])
    assert bitlathe("quantize", source, "-o", output)["output_bytes"] < source.stat().st_size / 2
    assert error(source, output, {"x": b.normal(1024, 64)}) < 0.02
