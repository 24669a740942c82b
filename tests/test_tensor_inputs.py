"""Files of tensors as people have them, good and bad."""

import io
import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from generated import write_llama_gguf
from safetensors.numpy import save_file
from tensor_format import read_arrays

X = np.random.default_rng(0).normal(size=(5, 7, 9)).astype(np.float32)


def npy_bytes(array, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asanyarray(array), **options)
    return buffer.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + data


def npz_bytes(save=np.savez, **arrays):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


@pytest.fixture
def refused(bitlathe, tmp_path):
    """The message for an input, after checking that the old output is all there is."""

    def call(data, *options, command="quantize", name="in.npy", status=1):
        if data is not None:
            (tmp_path / name).write_bytes(data)
        output = tmp_path / "out" / "old.safetensors"
        output.parent.mkdir(exist_ok=True)
        output.write_text("old")
        message = bitlathe.fails(command, tmp_path / name, "-o", output, *options, status=status)
        assert [path.read_text() for path in output.parent.iterdir()] == ["old"]
        return message

    return call


def test_every_way_of_saving_gives_the_same_file(bitlathe, tmp_path):
    old_header = '{"shape": (5L, 7L, 9L,),"fortran_order":False, "descr": "<f4"} \n'
    forms = [
        npy_bytes(X),
        npy_bytes(np.asfortranarray(X)),
        npy_bytes(X.astype(">f4"), version=(2, 0)),
        npy_bytes(np.asfortranarray(X, ">f8"), version=(3, 0)),
        with_header(old_header, X.tobytes()),
        npz_bytes(arr_0=X),
        npz_bytes(np.savez_compressed, arr_0=np.asfortranarray(X, np.float64)),
    ]
    results = set()
    for form in forms:
        (tmp_path / "größe 1.NPY").write_bytes(form)
        bitlathe("quantize", tmp_path / "größe 1.NPY", "-o", tmp_path / "Q.NPZ")
        results.add((tmp_path / "Q.NPZ").read_bytes())
    assert len(results) == 1
    assert zipfile.ZipFile(tmp_path / "Q.NPZ").testzip() is None


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_every_type_shape_and_order_read_as_numpy_reads_them(bitlathe, tmp_path, save):
    def counting(shape, dtype):
        return np.asfortranarray((np.arange(np.prod(shape)) % 1009).reshape(shape).astype(dtype))

    codes = ["f2", ">f2", "f8", "i1", ">i2", "i4", "i8", "u1", "u2", ">u4", "u8", "?"]
    arrays = {code: counting((3, 4), code) for code in codes}
    shapes = [(0, 3), (2, 140000), (1100, 1000), (3, 2, 1, 5, 70000), (5000, 3, 90)]
    arrays |= {
        f"größe/{shape}": counting(shape, "i4" if shape[0] > 99 else "u1") for shape in shapes
    }
    arrays["scalar"] = np.array(2.5)
    save(tmp_path / "in.npz", **arrays)
    bitlathe("dequantize", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    found = read_arrays(tmp_path / "out.npz")[0]
    assert list(found) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(
            found[name], array.astype(array.dtype.newbyteorder("<")), strict=True
        )


def test_an_archive_without_arrays(bitlathe, tmp_path):
    np.savez(tmp_path / "in.npz")
    assert bitlathe("quantize", tmp_path / "in.npz", "-o", tmp_path / "out.npz")["warnings"]
    assert read_arrays(tmp_path / "out.npz") == ({}, {})


def test_bad_numpy_files_name_their_cause(refused):
    def header(shape):
        return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")

    stored, deflated = npz_bytes(x=X), npz_bytes(np.savez_compressed, x=X)
    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02.")
    for data, words in [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"1.0, 2.0, 3.0\n", "not a npy file"),
        (checkpoint.getvalue(), "is a pickle"),
        (npy_bytes([{}]), "as a pickle"),
        (npy_bytes([1j]), "<c16"),
        (npy_bytes(np.zeros(2, "f4,i4")), "structured"),
        (npy_bytes(X)[:-1], "cut short"),
        (npy_bytes(X)[:20], "cut short"),
        (npy_bytes(X) * 2, "numpy.savez"),
        (b"\x93NUMPY\x09\x00" + bytes(9), "version 9"),
        (b"\x93NUMPY\x02\x00" + b"\xff" * 9, "limit"),
        (header("(-1,)"), "damaged"),
        (header("(2"), "damaged"),
        (header((2**40, 2**40)), "impossibly large"),
        (header((1,) * 65), "limit is 64"),
        (stored[:-30], "cut short"),
        (stored[:500] + bytes(8) + stored[508:], "checksum"),
        (deflated[:500] + bytes(8) + deflated[508:], "damaged"),
    ]:
        assert words in refused(data)


def test_weights_that_cannot_be_quantized(bitlathe, refused, tmp_path):
    bad = X.copy()
    bad[1, 2, 3] = -np.inf
    for scheme in ("int8", "int4,tensor", "nvfp4", "bf16"):
        message = refused(npz_bytes(good=X, mask=bad), "--scheme", scheme)
        assert '"mask" has infinity at index [1, 2, 3]' in message
    bitlathe("quantize", tmp_path / "in.npy", "-o", tmp_path / "q.npz", "--override", "mask=keep")
    np.testing.assert_array_equal(read_arrays(tmp_path / "q.npz")[0]["mask"], bad)
    assert "f16 holds up to 65504" in refused(npy_bytes(X * 1e6), "--scheme", "f16")
    assert "no axis 3" in refused(npy_bytes(X), "--granularity", "channel:3")


@pytest.mark.parametrize("command", ["quantize", "dequantize", "calibrate"])
def test_codes_with_another_tools_scales_are_refused_by_name(refused, tmp_path, command):
    arrays = {"up.weight": X.astype(ml_dtypes.float8_e4m3fn), "up.weight_scale_inv": X[0]}
    save_file(arrays, tmp_path / "in.safetensors")
    assert '"up.weight" is fp8_e4m3' in refused(None, command=command, name="in.safetensors")


def test_usage_errors(bitlathe, refused, tmp_path):
    for options, words in [
        (["--scheme", "int9"], "bitlathe schemes"),
        (["--scheme", "q4_k_m"], "preset for GGUF"),
        (["--granularity", "group:0"], "group:N"),
        (["--scheme", "mxfp4", "--granularity", "channel"], "no choice"),
        (["--override", "x=int8,fast"], "not an option"),
        (["--imatrix", "file"], "GGUF output"),
    ]:
        assert words in refused(npy_bytes(X), *options, status=2)
    source, output = tmp_path / "in.npy", tmp_path / "q.npy"
    assert "write .npz" in bitlathe.fails("quantize", source, "-o", output, status=2)
    bitlathe("quantize", source, "-o", output, "--scheme", "f16")
    np.testing.assert_array_equal(np.load(output), X.astype(np.float16), strict=True)


def test_a_damaged_description_is_refused(refused, tmp_path):
    good = {"type": "int4", "shape": [2, 4], "granularity": "channel", "scale": "s"}

    def message(version="1", scale=1.0, zero_point=0, **changes):
        arrays = {
            "w": np.zeros((2, 2), "u1"),
            "s": np.full(2, scale, "f4"),
            "z": np.full(2, zero_point, "i1"),
        }
        entries = {"w": good | {"zero_point": "z"} | changes}
        metadata = {"bitlathe.version": version, "bitlathe.tensors": json.dumps(entries)}
        save_file(arrays, tmp_path / "in.safetensors", metadata)
        return refused(None, command="dequantize", name="in.safetensors")

    assert "version 2" in message(version="2")
    assert "later bitlathe" in message(type="int9")
    assert "u8 [2, 20]" in message(shape=[2, 40])
    assert "impossibly large" in message(shape=[2**40, 2**40])
    assert "no axis 5" in message(granularity="channel:5")
    assert '"missing"' in message(scale=1.0, offset="missing")
    assert "array of its own" in message(offset="s")
    assert "above 0" in message(scale=np.nan)
    assert "from -8 to 7" in message(zero_point=9)


@pytest.mark.parametrize("scheme", ["q4_0", "int8"])
def test_shards_that_were_quantized_one_by_one(bitlathe, tmp_path, scheme):
    (folder := tmp_path / "model").mkdir()
    weights = {name: np.resize(X, (8, 64)) + i for i, name in enumerate("ab")}
    for name, array in weights.items():
        save_file({name: array}, source := tmp_path / "float.safetensors")
        bitlathe("quantize", source, "-o", folder / f"{name}.safetensors", "--scheme", scheme)
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    bitlathe("dequantize", folder, "-o", tmp_path / "back.npz")
    restored = np.load(tmp_path / "back.npz")
    assert set(restored) == set(weights)
    assert all(np.allclose(restored[name], weights[name], atol=0.5) for name in weights)


@pytest.mark.parametrize("ending", [".safetensors", ".npz"])
def test_a_name_that_is_not_utf8_is_not_written(bitlathe, tmp_path, ending):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    model.write_bytes(model.read_bytes().replace(b"output_norm", b"output_nor\xff"))
    assert "not UTF-8" in bitlathe.fails("dequantize", model, "-o", tmp_path / f"out{ending}")


def test_a_gguf_file_does_not_become_a_checkpoint(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    message = bitlathe.fails("dequantize", model, "-o", f"{tmp_path}/out/", status=2)
    assert "made from a checkpoint" in message


def test_compare_goes_by_bytes_where_float32_will_not_do(bitlathe, tmp_path):
    for name, step in (("a", 0), ("b", 1000)):
        arrays = {"steps": np.int64([2**40 + step]), "turns": np.complex64([1j]), "w": X}
        save_file(arrays, tmp_path / f"{name}.safetensors")
    report = bitlathe("compare", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert (report["compared"], report["identical"]) == (3, 2)
    assert ['"steps" differs' in warning for warning in report["warnings"]] == [True]
