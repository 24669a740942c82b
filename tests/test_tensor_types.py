"""Types that other tools write, and that bitlathe lists, copies and decodes."""

import json
import struct

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
import pytest
from generated import write_llama_gguf
from safetensors.numpy import load_file

EVERY_BYTE = np.arange(256, dtype=np.uint8)
NIBBLES = np.stack([EVERY_BYTE & 15, EVERY_BYTE >> 4], axis=-1)
VALUES = {
    "F8_E8M0": EVERY_BYTE.view(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": EVERY_BYTE.view(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": EVERY_BYTE.view(ml_dtypes.float8_e5m2fnuz),
    "F4": NIBBLES.view(ml_dtypes.float4_e2m1fn),
}
WEIGHTS = ("F32", [4, 64], np.linspace(-1, 1, 256, dtype=np.float32).tobytes())


def write_safetensors(path, **tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def stored(path, name):
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    entry = json.loads(content[8:start])[name]
    return entry["dtype"], entry["shape"], content[start:][slice(*entry["data_offsets"])]


@pytest.mark.parametrize("dtype", VALUES)
def test_every_code_is_decoded_as_in_ml_dtypes(bitlathe, tmp_path, dtype):
    expected = VALUES[dtype].astype(np.float32).reshape(4, -1)
    tensor = (dtype, list(expected.shape), EVERY_BYTE.tobytes())
    source = write_safetensors(tmp_path / "in.safetensors", x=tensor)
    bitlathe("dequantize", source, "-o", tmp_path / "out.safetensors")
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["x"], expected)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("F8_E8M0", [4, 48]),
        ("F8_E4M3FNUZ", [192]),
        ("F8_E5M2FNUZ", [192]),
        ("F4", [384]),
        ("F6_E2M3", [4, 64]),
        ("F6_E3M2", [256]),
        ("C64", [4, 6]),
    ],
)
def test_it_is_listed_and_copied_beside_weights(bitlathe, tmp_path, dtype, shape):
    tensor = (dtype, shape, EVERY_BYTE[:128].tobytes() + bytes(64))
    source = write_safetensors(tmp_path / "in.safetensors", x=tensor, w=WEIGHTS)
    listed = bitlathe("inspect", source)["tensors"][0]
    assert (listed["type"], listed["shape"], listed["bytes"]) == (dtype.lower(), shape, 192)
    output = tmp_path / "out.safetensors"
    bitlathe("quantize", source, "-o", output, "--report", tmp_path / "report.html")
    assert stored(output, "x") == tensor
    assert stored(output, "w")[0] == "I8"


def test_fnuz_weights_are_quantized_with_a_warning(bitlathe, tmp_path):
    tensor = ("F8_E4M3FNUZ", [2, 64], EVERY_BYTE[:128].tobytes())
    source = write_safetensors(tmp_path / "in.safetensors", x=tensor)
    report = bitlathe("quantize", source, "-o", tmp_path / "out.npz", "--scheme", "f32")
    assert "already quantized" in report["warnings"][0]
    expected = VALUES["F8_E4M3FNUZ"][:128].astype(np.float32).reshape(2, 64)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["x"], expected)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"x": ("F4", [2, 3], bytes(3))}, "multiples of 2"),
        ({"x": ("C64", [1], bytes(8)), "w": WEIGHTS}, '"x" is stored as c64'),
        ({"x": ("F4", [2, 32], bytes(32)), "x_scale": ("F8_E8M0", [2, 1], bytes(2))}, "x_scale"),
    ],
)
def test_what_cannot_be_written_is_refused(bitlathe, tmp_path, tensors, words):
    source = write_safetensors(tmp_path / "in.safetensors", **tensors)
    assert words in bitlathe.fails("quantize", source, "-o", tmp_path / "out.npz")


@pytest.mark.parametrize(("number", "name", "row_bytes"), [(42, "q2_0", 18), (43, "f8_e4m3", 64)])
def test_new_gguf_types_are_listed_and_requantized(bitlathe, tmp_path, number, name, row_bytes):
    """tests/cpp/blocks_test.cpp holds their decoders to ggml's."""
    tensor = b"blk.0.ffn_up.weight"
    header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, len(tensor)) + tensor
    header += struct.pack("<IQQIQ", 2, 64, 16, number, 0)
    source = tmp_path / "in.gguf"
    source.write_bytes(header + bytes(-len(header) % 32) + b"\x39" * 16 * row_bytes)
    assert bitlathe("inspect", source)["tensors"][0]["type"] == name
    report = bitlathe("quantize", source, "-o", tmp_path / "out.gguf", "--scheme", "q8_0")
    assert "already quantized" in report["warnings"][0]
    (written,) = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    scale = np.frombuffer(b"\x39\x39", np.float16)[0]
    expected = np.tile([0, scale, 2 * scale, -scale], 16) if name == "q2_0" else np.full(64, 1.125)
    values = gguf.dequantize(written.data, written.tensor_type)
    np.testing.assert_allclose(values, np.tile(expected, (16, 1)), rtol=0.01)


@pytest.mark.parametrize("options", [(), ("--scheme", "q2_k"), ("--scheme", "f16")])
def test_mxfp4_is_copied_bit_for_bit(bitlathe, tmp_path, options):
    model = write_llama_gguf(tmp_path / "m.gguf", experts=4, hidden=256, dtype="mxfp4")
    report = bitlathe("quantize", model, "-o", tmp_path / "out.gguf", *options)
    assert llama_cpp.tensor_bytes(tmp_path / "out.gguf") == llama_cpp.tensor_bytes(model)
    assert report["warnings"] == []


def test_an_override_requantizes_mxfp4(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", experts=4, hidden=256, dtype="mxfp4")
    bitlathe("quantize", model, "-o", tmp_path / "out.gguf", "--override", "exps=f32")
    before, after = (gguf.GGUFReader(path).tensors for path in (model, tmp_path / "out.gguf"))
    widened = [(old, new) for old, new in zip(before, after, strict=True) if "exps" in old.name]
    assert len(widened) == 6
    for old, new in widened:
        np.testing.assert_array_equal(new.data, gguf.dequantize(old.data, old.tensor_type))
