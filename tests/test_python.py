"""The Python package on arrays and files. NumPy and PyTorch are the oracles."""

import concurrent.futures
import doctest
import pickle
import re
import signal
import subprocess
import sys
import threading
import warnings

import bitlathe as bl
import numpy as np
import onnx_models
import pytest
import safetensors.numpy
import torch
from conftest import BUILD

ROOT = BUILD.parent.parent
RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.standard_normal((70, 96), "f")


def test_codes_and_scales_are_those_of_pytorch():
    q = bl.quantize(MATRIX, "uint8", granularity="channel")
    scales, zero_points = torch.tensor(q.scales), torch.tensor(q.zero_points)
    expected = torch.fake_quantize_per_channel_affine(
        torch.tensor(MATRIX), scales, zero_points, 0, 0, 255
    )
    np.testing.assert_allclose(q.dequantize(), expected, atol=1e-6)
    assert (q.shape, q.dtype, q.scheme, q.offsets) == ((70, 96), "uint8", "uint8,channel", None)
    assert bl.QuantizedTensor.from_codes(q.codes, q.scheme, q.scales, q.zero_points) == q
    assert bl.quantize(MATRIX, q.scheme, scales=q.scales, zero_points=q.zero_points) == q

    grouped = bl.quantize(MATRIX, "int4,group:32")
    assert grouped.nbytes == 70 * 48 + 70 * 3 * 4
    assert np.array_equal(grouped.dequantize(), grouped.codes * grouped.scales.repeat(32, axis=1))


def test_any_layout_gives_the_result_of_a_contiguous_copy():
    unaligned = np.frombuffer(b"\0" + MATRIX.tobytes(), "f", offset=1).reshape(MATRIX.shape)
    views = [
        MATRIX.T,
        MATRIX[::-1, 3::2],
        MATRIX.astype(">f4"),
        unaligned,
        MATRIX[:0],
        MATRIX[1, 1],
    ]
    views += [np.broadcast_to(MATRIX[0], (3, 96)), MATRIX.astype("d"), MATRIX.tolist()]
    for view in views:
        assert bl.quantize(view) == bl.quantize(np.array(view, "f", order="C"))
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        tensor = torch.tensor(MATRIX, requires_grad=True).to(dtype).T[1:]
        assert bl.quantize(tensor) == bl.quantize(tensor.float().detach().numpy())
        assert bl.quantize(tensor).dequantize().dtype == torch.float32


def test_arrays_are_not_copied():
    # A copy would take 2 ** 42 bytes or more, and a shape error shows that none was tried.
    for huge in (
        np.broadcast_to(np.float32(1), (1 << 21, 1 << 20)),
        torch.ones(1, dtype=torch.bfloat16).expand(1 << 21, 1 << 20),
    ):
        with pytest.raises(bl.Error, match="must be 70"):
            huge @ bl.quantize(MATRIX)


@pytest.mark.parametrize(
    "scheme", ["int8", "uint8,channel", "int4,group:32", "bf16", "nf4", "q8_0"]
)
def test_products_are_those_of_the_dequantized(scheme):
    q = bl.quantize(MATRIX, scheme)
    w = q.dequantize().astype("d")
    x, y = RANDOM.standard_normal((2, 5, 70), "f"), RANDOM.standard_normal((96, 7), "f")
    qy, qv = bl.quantize(y, "uint8"), bl.quantize(y[:, 0], "int8")
    for found, expected in [
        (x @ q, x @ w),
        (x[0, 0] @ q, x[0, 0] @ w),
        (q @ y, w @ y),
        (q @ y[:, 0], w @ y[:, 0]),
        (q @ qy, w @ qy.dequantize()),
        (q @ qv, w @ qv.dequantize()),
        (qv @ qv, qv.dequantize() @ qv.dequantize()),
        (bl.matmul(y.T, q, transpose_right=True), y.T @ w.T),
    ]:
        assert found.shape == expected.shape and found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert torch.equal(torch.tensor(x) @ q, torch.tensor(x @ q))
    assert bl.measure_error(x @ w, bl.matmul(x, q, activations="int8")).relative_rmse < 0.01


def test_errors_carry_their_code_and_pickle():
    for call, code, words in [
        (lambda: bl.quantize([1.0, np.nan]), "NonFinite", "element 1"),
        (lambda: bl.quantize(MATRIX, "int9"), "InvalidArgument", "int9"),
        (lambda: bl.quantize(MATRIX.astype(complex)), "TypeMismatch", "real numbers"),
        (lambda: bl.quantize("model.gguf"), "InvalidArgument", "quantize_file"),
        (lambda: bl.quantize(torch.ones(2, device="meta")), "Unsupported", "on the CPU"),
        (lambda: bl.quantize(MATRIX, scales=[-1]), "InvalidQuantizationScale", "scale"),
        (lambda: bl.load("missing.npz"), "Io", "missing.npz"),
    ]:
        with pytest.raises(bl.Error, match=words) as caught:
            call()
        assert pickle.loads(pickle.dumps(caught.value)).code == code


def test_error_measures_are_numpys():
    q = bl.quantize(MATRIX, "int4")
    found, error = bl.measure_error(MATRIX, q), MATRIX.astype("d") - q.dequantize()
    assert found.rmse == pytest.approx(np.sqrt(np.mean(error**2)))
    assert (found.count, found.max_error) == (MATRIX.size, pytest.approx(abs(error).max()))


def test_tensors_save_load_and_pickle(tmp_path):
    tensors = {"w": bl.quantize(MATRIX, "uint4,group:32"), "steps": np.arange(3)}
    for name in ("t.safetensors", "t.npz"):
        bl.save(tmp_path / name, tensors)
        loaded = bl.load(tmp_path / name)
        assert loaded["w"] == tensors["w"] and loaded["steps"].tolist() == [0, 1, 2]
    assert pickle.loads(pickle.dumps(tensors["w"])) == tensors["w"]


def test_statistics_pickle_merge_and_calibrate(tmp_path):
    whole = bl.CalibrationData(MATRIX)
    assert (whole.min, whole.std_dev) == (MATRIX.min(), pytest.approx(MATRIX.std()))
    assert whole.percentile(90) == pytest.approx(np.percentile(MATRIX, 90), abs=0.01)
    merged = pickle.loads(pickle.dumps(bl.CalibrationData()))
    for part in (MATRIX[:9], torch.tensor(MATRIX[9:])):
        merged.merge(pickle.loads(pickle.dumps(bl.CalibrationData(part))))
    np.testing.assert_array_equal(merged.histogram()[0], whole.histogram()[0])

    q = bl.quantize(MATRIX, "uint8", calibration=merged, method="percentile:99")
    assert (q.scales, q.zero_points) == whole.params("percentile:99", "uint8")
    assert bl.measure_error(MATRIX, q).share_clipped == pytest.approx(0.02, abs=0.005)
    bl.save_statistics(tmp_path / "s.safetensors", {"x": whole})
    assert bl.load_statistics(tmp_path / "s.safetensors") == {"x": whole}


def test_commands_return_what_the_command_prints(bitlathe, tmp_path):
    source, output, back = (tmp_path / f"{name}.safetensors" for name in "abc")
    safetensors.numpy.save_file({"w": MATRIX, "v": MATRIX + 1}, source)
    for report, arguments in [
        (
            bl.quantize_file(source, output, "int4", overrides={"^v": "f16"}),
            ["quantize", source, "-o", output, "--scheme=int4", "--override=^v=f16"],
        ),
        (bl.dequantize_file(output, back), ["dequantize", output, "-o", back]),
        (bl.compare_files(source, output), ["compare", source, output]),
        (bl.calibrate_file(source, bins=64), ["calibrate", source, "--bins=64"]),
        (bl.inspect_file(output), ["inspect", output]),
        (bl.list_schemes(), ["schemes"]),
    ]:
        assert report | {"seconds": 0} == bitlathe(*arguments) | {"seconds": 0}
    with pytest.warns(UserWarning, match="nothing"):
        bl.quantize_file(source, output, overrides=["nothing=f16"], dry_run=True)


def test_onnx_models_work_beside_the_onnx_package(bitlathe, tmp_path):
    source, output, samples = tmp_path / "-a.onnx", tmp_path / "b.onnx", tmp_path / "x.npz"
    onnx_models.residual_network(source)
    np.savez(samples, onnx_models.images(8))
    with warnings.catch_warnings(action="ignore"):
        report = bl.quantize_file(source, output, calibration=samples, overrides={"^Conv0$": "f32"})
        compared = bl.compare_files(source, output, data=samples)
    assert report["form"] == "static int8" and report["in_float"][0]["name"] == "Conv0"
    assert 0 < compared["output_error"] < 0.1
    assert bl.inspect_file(output) == bitlathe("inspect", output)
    with pytest.raises(bl.Error, match="nf4") as raised:
        bl.quantize_file(source, output, "nf4")
    assert raised.value.code == "InvalidArgument"


@pytest.mark.parametrize("command", ["quantize", "calibrate", "compare"])
def test_every_flag_is_a_keyword(bitlathe, command):
    function = getattr(bl, "compare_files" if command == "compare" else f"{command}_file")
    flags = re.findall(r"^ +(?:-\w, +)?--([a-z-]+)", bitlathe.run(command, "--help").stdout, re.M)
    renamed = {"override": "overrides", "context": "context_tokens"}
    keywords = {renamed.get(flag, flag.replace("-", "_")) for flag in flags}
    assert keywords - function.__annotations__.keys() == {"help", "threads", "json", "quiet"}


def test_a_long_call_lets_other_threads_run_and_stops_on_ctrl_c():
    minutes_of_work = np.broadcast_to(np.float32(1), (1 << 17, 1 << 19))
    main = threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can send the signal only if the call has let go of the GIL.
    threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        bl.measure_error(minutes_of_work, minutes_of_work)
    signal.signal(signal.SIGINT, previous)
    q = bl.quantize(MATRIX)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(
            np.array_equal(it, MATRIX.T @ q) for it in pool.map(q.__rmatmul__, [MATRIX.T] * 9)
        )


def test_pytorch_is_not_imported_and_the_stub_is_current():
    script = (
        "import sys, bitlathe, nanobind.stubgen as stubgen;"
        "bitlathe.quantize([1.0]); assert 'torch' not in sys.modules;"
        "stub = stubgen.StubGen(bitlathe._core); stub.put(bitlathe._core);"
        "print(stub.get(), end='')"
    )
    stub = subprocess.check_output([sys.executable, "-c", script], cwd=BUILD / "python", text=True)
    committed = (ROOT / "python/bitlathe/_core.pyi").read_text()
    assert stub == committed, "run ./dev build python_stubs"


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(bl) == (0, 3)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    assert len(blocks) >= 4
    exec("\n".join(blocks), {})
