"""A folder as output. Stock transformers, with compressed-tensors, loads and runs it."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers


def save_llama(folder, dtype):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=dtype == torch.bfloat16,
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder, max_shard_size="300KB")
    (folder / "vocab.txt").write_text("a\nb\n")
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), torch.bfloat16)


@torch.no_grad()
def logits_error(original, quantized, kind=transformers.AutoModelForCausalLM):
    model, notes = kind.from_pretrained(quantized, output_loading_info=True)
    assert not any(notes.values())
    ids = torch.arange(24).reshape(2, 12)
    found, expected = model(ids)[0].float(), kind.from_pretrained(original)(ids)[0].float()
    return model, (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("dtype", "flags", "bound"),
    [
        (torch.bfloat16, [], 0.03),
        (torch.bfloat16, ["--scheme=int4"], 0.25),
        (torch.float32, ["--scheme=int4", "--granularity=group:32"], 0.2),
        (torch.float16, ["--scheme=fp8_e4m3"], 0.08),
        (
            torch.float32,
            ["--scheme=fp8_e4m3,tensor", "--override=0.mlp=int4", "--override=v_=keep"],
            0.2,
        ),
    ],
)
def test_transformers_runs_it_with_the_weights_that_were_reported(
    bitlathe, tmp_path, dtype, flags, bound
):
    source, output = save_llama(tmp_path / "float", dtype), tmp_path / "Llama-0.1B"
    planned = bitlathe("quantize", source, "-o", output, "--dry-run", *flags)
    assert not output.exists()
    report = bitlathe("quantize", source, "-o", output, *flags)
    assert planned["output_bytes"] == (output / "model.safetensors").stat().st_size
    names = {"config.json", "generation_config.json", "model.safetensors", "vocab.txt"}
    assert {path.name for path in output.iterdir()} == names

    model, error = logits_error(source, output)
    assert 0 < error < bound
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantized = [row for row in report["tensors"] if row["type"] != row["source_type"]]
    assert len(quantized) == (8 if "--override=v_=keep" in flags else 14)
    for row in quantized:
        name = row["name"].removesuffix(".weight")
        expected = original.get_submodule(name).weight.float()
        found = model.get_submodule(name)(torch.eye(expected.shape[1], dtype=dtype)).float().T
        lost = ((found - expected).norm() / expected.norm()).item()
        assert lost == pytest.approx(row["relative_rmse"], rel=0.06)


def test_an_encoder_with_heads_of_its_own_loads(bitlathe, tmp_path):
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "a")
    report = bitlathe("quantize", tmp_path / "a", "-o", tmp_path / "b", "--scheme=int4")
    assert [(row["type"], row["tensors"]) for row in report["fallbacks"]] == [("int8", 5)]
    assert logits_error(tmp_path / "a", tmp_path / "b", transformers.AutoModelForMaskedLM)[1] < 0.05


def test_a_folder_is_replaced_only_when_forced_and_whole(bitlathe, llama, tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    (output / "notes").write_text("mine")
    assert "--force" in bitlathe.fails("quantize", llama, "-o", output)

    broken = shutil.copytree(llama, tmp_path / "broken")
    shard = sorted(broken.glob("*.safetensors"))[-1]
    tensors = safetensors.torch.load(shard.read_bytes())
    next(iter(tensors.values())).fill_(torch.nan)
    safetensors.torch.save_file(tensors, shard)
    assert "NaN" in bitlathe.fails("quantize", broken, "-o", output, "--force")
    for holder in (broken, tmp_path):
        assert "holds the input" in bitlathe.fails(
            "quantize", broken, "-o", holder, "--force", status=2
        )
    assert "current folder" in bitlathe.fails(
        "quantize", llama, "-o.", "--force", cwd=output, status=2
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "out"]
    assert (output / "notes").read_text() == "mine"

    bitlathe("quantize", llama, "-o", f"{output}/", "--force")
    assert not (output / "notes").exists()
    assert "quantization_config" in bitlathe.fails("quantize", output, "-o", tmp_path / "again")


def test_what_the_format_cannot_hold_is_refused_by_name(bitlathe, llama, tmp_path):
    for scheme in ("nf4", "uint8", "int4,group:32:0", "int8,bits:7"):
        message = bitlathe.fails(
            "quantize", llama, "-o", tmp_path / "o", "--scheme", scheme, status=2
        )
        assert "takes int8 or int4" in message
    source = shutil.copytree(llama, tmp_path / "gpt2")
    (source / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "Conv1D" in bitlathe.fails("quantize", source, "-o", tmp_path / "o")
    (source / "config.json").unlink()
    assert "config.json" in bitlathe.fails("quantize", source, "-o", tmp_path / "o")
