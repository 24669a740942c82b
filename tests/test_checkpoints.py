"""Checkpoints become GGUF models that compute what transformers computes."""

import json
import shutil

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from family_case import relative_error
from generated import TEXT, write_checkpoint
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

IDS = np.random.default_rng(0).integers(0, 512, 48).tolist()


def assert_same_logits(folder, converted, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    relative = relative_error(llama_cpp.logits(converted, ids), expected)
    # llama.cpp looks GELU up in a table of f16.
    assert relative < (1e-3 if model.config.model_type == "gpt2" else 2e-5)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def converted(bitlathe, out):
    """The bytes of the GGUF file that an input gives."""

    def convert(source, **options):
        bitlathe("quantize", source, "-o", out, "--scheme", "f32", **options)
        return out.read_bytes()

    return convert


@pytest.fixture
def refusal(bitlathe, out):
    def refuse(source):
        message = bitlathe.fails("quantize", source, "-o", out)
        assert not out.exists()
        return message

    return refuse


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    write_checkpoint(root / "shards", shard_size="100KB")
    for family in ("llama", "mistral", "qwen2", "qwen3", "gpt2"):
        write_checkpoint(root / family, family)
    return root


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name, place="model": shutil.copytree(saved / name, tmp_path / place)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_missing_settings_get_the_defaults_of_transformers(converted, copy_of, out, family):
    folder = copy_of(family)
    optional = """rope_parameters rms_norm_eps layer_norm_epsilon hidden_act activation_function
    tie_word_embeddings head_dim n_inner attention_bias mlp_bias"""
    edit_config(folder, drop=optional.split())
    converted(folder)
    assert_same_logits(folder, out, IDS)


def test_rope_settings_of_older_configs(converted, copy_of, out):
    folder = copy_of("llama")
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(folder, drop=["rope_parameters"], rope_theta=300, rope_scaling=scaling)
    converted(folder)
    assert_same_logits(folder, out, IDS)


def test_large_matrices_are_transposed_across_reads(converted, tmp_path, out):
    folder = write_checkpoint(tmp_path / "m", "gpt2", hidden_size=328, n_inner=5003, n_layer=1)
    converted(folder)
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
    stored = load_file(folder / "model.safetensors")
    for ours, theirs in (("ffn_up", "c_fc"), ("ffn_down", "c_proj")):
        expected = stored[f"transformer.h.0.mlp.{theirs}.weight"].T
        np.testing.assert_array_equal(written[f"blk.0.{ours}.weight"], expected)


def test_names_without_a_prefix_and_saved_buffers(converted, copy_of):
    folder = copy_of("gpt2")
    expected = converted(folder)
    masks = {"h.0.attn.bias": np.ones((1, 1, 8, 8), bool), "h.0.attn.masked_bias": np.ones(())}
    edit_weights(folder, lambda w: {n.removeprefix("transformer."): w[n] for n in w} | masks)
    assert converted(folder) == expected


def test_a_tied_head_saved_twice_or_alone(bitlathe, converted, copy_of, out):
    folder = copy_of("gpt2")
    expected = converted(folder)
    weights = load_file(folder / "model.safetensors")
    embedding = weights["transformer.wte.weight"]
    edit_weights(folder, lambda _: weights | {"lm_head.weight": embedding.copy()})
    assert converted(folder) == expected
    edit_weights(folder, lambda w: {name: w[name] for name in w if "wte" not in name})
    assert converted(folder) == expected

    edit_weights(folder, lambda _: weights | {"lm_head.weight": -embedding})
    assert "differ" in bitlathe("quantize", folder, "-o", out, "--scheme", "f32")["warnings"][0]
    assert_same_logits(folder, out, IDS)


@pytest.mark.parametrize(
    "extra",
    [
        "v_head.summary.weight",
        "model.mm_projector.0.weight",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.2.mlp.up_proj.weight",
    ],
)
def test_other_tensors_are_left_out_with_a_warning(bitlathe, converted, copy_of, out, extra):
    folder = copy_of("llama")
    expected = converted(folder)
    edit_weights(folder, lambda weights: weights | {extra: np.ones(64, np.float32)})
    (warning,) = bitlathe("quantize", folder, "-o", out, "--scheme", "f32")["warnings"]
    assert f'left out "{extra}"' in warning
    assert out.read_bytes() == expected


def test_missing_biases_are_zero_as_in_transformers(bitlathe, copy_of, out):
    folder = copy_of("qwen2")
    edit_weights(folder, lambda w: {name: w[name] for name in w if "q_proj.bias" not in name})
    (warning,) = bitlathe("quantize", folder, "-o", out, "--scheme", "f32")["warnings"]
    assert 'lacks "model.layers.0.self_attn.q_proj.bias"' in warning
    assert_same_logits(folder, out, IDS)


def test_a_model_saved_without_a_head(bitlathe, refusal, copy_of, out):
    folder = copy_of("llama")
    edit_weights(folder, lambda w: {n.removeprefix("model."): w[n] for n in w if "head" not in n})
    assert "lm_head.weight" in refusal(folder)
    edit_config(folder, architectures=["LlamaModel"])
    (warning,) = bitlathe("quantize", folder, "-o", out, "--scheme", "f32")["warnings"]
    assert "no lm_head.weight" in warning
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([IDS]))[0][0].numpy()
    assert relative_error(llama_cpp.embeddings(out, IDS).reshape(states.shape), states) < 2e-5


def test_a_projector_needs_a_vision_tower(bitlathe, copy_of, out):
    flags = ("-o", out, "--mmproj", out.with_name("mmproj.gguf"))
    assert "no vision tower" in bitlathe.fails("quantize", copy_of("llama"), *flags, status=2)
    assert list(out.parent.glob("*.gguf")) == []


def test_a_file_stands_for_its_folder(converted, copy_of):
    folder = copy_of("shards", "mon modèle")
    expected = converted(folder)
    for name in ("config.json", "model.safetensors.index.json", next(folder.glob("*-00002-*"))):
        assert converted(folder / name) == expected
    assert converted("config.json", cwd=folder) == converted(f"{folder}/") == expected


def test_other_weights_beside_a_checkpoint_are_not_taken_for_it(bitlathe, copy_of, out):
    folder = copy_of("llama")
    other = shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    assert "not among the weights" in bitlathe.fails("quantize", other, "-o", out, status=2)


def test_the_links_of_the_hub_cache(converted, copy_of, tmp_path):
    expected = converted(copy_of("shards", "tiny"))
    snapshot = copy_of("shards", "models--org--tiny/snapshots/0123abc")
    blobs = tmp_path / "models--org--tiny" / "blobs"
    blobs.mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert converted(snapshot) == converted(next(snapshot.glob("*-00001-*"))) == expected


def test_json_from_windows_and_unaligned_data(converted, copy_of):
    folder = copy_of("shards")
    expected = converted(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        size = int.from_bytes(data[:8], "little")
        header = data[8 : 8 + size] + b" "
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])
    assert converted(folder) == expected


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"model_type": "mamba"}, ["mamba", "convert_hf_to_gguf.py"]),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, ["awq", "already quantized"]),
        ("llama", {"hidden_size": "64"}, ["config.json", "hidden_size", "whole number"]),
        ("llama", {"num_attention_heads": 0}, ["num_attention_heads", "at least 1"]),
        ("llama", {"num_key_value_heads": 3}, ["multiple of the 3"]),
        ("llama", {"num_hidden_layers": 10**9}, ["num_hidden_layers", "limit"]),
        ("llama", {"num_hidden_layers": 3}, ["no tensor", "model.layers.2."]),
        ("llama", {"intermediate_size": 128}, ["gate_proj", "[96, 64]", "[128, 64]"]),
        ("llama", {"vocab_size": 300}, ["only 300 tokens"]),
        ("gpt2", {"tie_word_embeddings": False}, ["lm_head.weight"]),
    ],
)
def test_a_config_that_cannot_work_is_named(refusal, copy_of, family, changes, words):
    folder = copy_of(family)
    edit_config(folder, **changes)
    message = refusal(folder)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("family", "changes", "warning"),
    [
        ("mistral", {"sliding_window": 16}, "past 16 tokens"),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True}, "past 16 tokens"),
        ("qwen2", {"sliding_window": 16}, None),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "past 512 tokens"),
    ],
)
def test_what_llama_cpp_ignores_is_warned_of(bitlathe, copy_of, out, family, changes, warning):
    folder = copy_of(family)
    edit_config(folder, **changes)
    warnings = bitlathe("quantize", folder, "-o", out, "--dry-run")["warnings"]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_weights_that_are_not_there_or_not_whole(refusal, copy_of):
    folder = copy_of("shards")
    shard = next(folder.glob("*-00002-*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard} is cut short" in refusal(folder)
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in refusal(folder)
    shard.unlink()
    assert f"{shard} is missing" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert "no model.safetensors.index.json" in refusal(folder)
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)


def test_a_pickle_is_named_with_the_cure(refusal, copy_of):
    folder = copy_of("llama")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": torch.zeros(2)}, folder / "pytorch_model.bin")
    torch.save({"weight": torch.zeros(2)}, folder / "old.pt", _use_new_zipfile_serialization=False)
    for source in (folder, folder / "pytorch_model.bin", folder / "old.pt"):
        message = refusal(source)
        assert "pickle" in message and "save_pretrained" in message


def test_quantized_weights_without_a_word_in_the_config(refusal, copy_of):
    folder = copy_of("llama")
    edit_weights(folder, lambda w: w | {"model.layers.0.mlp.up_proj.qweight": np.int32([[1]])})
    assert "already quantized" in refusal(folder)


@pytest.mark.models
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_give_the_ids_and_logits_of_transformers(bitlathe, out, name):
    assert bitlathe("quantize", f"hf://{name}", "-o", out, "--scheme", "f32")["warnings"] == []
    folder = snapshot_download(name, allow_patterns=["config.json"])
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(TEXT).input_ids
    assert llama_cpp.token_ids(out, TEXT) == ids
    assert_same_logits(folder, out, ids[:48])


@pytest.mark.models
def test_stock_llama_cpp_chats_with_the_result(bitlathe, out):
    bitlathe("quantize", "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "-o", out)
    question = ("--single-turn", "-p", "What is the capital of France?")
    options = ("-m", out, "-n", 16, "--temp", 0, "-t", 1, "-c", 256)
    chat = llama_cpp.run("llama-completion", *options, *question, input=b"").stdout.decode()
    assert "Paris" in chat.split("assistant")[-1]
