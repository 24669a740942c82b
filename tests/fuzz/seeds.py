"""Tiny valid inputs for each target of fuzzer.cpp to start from."""

import io
import json
import struct
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import onnx
import safetensors.numpy
from generated import END, finish_gguf, llama_shapes, write_imatrix
from onnx import helper
from onnx_models import Builder, value
from published_splitters import TEKKEN
from tokenizers import pre_tokenizers

ROOT = Path(__file__).resolve().parents[2]
RANDOM = np.random.default_rng(0)
USUAL_CONFIG = {"vocab_size": 260, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
USUAL_CONFIG |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 2,
    "rope_theta": 1e4,
}
USUAL_CONFIG |= {"tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}


def floats(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def made_by_bitlathe(command, source, ending, *options):
    output = source.with_name(f"made{ending}")
    words = [ROOT / "build/release/bitlathe", command, source, "-o", output, "--quiet", *options]
    subprocess.run(words, check=True, stderr=subprocess.DEVNULL)
    return output.read_bytes()


def bundle(files):
    """Several files in one input."""
    as_bytes = {k: v if isinstance(v, bytes) else json.dumps(v).encode() for k, v in files.items()}
    return b"".join(f"\n==> {name}\n".encode() + data for name, data in as_bytes.items())


def gguf_seeds(folder):
    path = folder / "seed.gguf"
    for experts, kind in ((0, "F16"), (2, "Q8_0"), (0, "BF16"), (0, "Q4_1")):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(1)
        writer.add_head_count(4)
        writer.add_head_count_kv([1])
        writer.add_expert_count(experts)
        writer.add_custom_alignment(8)
        writer.add_token_list(["a", "é"])
        writer.add_token_scores([0.5, -1.0])
        writer.add_add_bos_token(True)
        sizes = {"width": 32, "hidden": 32, "layers": 1, "heads": 4, "kv_heads": 1, "vocabulary": 2}
        shapes = llama_shapes(**sizes, experts=experts, tied=not experts, fused=bool(experts))
        for name, shape in shapes.items():
            stored = gguf.GGMLQuantizationType[kind if len(shape) > 1 else "F32"]
            array = floats(*shape[:-2], 2, 32) if len(shape) > 1 else floats(2)
            writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
        finish_gguf(writer)
        yield path.read_bytes()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_tensor("blk.0.attn_q.weight", floats(1, 256, dtype="f2"))
    finish_gguf(writer)
    for scheme in ("f16", "q2_k", "q3_k_s", "q4_k_s", "q5_k_s", "q6_k", "iq4_xs", "iq3_s"):
        yield made_by_bitlathe("quantize", path, ".gguf", "--scheme", scheme)


def safetensors_seeds(folder):
    path = folder / "seed.safetensors"
    arrays = {"w": floats(3, 32), "h": floats(2, 2, 4, dtype="f2"), "n": np.arange(3)}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    yield path.read_bytes()
    for scheme in ("int8", "uint4", "int3", "bf16", "fp8_e4m3", "mxfp4", "nvfp4", "nf4", "q4_0"):
        yield made_by_bitlathe("quantize", path, ".safetensors", "--scheme", scheme)
    yield made_by_bitlathe("quantize", path, ".safetensors", "--granularity", "group:2:0")
    yield made_by_bitlathe("calibrate", path, ".safetensors", "--bins", "16")


def numpy_seeds(folder):
    arrays = [floats(3, 4), floats(2, 3, 2, dtype=">f8").T, np.float16(1), np.zeros((0, 2), bool)]
    for array in arrays:
        np.save(file := io.BytesIO(), array)
        yield file.getvalue()
    path = folder / "seed.npz"
    for save in (np.savez, np.savez_compressed):
        save(path, *arrays)
        yield path.read_bytes()
    yield made_by_bitlathe("quantize", path, ".npz", "--scheme", "uint4")


def imatrix_seeds(folder):
    for experts in (1, 2):
        means = {"blk.0.ffn_up.weight": floats(experts, 8) ** 2, "other": floats(1, 2) ** 2}
        for legacy in (False, True):
            yield write_imatrix(folder / "seed", means, legacy=legacy, unreached=[0]).read_bytes()


def tokenizer_json(**changes):
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"]
    vocab = {token: number for number, token in enumerate(tokens)}
    return {
        "added_tokens": [{"id": 0, "content": END, "special": True, "lstrip": False}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a b", ["ab", "c"]]},
    } | changes


def sentencepiece_model(tokens):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    pieces = [
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -i) + bytes([0x18, kind]))
        for i, (text, kind) in enumerate(tokens)
    ]
    trainer, normalizer = b"\x18\x02\x98\x02\x01", field(1, b"identity") + b"\x18\x01\x20\x00"
    return b"".join(pieces) + field(2, trainer) + field(3, normalizer)


def tokenizer_seeds(folder):
    settings = {"bos_token": END, "eos_token": {"content": END}, "add_bos_token": True}
    settings["chat_template"] = [
        {"name": "default", "template": "a"},
        {"name": "b", "template": ""},
    ]
    settings["added_tokens_decoder"] = {"299": {"content": "<x>", "special": False}}
    usual = {"tokenizer_config.json": settings, "generation_config.json": {"eos_token_id": [0, 1]}}
    single = [{"SpecialToken": {"id": END}}, {"Sequence": {"id": "A"}}]
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "special_tokens": {END: {"ids": [0]}},
    }
    words = tokenizer_json()["pre_tokenizer"]
    digits = {"type": "Digits", "individual_digits": True}
    yield bundle(usual | {"tokenizer.json": tokenizer_json(post_processor=template)})
    sequence = {"type": "Sequence", "pretokenizers": [digits, words]}
    yield bundle(
        {"tokenizer.json": tokenizer_json(pre_tokenizer=sequence), "chat_template.jinja": b"a\r\n"}
    )
    vocab = tokenizer_json()["model"]["vocab"]
    older = {"vocab.json": vocab, "merges.txt": b"#version\na b\r\nab c\n"}
    older["tokenizer_config.json"] = {"tokenizer_class": "GPT2Tokenizer"}
    yield bundle(older | {"added_tokens.json": {"<y>": 298}, "special_tokens_map.json": settings})

    tokens = [("<unk>", 2), (END, 3), *((f"<0x{byte:02X}>", 6) for byte in range(256))]
    tokens += [(text, 1) for text in ("▁", "a", "▁a")]
    yield bundle(usual | {"tokenizer.model": sentencepiece_model(tokens)})
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "merges": ["▁ a"]}
    model["vocab"] = {text: number for number, (text, _) in enumerate(tokens)}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    yield bundle({"tokenizer.json": {"model": model, "pre_tokenizer": spaces}})

    unigram = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["▁", -1], ["a", -2.5]]}
    character_map = {"type": "Precompiled", "precompiled_charsmap": "BAAAAAAAAAAgAA=="}
    steps = {"normalizer": character_map, "pre_tokenizer": spaces}
    yield bundle({"tokenizer.json": steps | {"model": unigram}})
    words = ["[UNK]", "[CLS]", "[SEP]", "a", "##b"]
    bert = {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": False}}
    yield bundle(bert | {"vocab.txt": "\n".join(words).encode()})
    model = {"type": "WordPiece", "vocab": {word: number for number, word in enumerate(words)}}
    steps = {
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }
    yield bundle(bert | {"tokenizer.json": steps | {"model": model}})
    config = {"pattern": TEKKEN, "default_num_special_tokens": 3, "default_vocab_size": 6}
    ranked = [{"token_bytes": text} for text in ("YQ==", "Yg==", "YWI=")]
    yield bundle({"tekken.json": {"config": config, "vocab": ranked}})


def checkpoint_weights(family):
    if family == "gpt2":
        layer = {"ln_1": (4,), "ln_2": (4,), "attn.c_attn": (4, 12), "attn.c_proj": (4, 4)}
        layer |= {"mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
        shapes = {f"h.0.{name}": shape for name, shape in layer.items()} | {"ln_f": (4,)}
        biases = {f"{name}.bias": floats(shape[-1], dtype="f2") for name, shape in shapes.items()}
        shapes |= {"wte": (260, 4), "wpe": (8, 4)}
    else:
        layer = {"input_layernorm": (4,), "post_attention_layernorm": (4,)}
        layer |= {f"self_attn.{name}_proj": (4, 4) for name in "qkvo"}
        layer |= {f"mlp.{name}_proj": (4, 4) for name in ("gate", "up", "down")}
        if family == "qwen3":
            layer |= {f"self_attn.{name}_norm": (2,) for name in "qk"}
        shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
        shapes |= {"model.norm": (4,), "model.embed_tokens": (260, 4)}
        biases = {}
    return biases | {f"{name}.weight": floats(*shape, dtype="f2") for name, shape in shapes.items()}


def checkpoint_seeds(folder):
    usual = USUAL_CONFIG
    rope = {"factor": 8.0, "original_max_position_embeddings": 4}
    bands = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    gpt2 = {"vocab_size": 260, "n_embd": 4, "n_head": 2, "n_layer": 1, "n_positions": 8}
    configs = {
        "llama": usual | {"rope_scaling": rope | bands},
        "mistral": usual | {"sliding_window": 4, "rope_scaling": rope | {"type": "linear"}},
        "qwen3": usual | {"rope_parameters": rope | {"rope_type": "yarn", "beta_fast": 32}},
        "gpt2": gpt2,
    }
    for family, config in configs.items():
        weights = checkpoint_weights(family)
        files = {"config.json": config | {"model_type": family}, "tokenizer.json": tokenizer_json()}
        shard = "a.safetensors" if family == "mistral" else "model.safetensors"
        if family == "llama":
            files["README.md"] = b"---\nlicense: 'mit' # a\nbase_model:\n- a/b\ntags: [c, d]\n---\n"
            files["generation_config.json"] = {"top_k": 5, "do_sample": False, "num_beams": 2}
        if family == "qwen3":
            files["modules.json"] = [
                {"path": "", "type": "sentence_transformers.models.Transformer"}
            ]
        if family == "mistral":
            files["model.safetensors.index.json"] = {"weight_map": dict.fromkeys(weights, shard)}
        yield bundle(files | {shard: safetensors.numpy.save(weights)})


def llama_files():
    return {
        "config.json": USUAL_CONFIG | {"model_type": "llama"},
        "tokenizer.json": tokenizer_json(),
    }


def config_seeds(folder):
    """The checkpoints themselves stay in `folder`."""
    import transformers
    from test_families import CASES

    transformers.logging.disable_progress_bar()
    for number, case in enumerate(CASES.values()):
        written = case.write(folder / str(number))
        if case.restyle:
            case.restyle(written)
        config = json.loads((written / "config.json").read_text())
        yield f"{number}\n{json.dumps(config, separators=',:')}".encode()


def packed_seeds(folder):
    files = llama_files()
    integers = {"num_bits": 3, "group_size": 2, "symmetric": False}
    words = {"weight_packed": np.ones((4, 1), "i4"), "weight_shape": np.array([4, 4])}
    words |= {"weight_scale": floats(4, 2), "weight_zero_point": np.ones((1, 2), "i4")}
    words["weight_g_idx"] = np.int32([1, 0, 0, 1])
    nibbles = {"weight": np.ones((4, 2), "u1"), "weight_scale": floats(4, 1)}
    nibbles["weight_scale_2"] = floats(1)
    blocks = {"weight_blocks": np.ones((4, 1, 16), "u1"), "weight_scales": np.ones((4, 1), "u1")}
    for method, settings, parts in (
        ("compressed-tensors", {"config_groups": {"a": {"weights": integers}}}, words),
        ("modelopt", {"quant_algo": "NVFP4"}, nibbles),
        ("mxfp4", {}, blocks),
        ("fp8", {"weight_block_size": [3, 2]}, {"weight_scale_inv": floats(2, 2)}),
    ):
        weights, module = checkpoint_weights("llama"), "model.layers.0.mlp.up_proj"
        del weights[f"{module}.weight"]
        if method == "fp8":
            weights[f"{module}.weight"] = floats(4, 4, dtype=ml_dtypes.float8_e4m3fn)
        weights |= {f"{module}.{name}": part for name, part in parts.items()}
        config = files["config.json"] | {"quantization_config": settings | {"quant_method": method}}
        saved = safetensors.numpy.save(weights)
        yield bundle(files | {"config.json": config, "model.safetensors": saved})


def adapter_seeds(folder):
    settings = {"peft_type": "LORA", "r": 2, "use_dora": True, "modules_to_save": ["lm_head"]}
    settings |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"(q|v)_proj": 3}}
    settings["trainable_token_indices"] = [5]
    parts = {"lora_A.weight": (2, 4), "lora_B.weight": (4, 2), "lora_magnitude_vector": (4,)}
    shapes = {f"model.layers.0.self_attn.q_proj.{name}": shape for name, shape in parts.items()}
    shapes["model.embed_tokens.token_adapter.trainable_tokens_delta"] = (1, 4)
    shapes["lm_head.weight"] = (260, 4)
    tensors = {f"base_model.model.{n}": floats(*shape, dtype="f2") for n, shape in shapes.items()}
    files = llama_files() | {
        "model.safetensors": safetensors.numpy.save(checkpoint_weights("llama"))
    }
    files["adapter_config.json"] = settings
    yield bundle(files | {"adapter_model.safetensors": safetensors.numpy.save(tensors)})


def text_seeds(folder):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "é"}, {"type": "image_url", "image_url": {"url": "a"}}]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "2", "tool_call_id": "1"})
    records = [
        {"text": "a\r\nb"},
        {"messages": turns, "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"instruction": "a", "input": "b", "output": "c", "system": "d"},
        {"prompt": "a", "completion": "b"},
        {"prompt": turns[:1], "chosen": turns[1:], "rejected": turns[1:]},
        turns,
    ]
    yield from (json.dumps(record).encode() + b"\n" for record in records)
    yield "\r\n".join(map(json.dumps, records)).encode("utf-8-sig")
    yield json.dumps(records[:4], indent=1).encode()
    yield "Plain text, café.\r\n".encode()


def work_seeds(folder):
    return [b"", b"a" * 100, bytes(108), b"f", b"t" * 7]


def options_seeds(folder):
    texts = (
        "int8 uint4:group:32 fp8_e4m3 Q4_K channel:0 group:32:1 row percentile:99.9 stddev:3 mse"
    )
    texts += " 90MB 4.2bpw 8GiB hf://org/name@main/folder/file.gguf"
    return [text.encode() for text in texts.split()]


def onnx_seeds(folder):
    path = folder / "seed.onnx"
    image = [value("x", ["n", 2, 4, 4])]
    b = Builder()
    b.save(path, image, [value(b.Relu(b.conv("x", 2, 2)), ["n", 2, 4, 4])], opset=8)
    yield path.read_bytes()

    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.data", 8, 144)
    model.graph.initializer[0].ClearField("raw_data")
    yield model.SerializeToString()

    b = Builder()
    half = helper.make_tensor("half", onnx.TensorProto.FLOAT16, [2], [1.0, 2.0])
    branch = helper.make_graph(
        [helper.make_node("Constant", [], ["y"], value=half)], "b", [], [value("y", [2])]
    )
    scale = helper.make_node("LeakyRelu", ["a"], ["b"])
    scale.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    function = helper.make_function(
        "own", "F", ["a"], ["b"], [scale], [helper.make_opsetid("", 17)], ["alpha"]
    )
    b.nodes.append(helper.make_node("F", ["x"], ["f"], domain="own", alpha=0.5))
    choice = b.If(np.array(True), then_branch=branch, else_branch=branch)
    b.save(path, image, [value("f", ["n", 2, 4, 4]), value(choice, [2])], functions=[function])
    yield path.read_bytes()


TARGETS = {
    "adapter": adapter_seeds,
    "checkpoint": checkpoint_seeds,
    "config": config_seeds,
    "gguf": gguf_seeds,
    "imatrix": imatrix_seeds,
    "numpy": numpy_seeds,
    "onnx": onnx_seeds,
    "options": options_seeds,
    "packed": packed_seeds,
    "safetensors": safetensors_seeds,
    "text": text_seeds,
    "tokenizer": tokenizer_seeds,
    "work": work_seeds,
}
