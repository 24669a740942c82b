"""GGUF models and imatrix files, in the forms that people have them."""

import llama_cpp
import numpy as np
import pytest
from generated import importance_for, write_imatrix, write_llama_gguf

DOWN = "blk.1.ffn_down_exps.weight"


@pytest.fixture
def quantized(bitlathe, tmp_path):
    """The tensors that a run writes to out.gguf."""

    def run(model, *options):
        bitlathe("quantize", model, "-o", tmp_path / "out.gguf", *options)
        return llama_cpp.tensor_bytes(tmp_path / "out.gguf")

    return run


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_llama_gguf(tmp_path_factory.mktemp("experts") / "m.gguf", experts=4, hidden=256)


def test_any_part_of_a_split_gives_one_whole_model(quantized, tmp_path):
    whole = write_llama_gguf(tmp_path / "whole.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "my modèle")
    expected = quantized(whole)
    parts = sorted(tmp_path.glob("my modèle-*"))
    assert len(parts) == 3
    for part in parts:
        assert quantized(part) == expected
    assert not [key for key in llama_cpp.metadata(tmp_path / "out.gguf") if "split" in key]
    assert np.isfinite(llama_cpp.logits(tmp_path / "out.gguf", [1, 2, 3])).all()


def test_a_split_with_a_part_missing_or_renamed(bitlathe, tmp_path):
    first = write_llama_gguf(tmp_path / "m.gguf", tensors_per_part=8)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf is missing" in bitlathe.fails("inspect", first)
    assert "found by name" in bitlathe.fails("inspect", first.rename(tmp_path / "m.gguf"))


def test_no_part_of_a_split_is_replaced(bitlathe, tmp_path):
    first = write_llama_gguf(tmp_path / "m.gguf", tensors_per_part=8)
    last = tmp_path / "m-00003-of-00003.gguf"
    before = last.read_bytes()
    assert bitlathe.run("quantize", first, "-o", last).returncode != 0
    assert last.read_bytes() == before


def test_alignment_and_upper_case_endings(quantized, tmp_path):
    expected = quantized(write_llama_gguf(tmp_path / "usual.gguf"))
    assert quantized(write_llama_gguf(tmp_path / "WIDE.GGUF", alignment=4096)) == expected
    assert llama_cpp.metadata(tmp_path / "out.gguf")["general.alignment"] == 4096
    assert np.isfinite(llama_cpp.logits(tmp_path / "out.gguf", [1, 2, 3])).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:1000], "cut short"),
        (lambda _: b"", "empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda _: b"<!DOCTYPE html>\n<html>", "web page"),
    ],
)
def test_a_bad_download_is_named(bitlathe, tmp_path, damage, message):
    model = write_llama_gguf(tmp_path / "m.gguf", layers=1)
    model.write_bytes(damage(model.read_bytes()))
    assert message in bitlathe.fails("quantize", model, "-o", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [model]


def test_both_imatrix_forms_give_one_result(quantized, experts, tmp_path):
    means = importance_for(experts)
    new = quantized(experts, "--imatrix", write_imatrix(tmp_path / "i.gguf", means))
    old = quantized(experts, "--imatrix", write_imatrix(tmp_path / "i.dat", means, legacy=True))
    assert new == old
    assert new[DOWN] != quantized(experts)[DOWN]


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_an_imatrix_from_llama_imatrix(bitlathe, experts, tmp_path, form):
    text, imatrix = tmp_path / "text.txt", tmp_path / f"i.{form}"
    text.write_text(" ".join(str(number**3) for number in range(40)))
    options = ("-o", imatrix, "--output-format", form, "-c", 64, "-t", 1, "--no-ppl")
    llama_cpp.run("llama-imatrix", "-m", experts, "-f", text, *options)
    bitlathe("quantize", experts, "-o", tmp_path / "ours.gguf", "--imatrix", imatrix)
    llama_cpp.run("llama-quantize", "--imatrix", imatrix, experts, tmp_path / "stock.gguf", "q4_0")
    ours, stock = (llama_cpp.metadata(tmp_path / name) for name in ("ours.gguf", "stock.gguf"))
    for key in ("quantize.imatrix.entries_count", "quantize.imatrix.chunks_count"):
        assert ours[key] == stock[key]


def test_an_unreached_expert_changes_no_other(bitlathe, quantized, experts, tmp_path):
    means = importance_for(experts)
    reached = quantized(experts, "--imatrix", write_imatrix(tmp_path / "all.gguf", means))[DOWN]
    imatrix = write_imatrix(tmp_path / "some.gguf", means, unreached=[2])
    missed = quantized(experts, "--imatrix", imatrix)[DOWN]
    changed = np.frombuffer(reached, np.uint8) != np.frombuffer(missed, np.uint8)
    assert changed.reshape(4, -1).any(axis=1).tolist() == [False, False, True, False]
    report = bitlathe("quantize", experts, "-o", tmp_path / "out.gguf", "--imatrix", imatrix)
    assert "18 of 24 experts" in report["warnings"][0]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mean: np.where(mean == mean.max(), np.nan, mean), "nan"),
        (lambda mean: -mean, "not negative"),
        (lambda mean: mean[:, :128], "needs 1024"),
        (lambda mean: mean[:1], "needs 1024"),
    ],
)
def test_a_bad_imatrix_names_the_tensor(bitlathe, experts, tmp_path, legacy, damage, message):
    means = importance_for(experts)
    imatrix = write_imatrix(tmp_path / "i", means | {DOWN: damage(means[DOWN])}, legacy=legacy)
    said = bitlathe.fails("quantize", experts, "-o", tmp_path / "out.gguf", "--imatrix", imatrix)
    assert DOWN in said and message in said
    assert list(tmp_path.iterdir()) == [imatrix]


def test_other_files_given_as_an_imatrix(bitlathe, experts, tmp_path):
    def refusal(imatrix):
        return bitlathe.fails("quantize", experts, "-o", tmp_path / "o.gguf", "--imatrix", imatrix)

    (tmp_path / "text.txt").write_text("The text that the imatrix was to be made from.")
    assert "not an imatrix" in refusal(tmp_path / "text.txt")
    assert "not an imatrix" in refusal(experts)
    legacy = write_imatrix(tmp_path / "i.dat", importance_for(experts), legacy=True)
    legacy.write_bytes(legacy.read_bytes()[:5000])
    assert "cut short" in refusal(legacy)
