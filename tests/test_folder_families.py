"""No compressed-tensors folder loads as another model than the one that it came from."""

from dataclasses import replace

import pytest
import torch
import transformers
from family_case import SIZES, Case, disturb
from folders import IDS, assert_runs_as_decoded, distance, load, outputs, tensors_of
from generated import shuffled_text
from test_families import CASES, FIRST

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
KEEP_EXPERTS = r"--override=\.experts\.=keep"

FAMILIES = {name: case for name, case in FIRST.items() if name != "gpt2"}
FAMILIES |= {name: case for name, case in CASES.items() if ", fused" in name}
FAMILIES["llava"] = Case("llava", outer={"vision_config": TOWER, "image_token_index": 543})


def quantize(bitlathe, source, output, *flags):
    """Where transformers cannot load quantized experts, the refusal has the cure."""
    result = bitlathe.run("quantize", source, "-o", output, "--force", *flags)
    if result.returncode != 0:
        assert "cannot load its experts quantized" in result.stderr, result.stderr
        assert KEEP_EXPERTS.partition("=")[2] in result.stderr
        bitlathe("quantize", source, "-o", output, "--force", KEEP_EXPERTS, *flags)
    return result.returncode == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_loads_with_our_weights(bitlathe, tmp_path, name):
    case = replace(FAMILIES[name], dtype="float32")
    source, output = case.write(tmp_path / "float"), tmp_path / "out"
    expected = outputs(load(source, case.auto_class))

    has_all = quantize(bitlathe, source, output, "--scheme=w8a16")
    assert has_all == (case.model_type not in ("gpt_oss", "qwen3_vl_moe", "gemma4_text"))
    # A token may change its experts. Unrelated logits give 1.4.
    assert 0 < distance(assert_runs_as_decoded(bitlathe, output, case.auto_class), expected) < 0.15
    packed = [name for name in tensors_of(output) if name.endswith("_packed")]
    assert not any("vis" in name or name.endswith(".gate.weight_packed") for name in packed)
    had_experts = any(".experts." in name for name in tensors_of(source))
    assert any(".experts." in name for name in packed) == (had_experts and has_all)
    if name == "llava":
        return

    # On the text that it saw, error feedback wins only if each Hessian reaches its own columns.
    text = shuffled_text(tmp_path / "text.txt")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    seen = {"input_ids": torch.tensor(tokenizer.encode(text.read_text())[:512]).view(8, 64)}
    inputs = inputs_of_layers(load(source, case.auto_class), seen)
    losses = []
    for flags in ([], ["--calibration", text, "--tokens=512", "--context=64"]):
        quantize(bitlathe, source, output, "--scheme=w4a16", *flags)
        assert_runs_as_decoded(bitlathe, output, case.auto_class)
        decoded = load(tmp_path / "out-decoded", case.auto_class)
        losses.append(
            {it: distance(decoded.get_submodule(it)(x), y) for it, (x, y) in inputs.items()}
        )
    worse = {it: loss / losses[0][it] for it, loss in losses[1].items() if loss > losses[0][it]}
    assert not worse


def inputs_of_layers(model, inputs):
    """For each linear layer that runs: what it takes, and what it gives."""
    found = {}
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear:
            module.register_forward_hook(
                lambda _, x, y, name=name: found.update({name: (x[0].clone(), y.clone())})
            )
    outputs(model, inputs)
    return found


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


T5 = {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
# By model_type: settings, inputs, and whether transformers can load it packed.
OTHERS = {
    "vit": (TOWER, {"pixel_values": PIXELS}, True),
    "clip_vision_model": (TOWER, {"pixel_values": PIXELS}, True),
    "siglip_vision_model": (TOWER, {"pixel_values": PIXELS}, False),
    "xlm-roberta": (SIZES | {"pad_token_id": 0}, None, True),
    "opt": (SIZES | {"ffn_dim": 96}, None, True),
    "falcon": (SIZES, None, False),
    "t5": (T5, {"input_ids": IDS, "decoder_input_ids": IDS}, False),
}


@pytest.mark.parametrize("model_type", OTHERS)
def test_a_family_known_only_by_its_names_loads_or_is_refused(bitlathe, tmp_path, model_type):
    settings, inputs, loads_packed = OTHERS[model_type]
    source, output, kind = tmp_path / "float", tmp_path / "out", transformers.AutoModel
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    if model_type != "t5":
        disturb(model)
    model.save_pretrained(source)
    schemes = ["int8"]
    if not loads_packed:
        message = bitlathe.fails("quantize", source, "-o", output)
        schemes = ["fp8_dynamic", "fp8_e4m3", "w8a8"]
        assert all(word in message for word in (model_type, *schemes))
    for scheme in schemes:
        bitlathe("quantize", source, "-o", output, "--scheme", scheme, "--force")
        found = assert_runs_as_decoded(bitlathe, output, kind, inputs)
        assert 0 < distance(found, outputs(model, inputs)) < 0.2
    if model_type != "xlm-roberta":
        message = bitlathe.fails(
            "quantize", source, "-o", output, "--force", "--calibration=auto", "--scheme=w8a8"
        )
        assert "rounded plainly" in message
