"""save_pretrained and from_pretrained, for quantized models of transformers."""

import subprocess
import sys

import bitlathe as bl
import pytest
import safetensors.torch
import torch
import transformers

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": 99, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
RESNET = {"embedding_size": 32, "hidden_sizes": [128, 256], "depths": [1, 1]}
IDS = torch.arange(32 * 6).view(32, 6) % 97
PIXELS = {"pixel_values": torch.arange(32 * 3 * 32 * 32.0).view(32, 3, 32, 32).sin()}
MODELS = {
    "bert": ("ForMaskedLM", SIZES, {"input_ids": IDS}),
    "gpt2": ("ForCausalLM", SIZES, {"input_ids": IDS}),
    "t5": ("ForSeq2SeqLM", T5, {"input_ids": IDS, "decoder_input_ids": IDS}),
    "vit": ("ForImageClassification", SIZES | {"image_size": 32}, PIXELS),
    "resnet": ("ForImageClassification", RESNET, PIXELS),
}


def save(model_type, folder):
    head, settings, inputs = MODELS[model_type]
    kind = getattr(transformers, "AutoModel" + head)
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    small = bl.quantize(model, calibration=inputs)
    small.save_pretrained(folder)
    assert not hasattr(model.config, "quantization_config")
    return small, kind, inputs


@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_what_was_saved_comes_back(tmp_path, model_type):
    small, kind, inputs = save(model_type, tmp_path / "first")
    assert small.quantization_report["error"] < 0.05
    for folder in ("first", "second"):
        loaded, notes = kind.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(notes.values()), notes
        assert list(map(type, loaded.modules())) == list(map(type, small.modules()))
        assert torch.equal(loaded(**inputs).logits, small(**inputs).logits)
        loaded.save_pretrained(tmp_path / "second")


@torch.no_grad()
def test_a_base_model_loads_from_one_with_a_head_and_a_damaged_file_does_not(tmp_path):
    small, kind, inputs = save("gpt2", tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(**inputs)[0], small.transformer(**inputs)[0])
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(kind.from_pretrained(tmp_path / "base")(**inputs)[0], small(**inputs)[0])
    assert small.generate(IDS[:1], max_new_tokens=2).shape == (1, 8)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del tensors["transformer.h.0.mlp.c_fc.quantized_weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(bl.Error, match=r"lacks .*c_fc"):
        kind.from_pretrained(tmp_path)


def test_loading_needs_the_import_which_itself_loads_nothing_heavy(tmp_path):
    save("bert", tmp_path)
    load = "import transformers; print(transformers.AutoModel.from_pretrained('.'))"
    light = "import sys, bitlathe; assert 'torch' not in sys.modules;"
    without, with_it = (
        subprocess.run([sys.executable, "-c", it], cwd=tmp_path, capture_output=True, text=True)
        for it in (load, light + load)
    )
    assert without.returncode == 1 and "bitlathe" in without.stderr
    assert "QuantizedLinear" in with_it.stdout, with_it.stderr
