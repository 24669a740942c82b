"""Every preset gives the tensor types that llama-quantize gives."""

import llama_cpp
import numpy as np
import pytest
from generated import importance_for, write_imatrix, write_llama_gguf

PRESETS = """f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q2_k_s q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m
q5_k_s q5_k_m q6_k iq3_xxs iq3_xs iq3_s iq3_m iq4_nl iq4_xs""".split()  # noqa: SIM905


def shuffle(arrays):
    for name in np.random.default_rng(0).permutation(list(arrays)):
        arrays[str(name)] = arrays.pop(name)


def add_oddities(arrays):
    names = """position_embd token_types per_layer_token_embd per_layer_model_proj altup_proj
    blk.0.laurel_l blk.0.ssm_conv1d blk.0.ssm_norm blk.0.shortconv.conv blk.0.time_mix_w1
    blk.0.time_mix_key blk.0.time_mix_lerp_fused blk.0.attn_kv_b blk.0.ffn_down_shexp
    enc.blk.0.attn_rel_b v.position_embd v.patch_embd mm.patch_merger v.sam.neck.0
    v.blk.0.rel_pos_h""".split()  # noqa: SIM905
    arrays |= {f"{name}.weight": np.ones((2, 256), np.float32) for name in names}
    arrays["blk.0.wide.bias"] = np.ones((2, 256), np.float32)
    arrays["blk.0.one_row.weight"] = np.ones((1, 256), np.float32)


def shrink(arrays):
    """Types depend on names and row lengths, so two rows of each matrix are enough."""
    for name, array in arrays.items():
        arrays[name] = array[..., :2, :] if array.ndim > 1 else array


KINDS = {
    "plain, out of order": {"layers": 33, "kv_heads": 4, "edit": shuffle},
    "shared heads, tied": {"layers": 17, "kv_heads": 1, "tied": True},
    "falcon": {"layers": 33, "architecture": "falcon", "fused": True},
    "fused qkv": {"layers": 12, "architecture": "gpt2", "fused": True, "tied": True},
    "70B": {"layers": 80, "kv_heads": 1},
    "70B, few shared heads": {"layers": 80, "architecture": "qwen2", "kv_heads": 4},
    "65B": {"layers": 80, "kv_heads": 4},
    "8 experts": {"layers": 17, "experts": 8},
    "4 experts, odd tensors": {"layers": 9, "experts": 4, "edit": add_oddities},
    "odd tensors": {"layers": 9, "tied": True, "edit": add_oddities},
    "rows of 96 and 160": {"layers": 17, "width": 96, "hidden": 160, "kv_heads": 1},
}


def planned_types(bitlathe, model, preset, *options):
    output = model.with_name("out.gguf")
    report = bitlathe("quantize", model, "-o", output, "--scheme", preset, "--dry-run", *options)
    return {tensor["name"]: tensor["type"] for tensor in report["tensors"]}


@pytest.mark.parametrize("kind", KINDS)
def test_types_are_those_of_llama_quantize(bitlathe, tmp_path, kind):
    def edit(arrays):
        shrink(arrays)
        KINDS[kind].get("edit", lambda _: None)(arrays)

    model = write_llama_gguf(tmp_path / "m.gguf", **{"hidden": 256} | KINDS[kind] | {"edit": edit})
    imatrix = ("--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model)))
    needy = ("q2_k_s", "iq3_xxs", "iq3_xs")
    runs = [(preset,) for preset in PRESETS if preset not in needy]
    runs += [(preset, *imatrix) for preset in (*needy, "q4_0", "q5_0", "iq4_nl", "iq4_xs")]
    for run in runs:
        assert planned_types(bitlathe, model, *run) == llama_cpp.planned_types(model, *run), run


@pytest.mark.parametrize("preset", [*PRESETS, "Q3_K", "q4_k", "q5_K"])
def test_file_type_is_that_of_llama_quantize(bitlathe, tmp_path, preset):
    model = write_llama_gguf(tmp_path / "m.gguf", layers=1, edit=shrink)
    imatrix = ("--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model)))
    bitlathe("quantize", model, "-o", tmp_path / "ours.gguf", "--scheme", preset, *imatrix)
    llama_cpp.run("llama-quantize", *imatrix, model, tmp_path / "stock.gguf", preset)
    ours, stock = (llama_cpp.metadata(tmp_path / name) for name in ("ours.gguf", "stock.gguf"))
    assert ours.pop("quantize.imatrix.file") == "i.gguf"
    assert ours.pop("quantize.imatrix.dataset") == "sample.txt"
    assert ours == {key: stock[key] for key in stock if not key.endswith((".file", ".dataset"))}


def test_rows_that_fit_no_block_become_f16(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=100, dtype="f32")
    for preset in ("q4_k_m", "q4_0", "q8_0", "iq4_xs"):
        assert planned_types(bitlathe, model, preset)["blk.0.ffn_down.weight"] == "f16"
