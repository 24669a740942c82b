"""Checkpoints that are already quantized give the weights that their own libraries decode."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from family_case import Case, change_config, change_weights, relative_error
from generated import TEXT
from llama_cpp import logits, tensor_bytes
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from weights import assert_same_weights, converted

TWICE = "already quantized"
UP = "model.layers.0.mlp.up_proj"
FP8 = torch.float8_e4m3fn
# 160 and 192 are no multiples of a block of 128.
LLAMA = Case("llama", {"hidden_size": 192, "intermediate_size": 160, "num_hidden_layers": 1})
EXPERTS = {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = Case("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True})
GPT_OSS = Case("gpt_oss", EXPERTS | {"rope_parameters": {"rope_type": "default"}})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return LLAMA.write(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "quantized")


def say(folder, settings):
    change_config(folder, lambda config: config.update(quantization_config=settings))


def check(bitlathe, llama, folder, decoded):
    """`decoded` has the floats that some of the checkpoint's weights stand for."""
    plain = shutil.copytree(llama, folder.with_name("plain"))
    change_weights(plain, lambda weights: weights | decoded)
    (warning,) = assert_same_weights(bitlathe, folder, plain)
    assert TWICE in warning


def pack_each(folder, pack):
    """`pack` maps a weight to its stored tensors by ending, and to their values, given back."""
    decoded = {}

    def change(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            parts, decoded[name] = pack(weights.pop(name))
            weights |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        return weights

    change_weights(folder, change)
    return decoded


def blocks_of(weight, rows, columns):
    """[rows of blocks, columns of blocks, values], with zeros past the edges."""
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    )
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


def compress(folder, weights):
    """Quantizes the checkpoint with compressed-tensors, and gives what that package decodes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    schemes = {
        f"group_{i}": QuantizationScheme(targets=[target], weights=arguments)
        for i, (target, arguments) in enumerate(weights.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        arguments, weight = module.quantization_scheme.weights, module.weight.data
        rows = len(weight) if arguments.strategy == "tensor" else 1
        block = arguments.block_structure or (rows, arguments.group_size or weight.shape[1])
        blocks = blocks_of(weight, *block)
        whole = None
        if hasattr(module, "weight_global_scale"):
            whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments, whole)
        module.weight_scale.data = scales.reshape(module.weight_scale.shape)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros.reshape(module.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    change_weights(folder, lambda _: stored)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def integers(bits, strategy="group", **more):
    size = {"group_size": 32} if strategy == "group" else {}
    return {"type": "int", "num_bits": bits, "strategy": strategy} | size | more


def floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy} | more


MICROSCALING = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = floats(4, "tensor_group", group_size=16, scale_dtype=FP8, zp_dtype=FP8)
COMPRESSED = {
    "int4": {"Linear": integers(4)},
    "int4 with zero points": {"Linear": integers(4, symmetric=False)},
    "int3 with zero points": {"Linear": integers(3, symmetric=False)},
    "int8 by channel": {"Linear": integers(8, "channel")},
    "int2 and int5": {"re:.*mlp.*proj": integers(2), "re:.*attn.*proj": integers(5, "channel")},
    "fp8 by tensor": {"Linear": floats(8, "tensor")},
    "fp8 by channel": {"Linear": floats(8, "channel")},
    "fp8 by block": {"Linear": floats(8, "block", block_structure=[128, 128])},
    "mxfp8": {"Linear": floats(8, "group", **MICROSCALING)},
    "mxfp4": {"Linear": floats(4, "group", **MICROSCALING)},
    "nvfp4 and fp8": {"re:.*mlp.*proj": NVFP4, "re:.*attn.*proj": floats(8, "channel")},
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(bitlathe, llama, folder, name):
    decoded = compress(folder, COMPRESSED[name])
    plain = shutil.copytree(llama, folder.with_name("plain"))
    change_weights(plain, lambda weights: weights | decoded)
    # That package gives its 4-bit floats as bf16.
    tolerance = 1e-2 if decoded[f"{UP}.weight"].dtype == torch.bfloat16 or "nv" in name else 1e-6
    (warning,) = assert_same_weights(bitlathe, folder, plain, tolerance=tolerance)
    assert TWICE in warning


def test_our_own_folder_is_read_as_transformers_reads_it(bitlathe, llama, tmp_path):
    bitlathe("quantize", llama, "-o", f"{tmp_path}/int8/", "--scheme", "int8")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    with torch.no_grad():
        expected = model(torch.arange(24)[None]).logits[0].numpy()
    out, _ = converted(bitlathe, tmp_path / "int8")
    assert relative_error(logits(out, range(24)), expected) < 2e-5


def test_older_packed_integers_with_reordered_groups(bitlathe, llama, folder):
    """Ten codes of 3 bits fill a word, and weight_g_idx gives each column's group."""

    def pack(weight):
        rows, columns = weight.shape
        codes, scales = torch.randint(0, 8, (rows, columns)), torch.rand(rows, columns // 32)
        groups = torch.randperm(columns).int() // 32
        words = (blocks_of(codes, 1, 10) << 3 * torch.arange(10)).sum(2).int()
        parts = {"weight_packed": words, "weight_scale": scales, "weight_g_idx": groups}
        return parts | {"weight_shape": torch.tensor(weight.shape)}, (codes - 4) * scales[:, groups]

    decoded = pack_each(folder, pack)
    groups = {"group_0": {"weights": integers(3, actorder="group")}}
    say(folder, {"quant_method": "compressed-tensors", "version": "0.9", "config_groups": groups})
    check(bitlathe, llama, folder, decoded)


@pytest.mark.parametrize("block", [[32, 16], None])
def test_the_fp8_of_transformers(bitlathe, llama, folder, block):
    def pack(weight):
        scales = blocks_of(weight, *block or weight.shape).abs().amax(2) / 448
        spread = torch.kron(scales, torch.ones(block or weight.shape))
        parts = {"weight_scale_inv": scales if block else scales[0, 0]}
        return parts | {"weight": (weight / spread).to(FP8)}, None

    names = pack_each(folder, pack)
    say(folder, {"quant_method": "fp8", "weight_block_size": block})
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=decoding
    )
    check(bitlathe, llama, folder, {name: model.state_dict()[name] for name in names})


def model_opt_nvfp4(weight):
    """ModelOpt's codes are those of compressed-tensors, and its second scale is the reciprocal."""
    rows, columns = weight.shape
    codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    scales = (torch.rand(rows, columns // 16) + 0.5).to(FP8)
    # With a power of two, bf16 holds every value.
    stored = {"weight_packed": codes, "weight_scale": scales}
    stored["weight_global_scale"] = torch.tensor([64.0])
    scheme = QuantizationScheme(targets=["Linear"], weights=NVFP4)
    values = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized").decompress(
        stored, scheme
    )
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 64)}
    return parts | {"input_scale": torch.tensor(3.0)}, values["weight"].float()


def model_opt_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": scale}, codes.float() * scale


@pytest.mark.parametrize(
    ("algorithm", "pack"), [("NVFP4", model_opt_nvfp4), ("FP8", model_opt_fp8)]
)
def test_model_opt(bitlathe, llama, folder, algorithm, pack):
    decoded = pack_each(folder, pack)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    check(bitlathe, llama, folder, decoded)

    change_weights(folder, lambda weights: weights | {f"{UP}.pre_quant_scale": torch.ones(192)})
    assert "pre_quant_scale" in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_experts(bitlathe, tmp_path, fused):
    plain = replace(QWEN3_MOE, save={"save_original_format": not fused}).write(tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "quantized")
    stored, decoded = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if ".experts." in name:
            assert weight.ndim == 2 + fused
            codes = stored[name] = torch.randn_like(weight).to(FP8)
            scales = stored[f"{name}_scale_inv"] = torch.rand_like(weight[..., ::16, ::16])
            parts = {"weight": codes, "weight_scale_inv": scales}
            decoded[name] = Fp8Dequantize(None).convert(parts)["weight"]
    change_weights(folder, lambda weights: weights | stored)
    change_weights(plain, lambda weights: weights | decoded)
    say(folder, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert_same_weights(bitlathe, folder, plain)


def test_fp8_that_is_read_a_part_of_a_row_at_a_time(bitlathe, tmp_path):
    """GPT-2's matrices are transposed, and long rows are then read in parts."""
    plain = Case("gpt2", {"n_inner": 20000, "num_hidden_layers": 1}).write(tmp_path / "plain")
    folder = shutil.copytree(plain, tmp_path / "quantized")
    name = "transformer.h.0.mlp.c_fc.weight"
    codes, scales = torch.randn(64, 20000).to(FP8), torch.rand(2, 417)
    values = codes.float() * torch.kron(scales, torch.ones(48, 48))[:64, :20000]
    change_weights(plain, lambda weights: weights | {name: values})
    change_weights(folder, lambda weights: weights | {name: codes, f"{name}_scale_inv": scales})
    say(folder, {"quant_method": "fp8", "weight_block_size": [48, 48]})
    assert_same_weights(bitlathe, folder, plain)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A checkpoint with MXFP4 experts, and one with the floats that transformers decodes."""
    plain = GPT_OSS.write(tmp_path_factory.mktemp("gpt_oss") / "plain")
    packed = shutil.copytree(plain, plain.with_name("packed"))
    stored, decoded = load_file(plain / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = stored[f"{name}_blocks"] = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    change_weights(plain, lambda weights: weights | decoded)
    change_weights(packed, lambda _: stored)
    say(packed, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return packed, plain


def test_mxfp4_experts_have_the_values_that_transformers_decodes(bitlathe, gpt_oss):
    packed, plain = gpt_oss
    assert assert_same_weights(bitlathe, packed, plain, tolerance=0) == []
    with torch.no_grad():
        expected = GPT_OSS.load(plain)(torch.arange(48)[None]).logits[0].numpy()
    # llama.cpp rounds the inputs of MXFP4 matrices to 8 bits.
    assert relative_error(logits(converted(bitlathe, packed)[0], range(48)), expected) < 0.02


def test_mxfp4_experts_pass_bit_for_bit(bitlathe, gpt_oss, tmp_path):
    packed, out, text = gpt_oss[0], tmp_path / "out.gguf", tmp_path / "text.txt"
    text.write_text(TEXT * 8)
    calibration = ("--calibration", text, "--tokens", 512)

    def experts(path):
        tensors = [t for t in gguf.GGUFReader(path).tensors if t.name.endswith("_exps.weight")]
        assert [tensor.tensor_type.name for tensor in tensors] == ["MXFP4"] * 6
        return [tensor.data.tobytes() for tensor in tensors]

    expected = experts(converted(bitlathe, packed)[0])
    # The gguf package cannot open a file that has q2_0.
    presets = [preset for preset in bitlathe("schemes")["presets"] if preset["name"] != "q2_0"]
    runs = [("--scheme", p["name"], *calibration * p["needs_imatrix"]) for p in presets]
    for flags in [(), calibration, ("--size", "6.5bpw", *calibration), *runs]:
        warnings = bitlathe("quantize", packed, "-o", out, *flags)["warnings"]
        assert experts(out) == expected, flags
        assert not any(TWICE in warning for warning in warnings)
    assert np.isfinite(logits(out, range(8))).all()

    report = bitlathe("quantize", packed, "-o", out, "--override", "_exps=q8_0")
    assert TWICE in report["warnings"][0]
    assert tensor_bytes(out)["blk.0.ffn_up_exps.weight"] not in expected


def compressed(**changes):
    return {"quant_method": "compressed-tensors"} | changes


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(config_groups={"a": {"weights": floats(6, "group")}}), "num_bits"),
    ],
)
def test_other_methods_are_refused_before_weights_are_needed(bitlathe, tmp_path, settings, name):
    config = {"model_type": "llama", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = bitlathe.fails("quantize", tmp_path, "-o", tmp_path / "out.gguf")
    assert name in message and "BF16" in message


@pytest.mark.parametrize(
    ("ending", "tensor", "words"),
    [
        ("weight_scale", None, "already quantized"),
        ("weight_zero_point", None, "has no"),
        ("weight_shape", None, "has no"),
        ("weight_scale", torch.ones(160, 5), "does not fit"),
        ("weight_zero_point", torch.ones(19, 6).int(), "does not fit"),
        ("weight_shape", torch.tensor([160, 999]), "does not fit"),
        ("weight_g_idx", torch.full((192,), 6).int(), "names group 6"),
    ],
)
def test_a_part_that_is_missing_or_does_not_fit_is_named(bitlathe, folder, ending, tensor, words):
    compress(folder, COMPRESSED["int4 with zero points"])

    def change(weights):
        weights[f"{UP}.{ending}"] = tensor
        return {name: part for name, part in weights.items() if part is not None}

    change_weights(folder, change)
    message = bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")
    assert UP in message and words in message
    assert not list(folder.glob("*.gguf"))
