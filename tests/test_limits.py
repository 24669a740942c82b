"""What docs/limits.md says a file may not do. `./dev bench refusals` times the same files."""

import resource

import bitlathe as package
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import Builder, value
from oversized import CASES, GB, external_tensor, onnx_model, write_case


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (GB, GB))


@pytest.mark.parametrize("name", CASES)
def test_a_false_or_oversized_claim_is_refused_before_memory_is_set_aside(bitlathe, tmp_path, name):
    path = write_case(tmp_path, name)
    output = path.with_stem("out")
    message = bitlathe.fails(
        "quantize", path, "-o", output, "--threads", 1, preexec_fn=limit_memory
    )
    path.unlink()
    at_fault = path.with_name("weights.data") if name == "data.onnx" else path
    assert str(at_fault) in message and CASES[name][2] in message.replace(str(tmp_path), "")
    assert not output.exists()


def test_statistics_take_memory_for_the_cells_that_they_hold(bitlathe, tmp_path):
    """These 64 histograms of a million bins would take 2 GB, and each has one cell in use."""
    constant = package.CalibrationData(np.float32([3, 3]), num_bins=2**20)
    path = tmp_path / "statistics.safetensors"
    package.save_statistics(path, {str(number): constant for number in range(64)})
    assert path.stat().st_size < 20_000
    report = bitlathe("calibrate", path, path, "--threads", 1, preexec_fn=limit_memory)
    assert [(row["count"], row["median"]) for row in report["tensors"]] == [(4, 3)] * 64


def sparse(tensor):
    indices = helper.make_tensor("indices", onnx.TensorProto.INT64, [1], [0])
    return helper.make_sparse_tensor(tensor, indices, [1])


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "absolute", "link"])
@pytest.mark.parametrize(
    "holder", [lambda t: t, lambda t: [t], sparse], ids=["one", "list", "sparse"]
)
def test_external_data_stays_in_the_models_folder(bitlathe, tmp_path, location, holder):
    (secret := tmp_path / "secret").write_bytes(b"1234")
    (tmp_path / "model/inner").mkdir(parents=True)
    (tmp_path / "model/link").symlink_to(secret)
    tensor = external_tensor("t", 4, str(secret) if location == "absolute" else location)
    path = tmp_path / "model/model.onnx"
    path.write_bytes(onnx_model([helper.make_node("Any", [], ["y"], held=holder(tensor))]))
    for command in (["inspect", path], ["quantize", path, "-o", tmp_path / "out.onnx"]):
        assert "outside the model's folder" in bitlathe.fails(*command)


def test_a_function_is_checked_before_it_is_inlined(bitlathe, tmp_path):
    def refusal(node, output="b"):
        function = helper.make_function(
            "own", "F", ["a"], [output], [node], [helper.make_opsetid("", 16)]
        )
        call = helper.make_node("F", ["x"], ["y"], domain="own")
        (path := tmp_path / "model.onnx").write_bytes(onnx_model([call], functions=[function]))
        return bitlathe.fails("quantize", path, "-o", tmp_path / "out.onnx")

    assert "not a valid ONNX model" in refusal(helper.make_node("Relu", ["a"], ["b"]), "unmade")
    outside = helper.make_node("Constant", [], ["b"], value=external_tensor("t", 4, "../secret"))
    assert "outside the model's folder" in refusal(outside)


def test_external_data_is_followed_through_the_links_of_the_hub_cache(bitlathe, tmp_path):
    b = Builder()
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    ends = [value("x", [1, 64])], [value(b.linear("x", 64, 64), [1, 64])]
    b.save(snapshot / "model.onnx", *ends, save_as_external_data=True, location="model.onnx_data")
    bitlathe("quantize", snapshot / "model.onnx", "-o", output := tmp_path / "out.onnx")
    expected = onnx.load(output)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    bitlathe("quantize", snapshot / "model.onnx", "-o", output)
    assert onnx.load(output) == expected


def test_a_name_too_long_to_search_is_refused_only_with_an_override(bitlathe, tmp_path):
    b = Builder()
    product = b.MatMul("x", b.normal(64, 64), name="n" * 100_000)
    b.save(path := tmp_path / "model.onnx", [value("x", [1, 64])], [value(product, [1, 64])])
    job = ("quantize", path, "-o", tmp_path / "out.onnx")
    assert bitlathe(*job)["compression"] > 0
    assert "at most 4096" in bitlathe.fails(*job, "--override", ".*x=f32")
