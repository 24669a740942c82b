"""Every family becomes a GGUF model that computes what transformers computes."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from family_case import change_config, change_weights, relative_error
from generated import TEXT, importance_for, write_imatrix
from safetensors.numpy import load_file

FILES = [runpy.run_path(path) for path in sorted(Path(__file__).parent.glob("families/*.py"))]
CASES = {name: case for file in FILES for name, case in file["CASES"].items()}
assert len(CASES) == sum(len(file["CASES"]) for file in FILES), "two cases have one name"
# Each is a model_type, settings beside its defaults, and words of the message.
REFUSED = [row for file in FILES for row in file.get("REFUSED", [])]
# The first case of each model_type is put through more.
FIRST = {case.model_type: case for case in reversed(CASES.values())}
TOWER_WARNING = "vision tower was left out"


def assert_warnings(report, due):
    warnings = report["warnings"]
    assert len(warnings) == len(due), warnings
    assert all(any(part in warning for warning in warnings) for part in due), warnings


def check_projector(bitlathe, case, folder, model, out):
    mmproj = out.with_name("mmproj.gguf")
    report = bitlathe("quantize", folder, "-o", out, "--scheme", "f32", "--mmproj", mmproj)
    assert_warnings(report, case.warnings + case.vision.warnings)
    image = np.random.default_rng(0).integers(0, 256, (*case.vision.image, 3), np.uint8)
    expected = case.vision.features(model, image).numpy()
    actual = llama_cpp.image_embeddings(mmproj, out, image)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < case.vision.tolerance


def check_layer_runner(bitlathe, model, out):
    """The output layer's inputs, as calibration sums them, are those of transformers."""
    text, imatrix = out.with_name("text.txt"), out.with_name("imatrix.gguf")
    text.write_text(TEXT.replace("\r", ""))
    bitlathe("calibrate", out, "--data", text, "--context", 48, "--tokens", 48, "-o", imatrix)
    seen = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, x: seen.extend(x)):
        model(torch.tensor([llama_cpp.token_ids(out, text.read_text())[:48]]))
    sums = {tensor.name: tensor.data.ravel() for tensor in gguf.GGUFReader(imatrix).tensors}
    found = sums.get("output.weight.in_sum2", sums.get("token_embd.weight.in_sum2"))
    assert relative_error(found[None], seen[0][0].square().sum(0, keepdim=True).numpy()) < 0.02


def check_smoothing(bitlathe, out, ids, logits):
    """Whatever the scales, they change no result."""
    imatrix, smoothed = out.with_name("uneven.gguf"), out.with_name("smoothed.gguf")
    write_imatrix(imatrix, {name: means**4 for name, means in importance_for(out).items()})
    bitlathe("quantize", out, "-o", smoothed, "--scheme", "f32", "--imatrix", imatrix, "--smooth")
    before, after = llama_cpp.tensor_bytes(out), llama_cpp.tensor_bytes(smoothed)
    for name in ("blk.0.attn_norm.weight", "blk.1.attn_norm.weight"):
        assert name not in before or before[name] != after[name]
    assert relative_error(llama_cpp.logits(smoothed, ids), logits) < 1e-3


def check_quantizing(bitlathe, folder, out, ids, expected):
    text = out.with_name("text.txt")
    text.write_text(TEXT * 8)
    calibration = ("--calibration", text, "--tokens", 512)
    # Random weights are touchy, and a token may change its experts. Unrelated logits give 1.4.
    for scheme, flags, limit in (
        ("q8_0", (), 0.15),
        ("q4_k_m", (), 0.6),
        ("q4_k_m", calibration, 0.6),
    ):
        bitlathe("quantize", folder, "-o", out, "--scheme", scheme, *flags)
        assert relative_error(llama_cpp.logits(out, ids), expected) < limit, (scheme, flags)


def drop_defaults(config, defaults):
    defaults.allow_global_per_layer_attribute_access = True
    for key in list(config):
        if key in defaults.sub_configs and config[key] and getattr(defaults, key):
            drop_defaults(config[key], getattr(defaults, key))
        elif key != "model_type" and config[key] == getattr(defaults, key, "no default"):
            del config[key]


def check_defaults(bitlathe, case, folder, out):
    """Published configs leave out what transformers assumes, which may rest on other settings."""
    defaults = transformers.AutoConfig.for_model(case.model_type)
    change_config(folder, lambda config: drop_defaults(config, defaults))
    expected = case.load(folder)(torch.arange(case.tokens)[None]).logits[0].numpy()
    bitlathe("quantize", folder, "-o", out, "--scheme", "f32")
    assert relative_error(llama_cpp.logits(out, range(case.tokens)), expected) < case.tolerance


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_family_computes_what_transformers_does(bitlathe, tmp_path, name):
    case = CASES[name]
    folder, out = case.write(tmp_path / "model"), tmp_path / "out.gguf"
    ids = np.random.default_rng(0).integers(1, 500, case.tokens).tolist()
    model = case.load(folder)
    expected = model(torch.tensor([ids])).logits[0].numpy()
    if case.restyle:
        case.restyle(folder)

    report = bitlathe("quantize", folder, "-o", out, "--scheme", "f32")
    assert_warnings(report, (*case.warnings, TOWER_WARNING) if case.vision else case.warnings)
    logits = llama_cpp.logits(out, ids)
    assert relative_error(logits, expected) < case.tolerance
    check_smoothing(bitlathe, out, ids, logits)
    if case.vision:
        check_projector(bitlathe, case, folder, model, out)
    if case is FIRST[case.model_type]:
        check_layer_runner(bitlathe, model, out)
        check_quantizing(bitlathe, folder, out, ids, expected)
        check_defaults(bitlathe, case, folder, out)


@pytest.mark.parametrize(("model_type", "settings", "words"), REFUSED)
def test_a_config_is_refused_before_weights_are_needed(
    bitlathe, tmp_path, model_type, settings, words
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    message = bitlathe.fails("quantize", tmp_path, "-o", tmp_path / "out.gguf")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("case", "norms", "matrices"),
    [
        (
            "gemma4_text, experts",
            [f"model.layers.0.pre_feedforward_layernorm{ending}" for ending in ("_2", "")],
            ["blk.0.ffn_up_exps", "blk.0.ffn_up"],
        ),
        (
            "nemotron_h, latent experts, prediction layers",
            ["mtp.layers.1.norm", "mtp.layers.0.norm"],
            ["blk.4.ffn_up_shexp", "blk.4.attn_q"],
        ),
    ],
)
def test_a_matrix_is_rounded_by_the_norm_that_feeds_it(bitlathe, tmp_path, case, norms, matrices):
    folder, out = CASES[case].write(tmp_path / "model"), tmp_path / "out.gguf"
    if CASES[case].restyle:
        CASES[case].restyle(folder)
    first = torch.where(torch.arange(64) % 16 == 0, 30.0, 1.0)
    gains = [first, first.flip(0)]
    changes = {f"{norm}.weight": gain for norm, gain in zip(norms, gains, strict=True)}
    change_weights(folder, lambda tensors: tensors | changes)

    def values(scheme):
        bitlathe("quantize", folder, "-o", out, "--scheme", scheme)
        tensors = gguf.GGUFReader(out).tensors
        return {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in tensors}

    exact, rounded = values("f32"), values("q4_0")
    for name, gain in zip(matrices, gains, strict=True):
        errors = (exact[f"{name}.weight"] - rounded[f"{name}.weight"]) ** 2
        large = gain.numpy() > 1
        assert errors[..., large].mean() < 0.7 * errors[..., ~large].mean(), name


@pytest.mark.parametrize(
    ("model_type", "vision_config", "word"),
    [
        ("qwen3_vl", {"spatial_merge_size": 1}, "spatial_merge_size"),
        ("qwen3_vl", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen3_5", {"rope_parameters": {"rope_theta": 100}}, "rope_theta"),
        ("qwen3_5", {"out_hidden_size": 64}, "out_hidden_size"),
    ],
)
def test_a_tower_is_refused_before_weights_are_needed(
    bitlathe, tmp_path, model_type, vision_config, word
):
    config = {"model_type": model_type, "vision_config": vision_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outputs = ("-o", tmp_path / "out.gguf", "--mmproj", tmp_path / "mmproj.gguf")
    assert word in bitlathe.fails("quantize", tmp_path, *outputs)


def test_a_model_and_its_projector_come_together_or_not_at_all(bitlathe, tmp_path):
    folder = CASES["qwen3_vl"].write(tmp_path / "model")
    place = tmp_path / "out"
    place.mkdir()
    out, mmproj = place / "out.gguf", place / "mmproj.gguf"
    command = ("quantize", folder, "-o", out, "--mmproj", mmproj)
    (planned,) = bitlathe(*command, "--dry-run")["other_files"]
    assert list(place.iterdir()) == []
    assert bitlathe(*command)["other_files"] == [planned]
    assert (planned["output"], planned["output_bytes"]) == (str(mmproj), mmproj.stat().st_size)

    before = {file: file.read_bytes() for file in place.iterdir()}
    damaged = {"model.visual.merger.linear_fc2.weight": torch.full((64, 128), torch.nan)}
    change_weights(folder, lambda tensors: tensors | damaged)
    assert "NaN" in bitlathe.fails(*command, "--scheme", "q8_0")
    assert {file: file.read_bytes() for file in place.iterdir()} == before


@torch.no_grad()
def test_no_image_features_are_added_to_the_last_layer(bitlathe, tmp_path):
    """They would reach no text, and llama.cpp would abort unless every token's logits are asked."""
    case = replace(CASES["qwen3_vl"], settings={"num_hidden_layers": 2})
    folder, out, mmproj = case.write(tmp_path / "model"), tmp_path / "o.gguf", tmp_path / "p.gguf"
    assert_warnings(
        bitlathe("quantize", folder, "-o", out, "--scheme", "f32", "--mmproj", mmproj),
        ["merger_list.0"],
    )
    image = np.random.default_rng(0).integers(0, 256, (*case.vision.image, 3), np.uint8)
    expected = case.vision.features(case.load(folder), image).numpy()[:, :128]
    assert relative_error(llama_cpp.image_embeddings(mmproj, out, image), expected) < 3e-3


def test_a_draft_layer_follows_the_others(bitlathe, tmp_path):
    """transformers does not run it. The case's is a copy of layer 1, which the logits vouch for."""
    case = CASES["qwen3_5_moe, text with a draft layer"]
    folder, out = case.write(tmp_path / "model"), tmp_path / "out.gguf"
    case.restyle(folder)
    bitlathe("quantize", folder, "-o", out, "--scheme", "f32")
    keys = llama_cpp.metadata(out)
    assert (keys["qwen35moe.block_count"], keys["qwen35moe.nextn_predict_layers"]) == (3, 1)

    written, stored = llama_cpp.tensor_bytes(out), load_file(folder / "model.safetensors")
    expected = {name[6:]: written[name] for name in written if name.startswith("blk.1.")}
    expected |= {
        "nextn.eh_proj.weight": stored["mtp.fc.weight"].tobytes(),
        "nextn.enorm.weight": (stored["mtp.pre_fc_norm_embedding.weight"] + 1).tobytes(),
        "nextn.hnorm.weight": (stored["mtp.pre_fc_norm_hidden.weight"] + 1).tobytes(),
        "nextn.shared_head_norm.weight": (stored["mtp.norm.weight"] + 1).tobytes(),
    }
    assert {name[6:]: written[name] for name in written if name.startswith("blk.2.")} == expected
