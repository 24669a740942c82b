"""llama.cpp is loaded only when it is needed, and runs the graphs of today's models."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
from conftest import BUILD, Command
from generated import write_llama_gguf

OWN_TEXT = ("--calibration", "auto", "--tokens", 512)
WIDTH, HEAD = 64, 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama_gguf(tmp_path_factory.mktemp("small") / "m.gguf", width=WIDTH, hidden=64)


def test_without_the_module_only_running_a_model_fails(model, tmp_path):
    alone = Command()
    alone.path = shutil.copy(alone.path, tmp_path)
    output = tmp_path / "out" / "q.gguf"
    output.parent.mkdir()
    message = alone.fails("quantize", model, "-o", output, *OWN_TEXT)
    assert "needs llama.cpp" in message and "./dev build" in message
    assert list(output.parent.iterdir()) == []
    assert alone("quantize", model, "-o", output)["compression"] > 1


def test_another_release_of_llama_cpp_is_refused(bitlathe, model, tmp_path):
    older = os.environ | {"LD_PRELOAD": str(Path(sys.prefix) / "lib" / "libggml-base.so.0")}
    message = bitlathe.fails("quantize", model, "-o", tmp_path / "q.gguf", *OWN_TEXT, env=older)
    assert "was built for llama.cpp" in message


def test_python_loads_it_on_first_need(model, tmp_path):
    script = f"""
import bitlathe
def llama_files():
    words = open("/proc/self/maps").read().split()
    return sorted({{word.split("/")[-1] for word in words if "/libllama.so" in word}})
bitlathe.quantize_file("{model}", "q.gguf")
print(llama_files())
bitlathe.quantize_file("{model}", "q.gguf", calibration="auto", tokens=512)
print(llama_files())
"""
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.decode().split() == ["[]", "['libllama.so.1']"]


def make_hybrid(arrays):
    """A recurrent layer, one with attention, and one that drafts tokens, all with fused experts."""
    random = np.random.default_rng(2)
    shapes = {"0.attn_qkv": (3 * WIDTH, WIDTH), "0.attn_gate": (WIDTH, WIDTH)}
    shapes["0.ssm_conv1d"] = (3 * WIDTH, 4)
    shapes |= {"0.ssm_beta": (4, WIDTH), "0.ssm_alpha": (4, WIDTH), "0.ssm_out": (WIDTH, WIDTH)}
    shapes |= {"0.ssm_norm": (HEAD,), "2.nextn.eh_proj": (WIDTH, 2 * WIDTH)}
    shapes |= {"2.nextn.enorm": (WIDTH,), "2.nextn.hnorm": (WIDTH,)}
    for name in ("q", "k", "v", "output"):
        del arrays[f"blk.0.attn_{name}.weight"]
    for layer in range(3):
        block = f"blk.{layer}"
        arrays[f"{block}.post_attention_norm.weight"] = arrays.pop(f"{block}.ffn_norm.weight")
        halves = [arrays.pop(f"{block}.ffn_{name}_exps.weight") for name in ("gate", "up")]
        arrays[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
        shapes |= {f"{layer}.ffn_{name}_shexp": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
        shapes[f"{layer}.ffn_gate_inp_shexp"] = (WIDTH,)
        if layer != 0:
            shapes[f"{layer}.attn_q"] = (2 * WIDTH, WIDTH)
            shapes |= {f"{layer}.attn_{name}_norm": (HEAD,) for name in "qk"}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        arrays[f"blk.{name}.weight"] = ("norm" in name) + 0.1 * noise
    arrays["blk.0.ssm_a"] = np.full(4, -0.5, np.float32)
    arrays["blk.0.ssm_dt.bias"] = np.zeros(4, np.float32)
    # Few directions, as trained models' activations have.
    tokens = len(arrays["token_embd.weight"])
    low_rank = random.standard_normal((tokens, 8)) @ random.standard_normal((8, WIDTH))
    arrays["token_embd.weight"] += np.float32(0.1 * low_rank)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    settings = {
        "rope.dimension_sections": [2, 2, 4, 0],
        "full_attention_interval": 2,
        "nextn_predict_layers": 1,
        "expert_feed_forward_length": 64,
        "expert_shared_feed_forward_length": WIDTH,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": WIDTH,
        "ssm.state_size": HEAD,
        "ssm.time_step_rank": 4,
        "ssm.group_count": 4,
    }
    return write_llama_gguf(
        tmp_path_factory.mktemp("hybrid") / "m.gguf",
        architecture="qwen35moe",
        width=WIDTH,
        hidden=64,
        layers=3,
        experts=4,
        dtype="f32",
        settings=settings,
        edit=make_hybrid,
    )


def test_an_imatrix_covers_every_matrix_that_a_hybrid_multiplies(bitlathe, hybrid, tmp_path):
    bitlathe("calibrate", hybrid, "--data", "auto", "--tokens", 512, "-o", tmp_path / "i.gguf")
    counts = {
        tensor.name.removesuffix(".counts"): tensor.data.sum()
        for tensor in gguf.GGUFReader(tmp_path / "i.gguf").tensors
        if tensor.name.startswith("blk.") and tensor.name.endswith(".counts")
    }
    # Each token meets two experts.
    expected = {
        tensor.name: 1024 if "_exps" in tensor.name else 512
        for tensor in gguf.GGUFReader(hybrid).tensors
        if tensor.name.startswith(("blk.0.", "blk.1.")) and len(tensor.shape) > 1
    }
    del expected["blk.0.ssm_conv1d.weight"]
    assert {name: counts[name] for name in expected} == expected
    assert not [name for name in counts if name.startswith("blk.2.")]


def test_a_hybrid_loses_less_with_calibration(bitlathe, hybrid, tmp_path):
    ids = list(range(1, 257))
    plain, calibrated, sized = (tmp_path / f"{name}.gguf" for name in ("plain", "cal", "sized"))
    size = bitlathe("quantize", hybrid, "-o", plain, "--scheme", "q4_0")["output_bytes"]
    own_text = ("--calibration", "auto", "--tokens", 1024)
    report = bitlathe("quantize", hybrid, "-o", calibrated, "--scheme", "q4_0", *own_text)
    bitlathe("quantize", hybrid, "-o", sized, "--size", int(1.2 * size), *own_text)
    exact = llama_cpp.logits(hybrid, ids)
    # The median passes over the few tokens whose experts change.
    errors = [
        np.median(np.linalg.norm(llama_cpp.logits(path, ids) - exact, axis=1))
        for path in (plain, calibrated, sized)
    ]
    assert errors[2] < errors[1] < 0.8 * errors[0]
    types = {tensor["name"]: tensor["type"] for tensor in report["tensors"]}
    assert types["blk.2.nextn.eh_proj.weight"] == "q4_0"


def test_a_size_leaves_mxfp4_as_it_is(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=WIDTH, hidden=64, dtype="mxfp4")
    bitlathe("quantize", model, "-o", tmp_path / "q.gguf", "--size", "1MB", *OWN_TEXT)
    assert llama_cpp.tensor_bytes(tmp_path / "q.gguf") == llama_cpp.tensor_bytes(model)


def test_matrices_that_ggml_cannot_multiply_are_refused(bitlathe, model, tmp_path):
    reader = gguf.GGUFReader(path := shutil.copy(model, tmp_path), "r+")
    (tensor,) = (it for it in reader.tensors if it.name == "blk.0.attn_q.weight")
    tensor.field.parts[4][0] = gguf.GGMLQuantizationType.I16
    reader.data.flush()
    message = bitlathe.fails("calibrate", path, "-o", tmp_path / "i.gguf", "--data=auto")
    assert '"blk.0.attn_q.weight", which is i16' in message


def test_a_context_too_long_for_the_memory_is_refused_at_once(bitlathe, tmp_path):
    path = write_llama_gguf(tmp_path / "m.gguf", width=64, settings={"context_length": 1 << 20})
    flags = ("-o", tmp_path / "i.gguf", "--data=auto", "--context=1000000", "--max-memory=1GB")
    assert "--context 1000000 takes over" in bitlathe.fails("calibrate", path, *flags)
