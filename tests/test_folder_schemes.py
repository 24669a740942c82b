"""The schemes of compressed-tensors folders, with and without calibration."""

import json
import re
import shutil

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from family_case import change_weights
from folders import assert_runs_as_decoded, config_of, distance, load, outputs, tensors_of
from generated import shuffled_text, write_checkpoint

# Each with the package's name for it, and the most that it may change the logits.
SCHEMES = {
    "w4a16": ("W4A16", 0.6),
    "w4a16_asym": ("W4A16_ASYM", 0.6),
    "w8a16": ("W8A16", 0.05),
    "w8a8": ("W8A8", 0.06),
    "fp8_dynamic": ("FP8_DYNAMIC", 0.2),
    "fp8_block": ("FP8_BLOCK", 0.2),
    "nvfp4a16": ("NVFP4A16", 0.6),
    "nvfp4": ("NVFP4", 0.7),
    "mxfp4a16": ("MXFP4A16", 0.6),
}
SIZES = {"hidden_size": 256, "intermediate_size": 384}
MEANING = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return shuffled_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture
def calibration(text):
    return "--calibration", text, "--tokens=2048", "--context=128"


def chunks_of(folder, text, count):
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text.read_text())
    return {"input_ids": torch.tensor(ids[: count * 128]).view(count, 128)}


def divergence(model, original, inputs):
    found, expected = (outputs(it, inputs).log_softmax(-1) for it in (model, original))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_the_packages_and_runs_as_decoded(
    bitlathe, llama, text, calibration, tmp_path, scheme
):
    preset, bound = SCHEMES[scheme]
    output, original, seen = tmp_path / "out", load(llama), chunks_of(llama, text, 8)
    divergences = []
    for flags in [calibration] if scheme == "nvfp4" else [(), calibration]:
        report = bitlathe("quantize", llama, "-o", output, "--scheme", scheme, "--force", *flags)
        assert 0 < distance(assert_runs_as_decoded(bitlathe, output), outputs(original)) < bound
        (group,) = config_of(output).config_groups.values()
        wanted = preset_name_to_scheme(preset, ["Linear"])
        assert group.targets == ["Linear"]
        for part in ("weights", "input_activations"):
            ours, theirs = getattr(group, part), getattr(wanted, part)
            assert (ours and ours.model_dump(include=MEANING)) == (
                theirs and theirs.model_dump(include=MEANING)
            )
        assert not any("g_idx" in name for name in tensors_of(output))
        divergences.append(divergence(load(output), original, seen))
    assert report["kl_divergence"] > 0
    assert len(divergences) == 1 or divergences[1] < divergences[0]
    compared = bitlathe("compare", llama, output, "--data", text, "--tokens=1024", "--context=128")
    assert compared["kl_divergence"] == pytest.approx(divergences[-1], rel=0.25)


def test_joined_matrices_share_what_vllm_needs_them_to(bitlathe, llama, calibration, tmp_path):
    bitlathe("quantize", llama, "-o", tmp_path / "a", "--scheme=nvfp4", *calibration)
    tensors = tensors_of(tmp_path / "a")
    for names in ([f"self_attn.{it}_proj" for it in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]):
        for ending in ("weight_global_scale", "input_global_scale"):
            assert len({tensors[f"model.layers.1.{it}.{ending}"].item() for it in names}) == 1
    assert "--calibration" in bitlathe.fails(
        "quantize", llama, "-o", tmp_path / "b", "--scheme=nvfp4", status=2
    )

    flags = ["--scheme=w4a16", "--override=1.self_attn.v_proj=w8a16", "--override=0.mlp.up=keep"]
    report = bitlathe("quantize", llama, "-o", tmp_path / "b", *flags)
    types = {row["name"].removeprefix("model.layers."): row["type"] for row in report["tensors"]}
    assert [types[f"1.self_attn.{it}_proj.weight"] for it in "qkvo"] == [*["int8"] * 3, "int4"]
    assert [types[f"0.mlp.{it}_proj.weight"] for it in ("gate", "down")] == ["f32", "int4"]
    assert any("q, k and v" in warning for warning in report["warnings"])
    assert_runs_as_decoded(bitlathe, tmp_path / "b")


def test_smoothing_serves_int8_activations(bitlathe, llama, text, calibration, tmp_path):
    source, model = shutil.copytree(llama, tmp_path / "huge"), load(llama)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[5::64] *= 60
            layer.mlp.gate_proj.weight[:, 5::64] /= 60
            layer.mlp.up_proj.weight[:, 5::64] /= 60
    model.save_pretrained(source)
    losses = []
    for flags in ([], ["--smooth"]):
        output = tmp_path / f"out{len(flags)}"
        bitlathe("quantize", source, "-o", output, "--scheme=w8a8", *calibration, *flags)
        losses.append(divergence(load(output), model, chunks_of(llama, text, 4)))
    assert losses[1] < losses[0] / 5


def test_cache_scales_cover_the_keys_and_values(bitlathe, llama, text, calibration, tmp_path):
    output = tmp_path / "out"
    bitlathe("quantize", llama, "-o", output, "--scheme=w8a16", "--kv-cache=fp8", *calibration)
    scheme, tensors = config_of(output).kv_cache_scheme, tensors_of(output)
    assert (scheme.type, scheme.num_bits, scheme.dynamic) == ("float", 8, False)
    with torch.no_grad():
        cache = load(llama)(**chunks_of(llama, text, 16)).past_key_values
    for number, layer in enumerate(cache.layers):
        for letter, values in (("k", layer.keys), ("v", layer.values)):
            scale = tensors[f"model.layers.{number}.self_attn.{letter}_scale"].item()
            assert 448 * scale == pytest.approx(values.abs().max().item(), rel=0.1)
    assert distance(outputs(load(output)), outputs(load(llama))) < 0.2
    assert "--calibration" in bitlathe.fails(
        "quantize", llama, "-o", tmp_path / "b", "--kv-cache=fp8", status=2
    )


def test_a_size_is_met_with_widths_that_load(bitlathe, llama, calibration, tmp_path):
    reports = {
        scheme: bitlathe(
            "quantize", llama, "-o", tmp_path / scheme, "--scheme", scheme, *calibration
        )
        for scheme in ("w4a16", "w8a16")
    }
    size = sum(report["output_bytes"] for report in reports.values()) // 2
    output = tmp_path / "out"
    report = bitlathe("quantize", llama, "-o", output, "--size", size, *calibration)
    assert 0.95 * size < (output / "model.safetensors").stat().st_size <= size
    assert {"int4", "int8"} <= {row["type"] for row in report["tensors"]}
    assert report["kl_divergence"] < 0.5 * reports["w4a16"]["kl_divergence"]
    assert_runs_as_decoded(bitlathe, output)
    assert "smallest" in bitlathe.fails("quantize", llama, "-o", tmp_path / "o", "--size=1KB")


def test_the_disk_for_a_size_is_reckoned_from_that_size(bitlathe, llama, calibration, tmp_path):
    size = (llama / "model.safetensors").stat().st_size // 2
    words = ("quantize", llama, "-o", tmp_path / "out", "--size", size, "--dry-run", *calibration)
    (megabytes,) = re.findall(r"([\d.]+)MB of disk", bitlathe.run(*words).stderr)
    # The folder, and its rounded tensors once more.
    assert float(megabytes) * 1e6 == pytest.approx(2 * size, rel=0.01)


def test_shards_have_an_index_and_the_folder_is_complete(bitlathe, llama, tmp_path):
    source, output = shutil.copytree(llama, tmp_path / "in"), tmp_path / "out"
    kept = ["LICENSE", "README.md", "modeling_own.py", "1_Pooling/config.json", "2_Dense/a.bin"]
    for name in [*kept, "original/consolidated.pth", "original/params.json", "pytorch_model.bin"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    bitlathe("quantize", source, "-o", output, "--scheme=w4a16_asym", "--split-size=600KB")
    assert all((output / name).read_text() == name for name in kept)
    assert not (output / "original").exists() and not (output / "pytorch_model.bin").exists()
    shards = sorted(output.glob("*.safetensors"))
    assert len(shards) > 2 and all(path.stat().st_size <= 600_000 for path in shards)
    index = json.loads((output / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(it.nbytes for it in tensors_of(output).values())
    bitlathe("quantize", source, "-o", tmp_path / "whole", "--scheme=w4a16_asym")
    found = assert_runs_as_decoded(bitlathe, output)
    assert torch.equal(found, outputs(load(tmp_path / "whole")))


def test_compare_and_inspect_see_weights_and_not_their_arrays(bitlathe, llama, tmp_path):
    report = bitlathe("quantize", llama, "-o", tmp_path / "out", "--scheme=w4a16")
    expected = {row["name"]: row for row in report["tensors"]}
    for row in bitlathe("compare", llama, tmp_path / "out")["tensors"]:
        assert row["relative_rmse"] == pytest.approx(
            expected[row["name"]]["relative_rmse"], rel=1e-3
        )
    listed = {row["name"]: row["type"] for row in bitlathe("inspect", tmp_path / "out")["tensors"]}
    assert listed == {name: row["type"] for name, row in expected.items()}


def test_experts_take_only_what_loads(bitlathe, tmp_path):
    source = write_checkpoint(tmp_path / "in", "mixtral", num_local_experts=4, **SIZES)
    output = tmp_path / "out"
    for scheme in ("fp8_dynamic", "mxfp4a16"):
        bitlathe("quantize", source, "-o", output, "--scheme", scheme, "--force")
        assert_runs_as_decoded(bitlathe, output)
    cure = r"\.experts\.=w8a16"
    for scheme in ("w4a16_asym", "w8a8", "fp8_block", "nvfp4a16"):
        flags = ["-o", output, "--scheme", scheme, "--force"]
        assert cure in bitlathe.fails("quantize", source, *flags)
        bitlathe("quantize", source, *flags, "--override", cure)
        assert_runs_as_decoded(bitlathe, output)


def test_a_size_that_the_float_model_fits_still_loads(bitlathe, llama, calibration, tmp_path):
    report = bitlathe("quantize", llama, "-o", tmp_path / "out", "--size=1GB", *calibration)
    assert {row["type"] for row in report["tensors"]} == {"int8", "f32"}
    assert_runs_as_decoded(bitlathe, tmp_path / "out")


def test_what_is_left_out_or_comes_from_elsewhere_is_named(bitlathe, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "in")
    for name in ("speech/model.safetensors", "voices.pt", "onnx/model.onnx", "training_args.bin"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (tmp_path / "private.txt").write_text("a")
    (source / "NOTICE").symlink_to("../private.txt")
    warnings = bitlathe("quantize", source, "-o", tmp_path / "out", "--scheme=w8a16")["warnings"]
    assert {warning.split()[0] for warning in warnings} == {"speech", "voices.pt", "NOTICE"}


def test_a_trained_bias_is_not_taken_for_the_offset_of_a_cache(bitlathe, llama, tmp_path):
    source, name = shutil.copytree(llama, tmp_path / "in"), "model.layers.0.self_attn.v_bias"
    change_weights(source, lambda tensors: tensors | {name: torch.ones(8)})
    bitlathe("quantize", source, "-o", tmp_path / "packed", "--scheme=w8a8")
    bitlathe("dequantize", tmp_path / "packed", "-o", tmp_path / "back")
    assert torch.equal(tensors_of(tmp_path / "back")[name], torch.ones(8))


def test_more_shards_than_can_be_read_are_refused(bitlathe, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "in")
    change_weights(source, lambda all: all | {f"t{i}": torch.ones(8) for i in range(1000)})
    command = ("quantize", source, "-o", tmp_path / "out", "--split-size=100")
    assert "give a larger --split-size" in bitlathe.fails(*command)
