"""What holds for every format alike."""

import numpy as np
import onnx_models
import pytest
from generated import write_checkpoint, write_llama_gguf


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_llama_gguf(folder / "m.gguf", layers=1)
    write_checkpoint(folder / "checkpoint")
    onnx_models.residual_network(folder / "m.onnx")
    np.savez(folder / "m.npz", *np.random.default_rng(0).standard_normal((2, 8, 64), "f4"))
    return folder


@pytest.mark.parametrize(
    ("source", "output"),
    [("m.gguf", "q.gguf"), ("m.onnx", "q.onnx"), ("m.npz", "q.npz"), ("checkpoint", "q")],
)
def test_keep_leaves_a_tensor_as_it_is_and_the_keys_are_alike(bitlathe, folder, source, output):
    job = ("quantize", folder / source, "-o", folder / output, "--force")
    changed = [row for row in bitlathe(*job)["tensors"] if row["type"] != row["source_type"]]
    report = bitlathe(*job, "--override", f"^{changed[0]['name']}$=keep")
    kept = next(row for row in report["tensors"] if row["name"] == changed[0]["name"])
    assert kept["type"] == kept["source_type"] and kept["bytes"] > changed[0]["bytes"]
    usual = "input output scheme dry_run weights input_bytes output_bytes compression types seconds"
    assert {*usual.split(), "bits_per_weight", "warnings"} < report.keys()


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("quantize m.gguf -o model.q4_k_m", "end the output in .gguf"),
        ("dequantize m.onnx -o d.onnx", "compare --data"),
        ("compare m.npz m.npz --data auto", "leave it out"),
        ("compare m.onnx m.onnx --data auto", ".npz"),
        ("calibrate m.onnx --data auto", ".npz"),
        ("calibrate m.gguf --data auto -o i.safetensors", "IMATRIX.gguf"),
    ],
)
def test_a_mistake_is_a_usage_error_with_its_cure(bitlathe, folder, command, cure):
    assert cure in bitlathe.fails(*command.split(), status=2, cwd=folder)
