"""--calibration and --size, and `calibrate` and `compare` on language models."""

import re
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
from generated import (
    TEXT,
    add_huge_channels,
    correlate,
    shuffled_text,
    write_checkpoint,
    write_llama_gguf,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("calibrated")


@pytest.fixture(scope="module")
def model(folder):
    return write_llama_gguf(folder / "float.gguf", hidden=256, edit=correlate)


@pytest.fixture(scope="module")
def experts(folder):
    def silence_the_last_expert(arrays):
        # Of two opposite pairs, two always score above 0.
        for layer in range(2):
            router = arrays[f"blk.{layer}.ffn_gate_inp.weight"]
            router[2:4], router[4] = -router[:2], 0

    path = folder / "experts.gguf"
    return write_llama_gguf(path, width=64, hidden=96, experts=5, edit=silence_the_last_expert)


@pytest.fixture(scope="module")
def text(folder):
    return shuffled_text(folder / "text.txt", 0)


@pytest.fixture(scope="module")
def unseen(folder):
    return shuffled_text(folder / "unseen.txt", 1, words=1200)


@pytest.fixture
def calibrated(bitlathe, text, tmp_path):
    def run(model, *flags, output=tmp_path / "out.gguf", calibration=text):
        flags = ("--calibration", calibration, "--tokens", 2048, *flags)
        return bitlathe("quantize", model, "-o", output, *flags), output

    return run


def stock_comparison(original, quantized, text):
    logits = original.with_suffix(".logits")
    command = ("llama-perplexity", "-f", text, "-c", 512, "--chunks", 2, "-t", 1)
    if not logits.exists():
        llama_cpp.run(*command, "-m", original, "--kl-divergence-base", logits)
    command += ("-m", quantized, "--kl-divergence-base", logits, "--kl-divergence")
    # On a busy machine it can exit before its logging thread has printed the last lines.
    outputs = (llama_cpp.run(*command).stdout.decode(errors="replace") for _ in range(50))
    output = next(output for output in outputs if "Same top p:" in output)
    return lambda label: [
        float(n) for n in re.findall(rf"{label} *: *([\d.]+)(?: ± *([\d.]+))?", output)[-1] if n
    ]


def judged(original, quantized, text):
    before, after = (llama_cpp.predictions(f, text.read_text(), 2) for f in (original, quantized))
    return llama_cpp.divergences(before, after).mean()


def stock_imatrix(model, text, path):
    flags = ("-c", 512, "--chunks", 4, "--no-ppl", "--process-output", "-t", 1)
    llama_cpp.run("llama-imatrix", "-m", model, "-f", text, "-o", path, *flags)
    return path


@pytest.mark.parametrize("scheme", ["q2_k", "iq3_xxs", "q4_k_m"])
def test_calibration_loses_less_than_stock_at_its_size(
    calibrated, model, text, unseen, tmp_path, scheme
):
    report, ours = calibrated(model, "--scheme", scheme)
    stock = tmp_path / "stock.gguf"
    imatrix = stock_imatrix(model, text, tmp_path / "imatrix.gguf")
    llama_cpp.quantize(model, stock, scheme, imatrix)
    assert ours.stat().st_size <= stock.stat().st_size
    our_loss, stock_loss = (judged(model, f, unseen) for f in (ours, stock))
    assert our_loss < 0.7 * stock_loss
    assert report["calibration_tokens"] == 2048
    assert report["kl_divergence"] == pytest.approx(our_loss, rel=0.3)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "imatrix.gguf",
        "out.gguf",
        "stock.gguf",
    ]


def test_compare_agrees_with_llama_perplexity(bitlathe, model, unseen, tmp_path):
    blocks, quantized = tmp_path / "q3.gguf", tmp_path / "widened.gguf"
    bitlathe("quantize", model, "-o", blocks, "--scheme", "q3_k_s")
    # That program multiplies in float where our llama.cpp rounds activations, so both get floats.
    bitlathe("dequantize", blocks, "-o", quantized)
    ours = bitlathe("compare", model, quantized, "--data", unseen, "--tokens", 1024)
    stock = stock_comparison(model, quantized, unseen)
    expected = {
        "Mean +KLD": [ours["kl_divergence"], ours["kl_standard_error"]],
        "99.0% +KLD": [ours["kl_p99"]],
        "Maximum KLD": [ours["kl_max"]],
        "Median +KLD": [ours["kl_median"]],
        r"Mean PPL\(Q\)": [ours["perplexity"]],
        r"Mean PPL\(base\)": [ours["original_perplexity"]],
        "Same top p": [100 * ours["top_token_agreement"]],
    }
    for label, values in expected.items():
        assert values == pytest.approx(stock(label)[: len(values)], rel=0.01), label
    assert (
        bitlathe("compare", model, model, "--data", unseen, "--tokens", 512)["kl_divergence"] == 0
    )


@pytest.mark.parametrize(("kind", "scheme"), [("model", "q6_k"), ("experts", "q4_0")])
def test_compare_rounds_activations_as_llama_cpp_does(
    bitlathe, request, unseen, tmp_path, kind, scheme
):
    model, quantized = request.getfixturevalue(kind), tmp_path / "q.gguf"
    bitlathe("quantize", model, "-o", quantized, "--scheme", scheme)
    ours = bitlathe("compare", model, quantized, "--data", unseen, "--tokens", 1024)
    assert ours["kl_divergence"] == pytest.approx(judged(model, quantized, unseen), rel=0.03)


@pytest.mark.parametrize("kind", ["model", "experts"])
def test_calibrate_writes_the_imatrix_of_llama_imatrix(bitlathe, request, text, tmp_path, kind):
    model, ours = request.getfixturevalue(kind), tmp_path / "ours.gguf"
    bitlathe("calibrate", model, "--data", text, "--tokens", 2048, "-o", ours)
    stock = stock_imatrix(model, text, tmp_path / "stock.gguf")
    found, expected = ({t.name: t.data for t in gguf.GGUFReader(f).tensors} for f in (ours, stock))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].ravel(), values.ravel(), rtol=0.02, err_msg=name)
    llama_cpp.run("llama-quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "q4_0")


def test_experts_that_were_never_reached_are_counted_and_still_rounded(calibrated, experts):
    report, output = calibrated(experts, "--scheme", "q4_0")
    assert (report["expert_matrices_reached"], report["expert_matrices"]) == (24, 30)
    assert any("24 of 30" in warning for warning in report["warnings"])
    before, after = (decoded(path, "blk.0.ffn_up_exps.weight") for path in (experts, output))
    assert np.linalg.norm(after[4] - before[4]) < 0.1 * np.linalg.norm(before[4])


def test_experts_with_few_tokens_borrow_from_their_layer(bitlathe, text, unseen, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=128, hidden=32, experts=16, edit=correlate)
    plain, few = tmp_path / "plain.gguf", tmp_path / "few.gguf"
    flags = ("--scheme", "q8_0", "--override", "ffn_(gate|up)_exps=q4_0")
    bitlathe("quantize", model, "-o", plain, *flags)
    flags += ("--calibration", text, "--context", 256, "--tokens")
    report = bitlathe("quantize", model, "-o", few, *flags, 256)
    # Gate and up share their inputs with other experts, and down does not.
    assert (report["expert_matrices_borrowing"], report["expert_matrices"]) == (64, 96)
    assert judged(model, few, unseen) < 0.7 * judged(model, plain, unseen)
    more = bitlathe("quantize", model, "-o", few, *flags, 4096)
    assert more["expert_matrices_borrowing"] < 48


@pytest.mark.parametrize("goal", [("--scheme", "q4_1"), ("--size", "5.6bpw")])
def test_no_type_is_kept_whose_block_sums_would_overflow(calibrated, unseen, tmp_path, goal):
    def make_loud(arrays):
        arrays["token_embd.weight"][:, 0] = 8
        for name in ("gate", "up"):
            arrays[f"blk.0.ffn_{name}.weight"][:32, 0] = 12
        arrays["blk.0.ffn_down.weight"][:, :32] *= 1e-4

    model = write_llama_gguf(tmp_path / "loud.gguf", width=64, hidden=96, edit=make_loud)
    report, output = calibrated(model, *goal)
    types = {tensor["name"]: tensor["type"] for tensor in report["tensors"]}
    assert types["blk.0.ffn_down.weight"] not in ("q4_1", "q5_1")
    if "q4_1" in goal:
        assert types["blk.1.ffn_down.weight"] == "q4_1"
        assert any("blk.0.ffn_down" in warning for warning in report["warnings"])
    assert judged(model, output, unseen) < 0.1


def test_the_models_own_text_is_the_same_every_time(bitlathe, calibrated, model, unseen, tmp_path):
    results = [calibrated(model, calibration="auto")[1].read_bytes() for _ in range(2)]
    assert results[0] == results[1]
    bitlathe("quantize", model, "-o", tmp_path / "plain.gguf")
    own, plain = (judged(model, tmp_path / name, unseen) for name in ("out.gguf", "plain.gguf"))
    assert own < 0.7 * plain


@pytest.mark.parametrize("sources", [(), ("--calibration", "auto")])
def test_high_effort_adds_the_models_own_text(bitlathe, model, unseen, tmp_path, sources):
    narrow, output = tmp_path / "narrow.txt", tmp_path / "out.gguf"
    narrow.write_text("the cat counted the grain " * 1000)
    command = ("quantize", model, "-o", output, "--calibration", narrow, "--tokens", 1024, *sources)
    usual = bitlathe(*command, "--effort", "default")
    usual_loss = judged(model, output, unseen)
    high = bitlathe(*command, "--effort", "high")
    assert (usual["calibration_tokens"], high["calibration_tokens"]) == (1024, 2048)
    assert high["scored_tokens"] == usual["scored_tokens"]
    if not sources:
        assert high["original_perplexity"] == pytest.approx(usual["original_perplexity"])
        assert judged(model, output, unseen) < 0.9 * usual_loss


def decoded(path, name):
    tensor = next(t for t in gguf.GGUFReader(path).tensors if t.name == name)
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def test_an_attention_sinks_values_are_kept_more_exactly(calibrated, model, text, tmp_path):
    ids, counts = np.unique(llama_cpp.token_ids(model, text.read_text())[:2048], return_counts=True)
    token = ids[np.argmin(abs(counts - 8))]

    def value_error(length):
        def stretch(arrays):
            arrays["token_embd.weight"][token] *= length

        # The norm gives the matrix the same input, however long the token's state is.
        path = write_llama_gguf(tmp_path / "sink.gguf", hidden=256, edit=stretch)
        output = calibrated(path, "--scheme", "q4_0")[1]
        seen = decoded(path, "token_embd.weight")[token] * decoded(path, "blk.0.attn_norm.weight")
        before, after = (decoded(file, "blk.0.attn_v.weight") for file in (path, output))
        return np.linalg.norm((after - before) @ seen) / length

    assert value_error(64) < 0.4 * value_error(1)


def test_a_checkpoint_is_calibrated_and_compared_directly(bitlathe, calibrated, text, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "gpt2", max_position_embeddings=128)
    report, output = calibrated(checkpoint, "--scheme", "q4_0")
    compared = bitlathe("compare", checkpoint, output, "--data", text, "--tokens", 512)
    assert 0 < compared["kl_divergence"] < 2 * report["kl_divergence"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "out.gguf"]


def test_a_size_is_filled_and_beats_the_preset_of_that_size(calibrated, model):
    preset = calibrated(model, "--scheme", "q3_k_m")[0]
    size = preset["output_bytes"]
    report, output = calibrated(model, "--size", size)
    assert 0.98 * size < output.stat().st_size <= size
    assert report["kl_divergence"] < preset["kl_divergence"]


def test_bits_go_where_the_output_needs_them(calibrated, tmp_path):
    def mute_a_layer(arrays):
        arrays["blk.1.ffn_down.weight"] *= 1e-3

    model = write_llama_gguf(tmp_path / "muted.gguf", hidden=256, edit=mute_a_layer)
    flags = ("--size", "5bpw", "--override", r"blk\.0\.attn_k=f16", "--dry-run")
    report, output = calibrated(model, *flags)
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert tensors["blk.1.ffn_up.weight"]["bytes"] < 0.7 * tensors["blk.0.ffn_up.weight"]["bytes"]
    assert tensors["blk.0.attn_k.weight"]["type"] == "f16"
    assert report["output_bytes"] <= report["weights"] * 5 / 8
    assert list(output.parent.iterdir()) == [model]


def test_a_size_counts_what_rounding_activations_loses(calibrated, unseen, tmp_path):
    model = write_llama_gguf(tmp_path / "huge.gguf", hidden=256, edit=add_huge_channels)
    preset, output = calibrated(model, "--scheme", "q6_k")
    preset_loss = judged(model, output, unseen)
    report, output = calibrated(model, "--size", preset["output_bytes"])
    # Huge channels crush fewer neighbours in blocks of 32.
    types = {tensor["name"]: tensor["type"] for tensor in report["tensors"]}
    assert types["blk.1.ffn_down.weight"] in ("q5_0", "q5_1", "q8_0")
    assert judged(model, output, unseen) < 0.5 * preset_loss


def test_an_impossible_size_is_refused_with_the_smallest(bitlathe, calibrated, experts, tmp_path):
    message = bitlathe.fails("quantize", experts, "-o", tmp_path / "out.gguf", "--size", "10kB")
    smallest = int(re.search(r"\((\d+) bytes", message)[1])
    bitlathe.fails("quantize", experts, "-o", tmp_path / "out.gguf", "--size", smallest - 1)
    assert calibrated(experts, "--size", smallest)[1].stat().st_size == smallest


def test_a_bom_and_crlf_change_nothing(calibrated, experts, text, tmp_path):
    saved = tmp_path / "Fenêtre 1.TXT"
    saved.write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        calibrated(experts)[1].read_bytes()
        == calibrated(experts, calibration=saved)[1].read_bytes()
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "has 0 tokens, and at least 1024 are needed"),
        (TEXT.encode(), "at least 1024 are needed"),
        (TEXT.encode("utf-16") * 50, "not UTF-8"),
        ("café ".encode("latin-1") * 5000, "not UTF-8 text, from byte 3"),
    ],
    ids=["empty", "short", "utf-16", "latin-1"],
)
def test_unusable_text_is_explained(bitlathe, experts, tmp_path, content, words):
    text = tmp_path / "text.txt"
    text.write_bytes(content)
    assert words in bitlathe.fails(
        "quantize", experts, "-o", tmp_path / "o.gguf", "--calibration", text
    )
    assert list(tmp_path.iterdir()) == [text]


def test_a_model_that_llama_cpp_cannot_run_is_explained(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "new.gguf", architecture="novelty")
    message = bitlathe.fails("quantize", model, "-o", tmp_path / "o.gguf", "--calibration", "auto")
    assert "llama.cpp cannot run" in message and "novelty" in message


@pytest.mark.parametrize(
    "flags",
    [
        ["--size", "90MB", "--scheme", "q4_0"],
        ["--calibration", "auto", "--imatrix", "imatrix.gguf"],
        ["--size", "4,2bpw"],
        ["--size", "-1MB"],
        ["--calibration", "auto", "--max-memory", "lots"],
        ["--tokens", "512"],
        ["--effort", "high"],
        ["--calibration", "auto", "--effort", "most"],
    ],
)
def test_flags_that_make_no_sense_are_usage_errors(bitlathe, model, tmp_path, flags):
    bitlathe.fails("quantize", model, "-o", tmp_path / "out.gguf", *flags, status=2)


@pytest.mark.models
def test_a_trained_model_loses_less_with_calibration(bitlathe, tmp_path):
    source, docs = "hf://openai-community/gpt2", Path(__file__).parent.parent / "docs"
    text = tmp_path / "manual.txt"
    text.write_text((docs / "calibration.md").read_text() + (docs / "models.md").read_text())
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    bitlathe("quantize", source, "-o", plain)
    bitlathe("quantize", source, "-o", calibrated, "--calibration", text, "--tokens", 2048)
    unseen = ("--data", docs / "architecture.md", "--tokens", 512)
    # GPT-2 loses most by llama.cpp's rounding of activations, which hides what the weights lose.
    widened = [path.with_suffix(".f32.gguf") for path in (plain, calibrated)]
    for path, wide in zip((plain, calibrated), widened, strict=True):
        bitlathe("dequantize", path, "-o", wide)
    before, after = (bitlathe("compare", source, path, *unseen) for path in widened)
    assert after["kl_divergence"] < 0.8 * before["kl_divergence"]
