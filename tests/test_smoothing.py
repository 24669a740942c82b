"""--smooth, and the report's split of the loss between weights and activations."""

import gguf
import llama_cpp
import numpy as np
import pytest
from generated import (
    add_huge_channels,
    importance_for,
    shuffled_text,
    write_imatrix,
    write_llama_gguf,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("smoothing")


@pytest.fixture(scope="module")
def model(folder):
    return write_llama_gguf(folder / "float.gguf", hidden=256, edit=add_huge_channels)


@pytest.fixture(scope="module")
def text(folder):
    return shuffled_text(folder / "text.txt")


@pytest.fixture(scope="module")
def imatrix(bitlathe, folder, model, text):
    bitlathe("calibrate", model, "--data", text, "--tokens", 1024, "-o", folder / "imatrix.gguf")
    return folder / "imatrix.gguf"


@pytest.fixture(scope="module")
def judged(folder, model):
    words = shuffled_text(folder / "unseen.txt", 1, words=1200).read_text()
    original = llama_cpp.predictions(model, words, 2)
    return lambda file: llama_cpp.divergences(
        original, llama_cpp.predictions(file, words, 2)
    ).mean()


@pytest.fixture
def sources(text, imatrix):
    calibration = ("--calibration", text, "--tokens", 2048)
    return {
        "imatrix": ("--imatrix", imatrix, "--scheme", "q6_k"),
        "calibration": (*calibration, "--scheme", "q6_k"),
        "size": (*calibration, "--size", "6.7bpw"),
    }


@pytest.mark.parametrize("source", ["imatrix", "calibration", "size"])
def test_smoothing_loses_less_at_the_same_size(bitlathe, model, sources, judged, tmp_path, source):
    plain, smoothed = tmp_path / "plain.gguf", tmp_path / "smoothed.gguf"
    assert "smoothed_channels" not in bitlathe("quantize", model, "-o", plain, *sources[source])
    command = ("quantize", model, "-o", smoothed, *sources[source], "--smooth")
    planned = bitlathe(*command, "--dry-run")
    report = bitlathe(*command)

    assert judged(smoothed) < 0.5 * judged(plain)
    assert report["smoothed_channels"] >= 2 * 3 * 4
    assert planned["output_bytes"] == smoothed.stat().st_size
    assert llama_cpp.metadata(smoothed)["quantize.smoothed"] is True
    assert "quantize.smoothed" not in llama_cpp.metadata(plain)
    if source != "imatrix":
        assert report["kl_divergence"] == pytest.approx(judged(smoothed), rel=0.3)


def test_the_report_splits_the_loss(bitlathe, model, text, sources, judged, tmp_path):
    plain, widened, page = tmp_path / "plain.gguf", tmp_path / "wide.gguf", tmp_path / "loss.html"
    report = bitlathe("quantize", model, "-o", plain, *sources["calibration"], "--report", page)
    assert report["suggests_smooth"]
    assert "--smooth" in page.read_text()

    flags = ("--data", text.with_name("unseen.txt"), "--tokens", 1024, "--report", page)
    report = bitlathe("compare", model, plain, *flags)
    bitlathe("dequantize", plain, "-o", widened)
    assert report["kl_from_weights"] == pytest.approx(judged(widened), rel=0.05)
    assert report["kl_from_activations"] == pytest.approx(judged(plain) - judged(widened), rel=0.05)


def test_compare_undoes_the_scales(bitlathe, model, text, imatrix, tmp_path):
    out, page = tmp_path / "out.gguf", tmp_path / "loss.html"
    flags = ("--scheme", "q2_k", "--imatrix", imatrix, "--smooth")
    written = bitlathe("quantize", model, "-o", out, *flags)
    report = bitlathe("compare", model, out, "--data", text, "--tokens", 512, "--report", page)
    for made, found in zip(written["tensors"], report["tensors"], strict=True):
        assert found["relative_rmse"] == pytest.approx(made["relative_rmse"]), made["name"]
    # Each tensor was tried among the smoothed ones.
    assert max(row["kl_divergence"] for row in report["tensors"]) < report["kl_divergence"]
    assert not report["suggests_smooth"]
    assert "--smooth" not in page.read_text()


def test_smoothing_under_three_bits_gets_a_warning(bitlathe, model, imatrix, tmp_path):
    flags = ("--imatrix", imatrix, "--smooth", "--scheme=iq2_xxs", "--scheme=q4_k_m")
    report = bitlathe("quantize", model, "-o", tmp_path / "{scheme}.gguf", *flags)
    (warning,) = (text for text in report["warnings"] if "under 3 bits" in text)
    assert warning.startswith(report["files"][0]["output"])


def test_a_layer_with_a_strange_matrix_is_left_alone(bitlathe, tmp_path):
    def add_a_reader(arrays):
        arrays["blk.1.attn_extra.weight"] = arrays["blk.1.attn_q.weight"]

    model, out = write_llama_gguf(tmp_path / "m.gguf", edit=add_a_reader), tmp_path / "out.gguf"
    uneven = {name: means**4 for name, means in importance_for(model).items()}
    flags = ("--scheme", "f16", "--imatrix", write_imatrix(tmp_path / "i.gguf", uneven), "--smooth")
    bitlathe("quantize", model, "-o", out, *flags)
    before, after = llama_cpp.tensor_bytes(model), llama_cpp.tensor_bytes(out)
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {name for name in before if name.startswith("blk.0.")}
    assert "has been smoothed" in bitlathe("quantize", out, "-o", model, *flags)["warnings"][0]


def test_channels_that_are_never_used_keep_their_scale(bitlathe, tmp_path):
    model, out = write_llama_gguf(tmp_path / "m.gguf"), tmp_path / "out.gguf"
    uneven = {name: means**4 for name, means in importance_for(model).items()}
    for name, means in uneven.items():
        means[:, : 256 if name.startswith("blk.1.") else 100] = 0
    flags = ("--scheme", "f16", "--imatrix", write_imatrix(tmp_path / "i.gguf", uneven), "--smooth")
    bitlathe("quantize", model, "-o", out, *flags)
    before, after = ({t.name: t.data for t in gguf.GGUFReader(f).tensors} for f in (model, out))
    ratios = [before[n] / after[n] for n in ("blk.0.attn_norm.weight", "blk.1.attn_norm.weight")]
    assert np.all(ratios[0][:100] == 1)
    assert np.all(ratios[1] == 1)
    assert len(set(ratios[0])) > 2


def test_what_cannot_be_smoothed_is_refused(bitlathe, model, imatrix, tmp_path):
    out = tmp_path / "out.gguf"
    assert "--imatrix" in bitlathe.fails("quantize", model, "-o", out, "--smooth", status=2)
    message = bitlathe.fails("quantize", model, "-o", tmp_path / "t.npz", "--smooth", status=2)
    assert "--smooth applies only to GGUF" in message
    # Falcon's one norm feeds its attention and its feed-forward alike.
    for settings in ({"architecture": "falcon"}, {"dtype": "q8_0"}):
        other = write_llama_gguf(tmp_path / "other.gguf", **settings)
        message = bitlathe.fails("quantize", other, "-o", out, "--imatrix", imatrix, "--smooth")
        assert "no exact way" in message
    assert not out.exists()
