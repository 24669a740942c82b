"""`bitlathe quantize` to GGUF: the plan, the file, the report and bad input."""

import os
import pty
import resource
import subprocess

import gguf
import numpy as np
import pytest
from generated import importance_for, write_imatrix, write_llama_gguf


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama_gguf(tmp_path_factory.mktemp("model") / "float.gguf")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "quantized.gguf"


def arrays(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in tensors}


def by_name(report):
    return {tensor["name"]: tensor for tensor in report["tensors"]}


@pytest.mark.parametrize("scheme", ["Q4_K_M", "q2_k", "iq4_xs", "q5_0", "bf16"])
def test_the_report_measures_the_file(bitlathe, model, output, scheme):
    report = bitlathe("quantize", model, "-o", output, "--scheme", scheme)
    original, restored = arrays(model), arrays(output)
    assert report["output_bytes"] == output.stat().st_size
    assert report["input_bytes"] == model.stat().st_size
    assert report["weights"] == sum(array.size for array in original.values())
    assert by_name(report).keys() == original.keys()
    for name, tensor in by_name(report).items():
        error = original[name] - restored[name]
        relative = np.linalg.norm(error) / np.linalg.norm(original[name])
        assert tensor["relative_rmse"] == pytest.approx(relative, rel=1e-4)
        assert tensor["max_error"] == pytest.approx(np.abs(error).max(), rel=1e-4)
    worst = max(tensor["relative_rmse"] for tensor in report["tensors"])
    assert report["worst"][0]["relative_rmse"] == worst


def test_metadata_is_kept(bitlathe, model, output):
    bitlathe("quantize", model, "-o", output)
    before, after = (gguf.GGUFReader(path).fields for path in (model, output))
    for key, field in before.items():
        if not key.startswith("GGUF."):
            assert (after[key].types, after[key].contents()) == (field.types, field.contents())
    assert after["general.file_type"].contents() == 15
    assert after["general.quantization_version"].contents() == 2


def test_a_dry_run_gives_the_exact_size_and_writes_nothing(bitlathe, model, output):
    plan = bitlathe("quantize", model, "-o", output, "--dry-run")
    assert not list(output.parent.iterdir())
    bitlathe("quantize", model, "-o", output)
    assert plan["output_bytes"] == output.stat().st_size
    assert "blk.1.ffn_down" in bitlathe.run("quantize", model, "-o", output, "--dry-run").stdout


def test_threads_change_nothing(bitlathe, tmp_path, output):
    model = write_llama_gguf(tmp_path / "wide.gguf", hidden=4352, experts=2, layers=1)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", importance_for(model))
    results = []
    for threads in (1, 2, 7):
        flags = ("--imatrix", imatrix, "--threads", threads)
        report = bitlathe("quantize", model, "-o", output, *flags)
        results.append((output.read_bytes(), report["tensors"]))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("hidden", [768, 4352])
def test_each_expert_is_rounded_by_its_own_importance(bitlathe, tmp_path, output, hidden):
    model = write_llama_gguf(tmp_path / "experts.gguf", hidden=hidden, experts=3, layers=1)
    name = "blk.0.ffn_down_exps.weight"
    means = importance_for(model)
    means[name] = np.where(np.random.default_rng(0).random(means[name].shape) < 0.04, 500.0, 1.0)
    bitlathe("quantize", model, "-o", output, "--imatrix", write_imatrix(tmp_path / "i", means))
    errors = ((arrays(model)[name] - arrays(output)[name]) ** 2).mean(axis=1)
    for error, mean in zip(errors, means[name], strict=True):
        assert error[mean > 1].mean() < 0.5 * error[mean == 1].mean()


def test_the_first_matching_override_wins(bitlathe, model, output):
    rules = [r"blk\.0\.ffn_up=Q8_0", "ffn_(up|norm)=q2_k", "no_such_tensor=f16"]
    report = bitlathe("quantize", "-o", output, *(f"--override={rule}" for rule in rules), model)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(output).tensors}
    assert types["blk.0.ffn_up.weight"] == "Q8_0"
    assert types["blk.1.ffn_up.weight"] == "Q2_K"
    assert types["blk.1.ffn_norm.weight"] == "F32"
    assert len(report["warnings"]) == 1 and "no_such_tensor" in report["warnings"][0]


def test_rows_that_do_not_fit_fall_back_at_a_stated_cost(bitlathe, tmp_path, output):
    model = write_llama_gguf(tmp_path / "odd.gguf", width=64, hidden=80)
    flags = ("--scheme", "q8_0", "--override", "attn_q=q4_k")
    tensors = by_name(bitlathe("quantize", model, "-o", output, *flags))
    query, down = tensors["blk.0.attn_q.weight"], tensors["blk.0.ffn_down.weight"]
    assert (query["wanted_type"], query["type"], query["extra_bytes"]) == ("q4_k", "q5_0", 512)
    assert (down["wanted_type"], down["type"], down["extra_bytes"]) == ("q8_0", "f16", 4800)
    assert "80 are not a multiple of 32" in down["reason"]


def test_a_quantized_source_is_decoded_with_a_warning(bitlathe, model, tmp_path, output):
    first = tmp_path / "q8.gguf"
    bitlathe("quantize", model, "-o", first, "--scheme", "q8_0")
    report = bitlathe("quantize", first, "-o", output, "--scheme", "f32")
    assert "already quantized" in report["warnings"][0]
    np.testing.assert_equal(arrays(output), arrays(first))


@pytest.mark.parametrize("dtype", ["tq1_0", "tq2_0", "mxfp4"])
def test_a_source_is_decoded_as_the_gguf_package_does(bitlathe, tmp_path, output, dtype):
    model = write_llama_gguf(tmp_path / "source.gguf", dtype=dtype, layers=1)
    bitlathe("dequantize", model, "-o", output)
    for source, ours in zip(*(gguf.GGUFReader(it).tensors for it in (model, output)), strict=True):
        np.testing.assert_array_equal(ours.data, gguf.dequantize(source.data, source.tensor_type))


@pytest.mark.parametrize(
    ("name", "index", "value", "words"),
    [
        ("blk.1.ffn_up.weight", (300, 7), np.nan, "NaN at index [300, 7]"),
        ("blk.1.attn_norm.weight", (9,), -np.inf, "infinity at index [9]"),
        ("blk.0.attn_q.weight", (1, 2), 1e9, r"--override '^blk\.0\.attn_q\.weight$=f32'"),
    ],
)
def test_bad_numbers_are_located(bitlathe, tmp_path, output, name, index, value, words):
    def edit(arrays):
        arrays[name][index] = value

    model = write_llama_gguf(tmp_path / "bad.gguf", dtype="f32", edit=edit)
    output.write_bytes(b"earlier")
    message = bitlathe.fails("quantize", model, "-o", output)
    assert name in message and words in message
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--scheme", "q9"], "q4_k_m"),
        (["--scheme", "q2_k_s"], "--imatrix"),
        (["--override", "ffn_up"], "REGEX=SCHEME"),
        (["--override", "*=q8_0"], "regular expression"),
        (["--override", "ffn=q4_k_m"], "q4_k,"),
        (["--threads", "0"], "--threads"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_usage_errors_exit_with_2(bitlathe, model, output, flags, words):
    assert words in bitlathe.fails("quantize", model, "-o", output, *flags, status=2)
    assert not list(output.parent.iterdir())


def test_an_input_is_never_replaced(bitlathe, model, output):
    before = model.read_bytes()
    output.symlink_to(model)
    for name in (model, output):
        assert "also an input" in bitlathe.fails("quantize", model, "-o", name, status=2)
    assert model.read_bytes() == before


def test_an_output_that_cannot_be_written_is_explained(bitlathe, model, output):
    nowhere = output.parent / "missing" / "out.gguf"
    assert "folder does not exist" in bitlathe.fails("quantize", model, "-o", nowhere)
    assert ".gguf" in bitlathe.fails("quantize", model, "-o", output.with_suffix(".x"), status=2)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    message = bitlathe.fails("quantize", model, "-o", output, preexec_fn=limit_file_size)
    assert f"cannot write {output}" in message
    assert not list(output.parent.iterdir())


@pytest.fixture(scope="module")
def endless_model(tmp_path_factory):
    """More than 2^32 weights, all zero, which take no room on disk."""
    path = tmp_path_factory.mktemp("endless") / "endless.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    size = 2 * 70_000 * 65_536
    writer.add_tensor_info("blk.0.ffn_up.weight", (70_000, 65_536), np.dtype("f2"), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + size)
    return path


def test_sizes_are_64_bit(bitlathe, endless_model, output):
    plan = bitlathe("quantize", endless_model, "-o", output, "--scheme", "q8_0", "--dry-run")
    assert plan["weights"] == 70_000 * 65_536
    assert plan["tensors"][0]["bytes"] == 70_000 * 65_536 // 32 * 34


def test_progress_shows_on_a_terminal_alone(bitlathe, model, output):
    controller, terminal = pty.openpty()
    command = [bitlathe.path, "quantize", model, "-o", output]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, text=True)
    assert b"quantizing [" in os.read(controller, 4096)
    for words in ("output size", "bits per weight", "time", "Tensors that lost most"):
        assert words in result.stdout
    os.close(controller)
    os.close(terminal)
    assert bitlathe.run("quantize", model, "-o", output).stderr == ""
    assert bitlathe.run("quantize", model, "-o", output, "--quiet").stdout == ""


def test_inspect_shows_names_as_text(bitlathe, tmp_path):
    name = "evil\x1b[2J\u009b\n.weight"
    ones = np.ones((3, 32), np.float32)
    model = write_llama_gguf(tmp_path / "m.gguf", edit=lambda arrays: arrays.update({name: ones}))
    text = bitlathe.run("inspect", model).stdout
    assert r"evil\x1b[2J\x9b\n.weight" in text and "llama.block_count" in text
    report = bitlathe("inspect", model)
    assert by_name(report)[name] == {"name": name, "shape": [3, 32], "type": "f16", "bytes": 192}
    assert report["architecture"] == "llama"


def test_every_listed_scheme_and_type_is_accepted(bitlathe, model, tmp_path, output):
    listed = bitlathe("schemes")
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", importance_for(model))
    plan = ("quantize", model, "-o", output, "--dry-run", "--imatrix", imatrix)
    for name in (preset["name"] for preset in listed["presets"]):
        assert bitlathe(*plan, "--scheme", name)["scheme"] == name
    for name in (kind["name"] for kind in listed["gguf_types"]):
        tensors = by_name(bitlathe(*plan, "--override", f"attn_q={name}"))
        assert tensors["blk.0.attn_q.weight"]["type"] == name
