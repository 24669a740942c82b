"""--lora gives the model that PEFT's merge_and_unload gives."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from family_case import Case, change_config, change_weights, relative_error
from generated import byte_level_tokenizer, save_tokenizer, write_llama_gguf
from llama_cpp import logits, metadata, token_ids
from safetensors.torch import load_file, save_file
from test_families import FIRST
from test_hub import Hub
from test_sources import COMPRESSED, QWEN3_MOE, compress, gpt_oss  # noqa: F401
from weights import assert_same_tensors, assert_same_weights, converted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern")

IDS = list(range(1, 25))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
BASES = {
    "llama": Case("llama", {"attention_bias": True}),
    "tied": Case("llama", {"tie_word_embeddings": True}),
    "gpt2": Case("gpt2", {"tie_word_embeddings": False}),
    "gpt_oss": Case("gpt_oss", EXPERTS | {"intermediate_size": 64}),
}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EVERY = {"target_modules": "all-linear"}
FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return lambda name: root / name if (root / name).exists() else BASES[name].write(root / name)


@pytest.fixture
def base_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "base")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(model, folder, **settings):
    """Saves an adapter with random weights, and gives the model that has it."""
    torch.manual_seed(len(folder.name))
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 6, "lora_alpha": 9} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def merged(base, *adapters):
    model = load(base)
    for adapter in adapters:
        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    model.save_pretrained(folder := base.with_name("merged"))
    save_tokenizer(folder, byte_level_tokenizer())
    return folder


def assert_runs_as(model, path):
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    assert relative_error(logits(path, IDS), expected) < 2e-5


def change_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 3, r"(up|gate)_proj": 9, "^v_proj": 2, "proj": 2},
    "alpha_pattern": {r"^model.layers.\d+.mlp.down_proj": 40, "1.self_attn.k_proj": 0.5},
}
KINDS = {
    "plain": ("llama", EVERY),
    "rsLoRA with patterns": ("llama", EVERY | PATTERNS | {"use_rslora": True}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "norm", "0.mlp"]}),
    "trained biases": ("llama", ATTENTION | {"bias": "all", "lora_bias": True}),
    "DoRA": ("llama", EVERY | {"use_dora": True}),
    "tokens": ("llama", ATTENTION | {"trainable_token_indices": {"embed_tokens": [543, 7, 8]}}),
    "tied tokens": ("tied", ATTENTION | {"trainable_token_indices": [9, 0]}),
    "tied, saved head": ("tied", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "tied, saved embedding": ("tied", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "tied, saved as one": (
        "tied",
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "Conv1D and a head": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head", "wte"]}),
    "Conv1D with DoRA": ("gpt2", EVERY | {"use_dora": True, "fan_in_fan_out": True}),
    "fused experts": ("gpt_oss", FUSED | ATTENTION | {"alpha_pattern": {"experts.down_proj": 3}}),
    "square experts": ("gpt_oss", FUSED | {"target_parameters": ["down_proj", "router.weight"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_merged_as_peft_merges_it(bitlathe, base_of, tmp_path, kind):
    base, adapter = base_of(KINDS[kind][0]), tmp_path / "adapter"
    train(load(base), adapter, **KINDS[kind][1])
    warnings = assert_same_weights(bitlathe, base, merged(base, adapter), "--lora", adapter)
    cuts_tie = kind in ("tied, saved head", "tied, saved embedding")
    assert ["differ" in warning for warning in warnings] == [True] * cuts_tie


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_tied_head_runs_as_it_was_trained(bitlathe, base_of, tmp_path, settings):
    """merge_and_unload would change both of the pair, and warns that they must be untied first."""
    base = base_of("tied")
    model = train(load(base), tmp_path / "adapter", **settings)
    assert_runs_as(model, converted(bitlathe, base, "--lora", tmp_path / "adapter")[0])


@pytest.mark.parametrize(
    "model_type", ["mixtral", "deepseek_v3", "gemma3", "gemma4_unified", "qwen3_vl_moe"]
)
def test_modules_that_transformers_renames_or_fuses(bitlathe, tmp_path, model_type):
    case, adapter = FIRST[model_type], tmp_path / "adapter"
    base = case.write(tmp_path / "base")
    model = case.load(base)
    layers = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d, transformers.Conv1D)
    modules = [n for n, m in model.named_modules() if isinstance(m, layers) and n != "lm_head"]
    experts = [n for n, _ in model.named_parameters() if n.endswith("_proj")]
    model = train(model, adapter, target_modules=modules, target_parameters=experts)
    plain = shutil.copytree(base, tmp_path / "plain", ignore=shutil.ignore_patterns("model*"))
    model.merge_and_unload().save_pretrained(plain)

    assert_same_weights(bitlathe, base, plain, "--lora", adapter)
    if case.vision:
        converted(bitlathe, base, "--lora", adapter, "--mmproj", ours := tmp_path / "ours.gguf")
        converted(bitlathe, plain, "--mmproj", theirs := tmp_path / "theirs.gguf")
        assert_same_tensors(ours, theirs, 1e-3)


def test_experts_from_older_releases_of_peft(bitlathe, tmp_path):
    """One adapted experts one by one. A later one fused them, with A and B swapped."""
    base = QWEN3_MOE.write(tmp_path / "base")
    train(load(base), adapter := tmp_path / "adapter", **FUSED)
    plain = merged(base, adapter)
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    swapped, apart = {}, {}
    for module in {name.split(".lora_")[0] for name in tensors}:
        a = tensors[f"{module}.lora_A.weight"].unflatten(0, (4, 6))
        b = tensors[f"{module}.lora_B.weight"].unflatten(1, (6, 4)).permute(2, 0, 1)
        swapped[f"{module}.lora_A.weight"] = b.mT.flatten(0, 1).contiguous()
        swapped[f"{module}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1).contiguous()
        names = ("gate", "up") if module.endswith("base_layer") else ("down",)
        for expert in range(4):
            for name, rows in zip(names, b[expert].chunk(len(names)), strict=True):
                own = f"{module.removesuffix('.base_layer')}.{expert}.{name}_proj"
                apart[f"{own}.lora_A.weight"] = a[expert].clone()
                apart[f"{own}.lora_B.weight"] = rows.contiguous().clone()
    change_settings(adapter, peft_version="0.17.1")
    for older in (apart, swapped):
        save_file(older, adapter / WEIGHTS)
        assert_same_weights(bitlathe, base, plain, "--lora", adapter)

    # gate_up_proj is square here, so alone it does not show which way it lies.
    save_file({n: t for n, t in swapped.items() if "base_layer" in n}, adapter / WEIGHTS)
    flags = ("--lora", adapter, "-o", tmp_path / "out.gguf")
    assert "peft_version" in bitlathe.fails("quantize", base, *flags)


def test_experts_without_a_gate_are_refused(bitlathe, tmp_path):
    base, adapter = FIRST["nemotron_h"].write(tmp_path / "base"), tmp_path / "adapter"
    train(load(base), adapter, target_modules=[], target_parameters=["experts.down_proj"])
    flags = ("--lora", adapter, "-o", tmp_path / "out.gguf")
    assert "no gated experts" in bitlathe.fails("quantize", base, *flags)


def test_several_adapters_in_order(bitlathe, base_of, tmp_path):
    base, first, second = base_of("llama"), tmp_path / "first", tmp_path / "second"
    train(load(base), first, **EVERY, modules_to_save=["lm_head"])
    train(load(base), second, target_modules=["q_proj"], use_dora=True, modules_to_save=["o_proj"])
    flags = ("--lora", first / WEIGHTS, "--lora", second / "adapter_config.json")
    assert assert_same_weights(bitlathe, base, merged(base, first, second), *flags) == []


def test_an_adapter_with_new_tokens_and_a_template(bitlathe, base_of, tmp_path):
    base, adapter = base_of("tied"), tmp_path / "adapter"
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 549]}')
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([f"<new{i}>" for i in range(550 - tokenizer.get_vocab_size())])
    model = load(base)
    model.resize_token_embeddings(550, mean_resizing=False)
    model = train(model, adapter, **ATTENTION)
    save_tokenizer(adapter, tokenizer, chat_template="tuned")

    out, (warning,) = converted(bitlathe, base, "--lora", adapter)
    assert "tokenizer" in warning
    assert_runs_as(model, out)
    assert token_ids(out, tokenizer.id_to_token(549)) == [549]
    keys = metadata(out)
    assert keys["tokenizer.chat_template"] == "tuned"


def test_on_packed_integers(bitlathe, base_of, tmp_path):
    base, adapter = base_of("llama"), tmp_path / "adapter"
    plain = shutil.copytree(base, tmp_path / "plain")
    decoded = compress(base, COMPRESSED["int4"])
    change_weights(plain, lambda weights: weights | decoded)
    train(load(plain), adapter, **EVERY)
    assert_same_weights(bitlathe, base, merged(plain, adapter), "--lora", adapter)


@pytest.mark.parametrize(("settings", "warnings"), [(ATTENTION, 0), (FUSED, 1)])
def test_on_mxfp4_experts(bitlathe, gpt_oss, tmp_path, settings, warnings):  # noqa: F811
    (packed, plain), adapter = gpt_oss, tmp_path / "adapter"
    train(load(plain), adapter, **settings)
    given = assert_same_weights(bitlathe, packed, merged(plain, adapter), "--lora", adapter)
    assert ["twice" in warning for warning in given] == [True] * warnings


def test_an_adapter_beside_its_base(bitlathe, base_of):
    base = base_of("llama")
    expected = converted(bitlathe, base)[0].read_bytes()
    train(load(base), base, **EVERY)
    out, (warning,) = converted(bitlathe, base)
    assert "beside the checkpoint is merged" in warning
    assert_runs_as(load(base), out)
    # Naming it does not merge it twice.
    out, warnings = converted(bitlathe, base, "--lora", f"{base}/.")
    assert_runs_as(load(base), out)
    assert warnings == []
    assert "adapter" in bitlathe.fails("quantize", base, "-o", f"{base}-int8/")

    (base / WEIGHTS).unlink()
    # PEFT wrote a model card, which would reach the metadata.
    (base / "README.md").unlink()
    out, (warning,) = converted(bitlathe, base)
    assert "nothing of it is merged" in warning
    assert out.read_bytes() == expected


def test_adapters_on_the_hub(bitlathe, base_of, tmp_path):
    base, hub = base_of("llama"), Hub(tmp_path)
    model = train(load(base), hub.remote / "checkpoint-5", **ATTENTION)
    flags = ("-o", hub.out, "--scheme", "f32")
    bitlathe("quantize", base, "--lora", "hf://org/tiny/checkpoint-5", *flags, env=hub.env)
    assert_runs_as(model, hub.out)

    shutil.copytree(hub.remote / "checkpoint-5", hub.remote, dirs_exist_ok=True)
    assert "--lora" in bitlathe.fails("quantize", "hf://org/tiny", *flags, env=hub.env)
    shutil.copytree(base, hub.remote, dirs_exist_ok=True)
    bitlathe("quantize", "hf://org/tiny", *flags, env=hub.env)
    assert_runs_as(model, hub.out)


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    train(load(saved("llama")), folder := tmp_path_factory.mktemp("adapter"), **ATTENTION)
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


@pytest.fixture
def refusal(bitlathe, saved, adapter):
    def message(base=None, status=1):
        out = adapter.with_name("out.gguf")
        flags = ("--lora", adapter, "-o", out)
        text = bitlathe.fails("quantize", base or saved("llama"), *flags, status=status)
        assert not out.exists()
        return text

    return message


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"alpha_pattern": {"(?i)Q_PROJ": 2}}, "(?i)Q_PROJ"),
        ({"alpha_pattern": {f"{i}|q": 2 for i in range(257)}}, "limit"),
    ],
)
def test_other_kinds_are_refused_before_weights_are_needed(
    refusal, adapter, base_of, changes, name
):
    base = base_of("llama")
    (base / "model.safetensors").unlink()
    change_settings(adapter, **changes)
    assert name in refusal(base)


def test_an_unknown_setting_is_warned_of(bitlathe, base_of, adapter):
    change_settings(adapter, use_newer=True, newest_config=None, rank_pattern={"(.*)*x": 1})
    (warning,) = converted(bitlathe, base_of("llama"), "--lora", adapter)[1]
    assert "use_newer" in warning


def test_an_adapter_that_does_not_fit(refusal, adapter, base_of, saved):
    assert "does not have" in refusal(saved("gpt2"))
    shallow = base_of("llama")
    change_config(shallow, lambda config: config.update(num_hidden_layers=1))
    change_weights(shallow, lambda w: {name: w[name] for name in w if "layers.1" not in name})
    assert "layers.1.self_attn.q_proj" in refusal(shallow)
    change_settings(adapter, r=4)
    assert "[6, 64]" in refusal() and "[4, 64]" in refusal()
    change_settings(adapter, r=6, use_dora=True)
    assert "lora_magnitude_vector" in refusal()


def test_an_adapter_that_is_not_whole(refusal, adapter):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    first = next(iter(tensors))
    for changed, words in (
        ({name: tensors[name] for name in tensors if name != first}, "lacks lora_A"),
        (tensors | {first: torch.zeros(0)}, "empty"),
        (tensors | {first: tensors[first] * torch.nan}, "NaN"),
        (tensors | {first.replace("lora_A", "lora_E"): torch.ones(6)}, "lora_E"),
        ({}, "no tensors"),
    ):
        save_file(changed, adapter / WEIGHTS)
        assert words in refusal()
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "pickle" in refusal()
    (adapter / "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal()
    shutil.rmtree(adapter)
    assert "no adapter at" in refusal()


def test_where_an_adapter_does_not_apply(bitlathe, refusal, saved, adapter, tmp_path):
    assert "--lora" in refusal(write_llama_gguf(tmp_path / "m.gguf", layers=1), status=2)
    for out in ("out.safetensors", "out/", "out.onnx"):
        flags = ("--lora", adapter, "-o", f"{tmp_path}/{out}")
        assert "--lora" in bitlathe.fails("quantize", saved("llama"), *flags, status=2)
    # The adapter alone, without and with its base's description.
    for _ in range(2):
        assert "as --lora" in bitlathe.fails("quantize", adapter, "-o", tmp_path / "out.gguf")
        ignored = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(saved("llama"), adapter, ignore=ignored, dirs_exist_ok=True)


def test_a_head_that_is_tied_by_default_stays_apart(bitlathe, tmp_path):
    case, adapter = FIRST["mistral3"], tmp_path / "adapter"
    base = case.write(tmp_path / "base")
    model = train(case.load(base), adapter, target_modules=["embed_tokens"])
    for part in (lambda config: config, lambda config: config["text_config"]):
        change_config(base, lambda config, part=part: part(config).pop("tie_word_embeddings", None))
    bitlathe("quantize", base, "--lora", adapter, "-o", tmp_path / "out.gguf", "--scheme=f32")
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    assert relative_error(logits(tmp_path / "out.gguf", IDS), expected) < 2e-5
