"""Every preset gives the tensor types that the current llama.cpp's quantizer gives."""

import llama_cpp
import numpy as np
import pytest
from generated import importance_for, write_imatrix, write_llama_gguf

PRESETS = """f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q2_k_s q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m
q5_k_s q5_k_m q6_k iq3_xxs iq3_xs iq3_s iq3_m iq4_nl iq4_xs iq1_s iq1_m iq2_xxs iq2_xs iq2_s
iq2_m tq1_0 tq2_0 mxfp4_moe q1_0 q2_0""".split()  # noqa: SIM905


def shuffle(arrays):
    for name in np.random.default_rng(0).permutation(list(arrays)):
        arrays[str(name)] = arrays.pop(name)


def add_oddities(arrays):
    names = """position_embd token_types per_layer_token_embd per_layer_model_proj altup_proj
    blk.0.laurel_l blk.0.ssm_conv1d blk.0.ssm_norm blk.0.shortconv.conv blk.0.time_mix_w1
    blk.0.time_mix_key blk.0.time_mix_lerp_fused blk.0.attn_kv_b blk.0.ffn_down_shexp
    enc.blk.0.attn_rel_b v.position_embd v.patch_embd mm.patch_merger v.sam.neck.0
    v.blk.0.rel_pos_h blk.0.ffn_gate_tid2eid blk.0.engram_gate v.blk.0.conv2d_spatial a.conv1d.0
    b.a.conv1d.0 a.blk.0.conv_dw a.gen.wav.quant.in blk.0.indexer.k_proj blk.0.indexer.q_proj
    a.rvq.codebook mm.a.code_embd blk.0.hc_attn_fn blk.0.indexer.attn_q_b blk.0.indexer.attn_k
    blk.0.indexer.proj blk.0.indexer_compressor_gate blk.0.indexer_compressor_ape blk.0.ssm_f_a
    blk.0.ssm_f_b blk.0.ssm_g_a blk.0.ssm_g_b blk.0.ssm_beta blk.0.attn_kv_a_mqa blk.0.attn_k_b
    blk.0.attn_v_b blk.0.attn_q_a blk.0.attn_q_b blk.0.nextn.eh_proj blk.0.attn_k_conv
    blk.0.attn_q_clip blk.0.attn_res_query blk.0.attn_rel_bias blk.0.loop_gate blk.0.attn_gate
    blk.0.attn_ve_gate blk.0.mudd_up depth_mem_k cont_out blk.0.cont_out stream_embd
    blk.0.attn_pass_lora_a blk.0.ffn_exp_embd blk.0.ffn_latent_up decision.out
    blk.0.ffn_router_down blk.0.cca_conv_grp""".split()  # noqa: SIM905
    arrays |= {f"{name}.weight": np.ones((2, 256), np.float32) for name in names}
    arrays["blk.0.wide.bias"] = np.ones((2, 256), np.float32)
    arrays["blk.0.one_row.weight"] = np.ones((1, 256), np.float32)


def make_hybrid(arrays):
    """As in Qwen3.5, LFM2 and Nemotron-H, most layers have a mixer in place of attention."""
    mixers = (
        "attn_qkv_gate ssm_beta_alpha ssm_out",
        "shortconv.in_proj shortconv.out_proj",
        "ssm_in",
    )
    for name in list(arrays):
        layer = int(name.split(".")[1]) if name.startswith("blk.") else 3
        if ".attn_" in name and "norm" not in name and layer % 4 != 3:
            array = arrays.pop(name)
            arrays |= {f"blk.{layer}.{part}.weight": array for part in mixers[layer % 4].split()}
        elif "ffn_gate_exps" in name:
            arrays[name.replace("gate", "gate_up")] = arrays.pop(name)
            arrays[name.replace("gate_exps", "down_shexp")] = arrays[name.replace("gate", "up")][0]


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
    "hybrid": {"layers": 25, "experts": 16, "kv_heads": 1, "edit": make_hybrid},
    "rows of 96 and 160": {"layers": 17, "width": 96, "hidden": 160, "kv_heads": 1},
}


def planned_types(bitlathe, model, preset, *options):
    output = model.with_name("out.gguf")
    report = bitlathe("quantize", model, "-o", output, "--scheme", preset, "--dry-run", *options)
    return {tensor["name"]: tensor["type"].removeprefix("gguf_") for tensor in report["tensors"]}


@pytest.mark.parametrize("kind", KINDS)
def test_types_are_those_of_llama_quantize(bitlathe, tmp_path, kind):
    def edit(arrays):
        shrink(arrays)
        KINDS[kind].get("edit", lambda _: None)(arrays)

    model = write_llama_gguf(tmp_path / "m.gguf", **{"hidden": 256} | KINDS[kind] | {"edit": edit})
    imatrix = ("--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model)))
    needy = ["q2_k_s", "iq3_xxs", "iq3_xs", *(it for it in PRESETS if it[:3] in ("iq1", "iq2"))]
    runs = [(preset,) for preset in PRESETS if preset not in needy]
    runs += [(preset, *imatrix) for preset in (*needy, "q4_0", "q5_0", "iq4_nl", "iq4_xs")]
    if "width" in KINDS[kind]:
        # llama-quantize has no fallback for it.
        runs.remove(("q1_0",))
    for run in runs:
        assert planned_types(bitlathe, model, *run) == llama_cpp.planned_types(model, *run), run


# Enough for llama.cpp to accept each architecture that has rules of its own.
COUNTS = """attention.key_length_mla attention.value_length_mla attention.q_lora_rank
attention.kv_lora_rank attention.indexer.head_count attention.indexer.key_length
attention.indexer.top_k attention.indexer.kpool attention.pass_lora_rank attention.relative_length
attention.relative_extent attention.log_scale_floor attention.sliding_window attn_res.block_size
expert_feed_forward_length expert_shared_count expert_shared_feed_forward_length expert_gating_func
hyper_connection.sinkhorn_iterations kda.head_dim metis.pass_count metis.memory_length
metis.route_length moe_latent_size router_hidden_size shortconv.l_cache ssm.conv_kernel
ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count vocab_size vocab_size_unpadded"""
REALS = """activation.situ_beta activation.situ_linear_beta attention.qk_clip attention.scale
attention.relative_clip attention.log_scale_alpha expert_weights_scale final_logit_softcapping
hyper_connection.epsilon logit_scale metis.continuation_logit_limit post_norm_epsilon
rope.freq_base_swa ssm.norm_epsilon"""
SETTINGS = dict.fromkeys(COUNTS.split(), 2) | dict.fromkeys(REALS.split(), 1.0)
SETTINGS |= {"hyper_connection.count": 4, "expert_used_count": 1, "expert_weights_norm": True}
SETTINGS["attention.sliding_window_pattern"] = [True, False]
PARTICULAR = "glm5-next inkling2 kimi-k31 limite metis16 muse-spark vllm-decision2 xing4_0 zaya1"


@pytest.mark.parametrize("architecture", PARTICULAR.split())
def test_an_architectures_own_rules_are_followed(bitlathe, tmp_path, architecture):
    def edit(arrays):
        shrink(arrays)
        add_oddities(arrays)

    options = {"architecture": architecture, "experts": 4, "settings": SETTINGS, "edit": edit}
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=256, **options)
    for preset in ("q2_k", "q4_k_m", "bf16"):
        assert planned_types(bitlathe, model, preset) == llama_cpp.planned_types(model, preset)


def test_an_unknown_architecture_keeps_what_may_have_to_be_floats(bitlathe, tmp_path):
    kept = [f"blk.0.{name}.weight" for name in ("new_conv", "hc_mix", "indexer.up", "ffn_router")]

    def edit(arrays):
        arrays |= {name: np.ones((2, 256), np.float32) for name in kept}

    model = write_llama_gguf(tmp_path / "m.gguf", architecture="novelty", dtype="f32", edit=edit)
    report = bitlathe("quantize", model, "-o", tmp_path / "out.gguf")
    assert ['"novelty"' in warning for warning in report["warnings"]] == [True]
    matrices = [tensor for tensor in report["tensors"] if len(tensor["shape"]) > 1]
    assert [tensor["name"] for tensor in matrices if tensor["type"] == "f32"] == kept


@pytest.mark.parametrize("preset", ["q4_k_m", "f16"])
def test_f32_that_fits_no_block_and_is_no_projection_stays(bitlathe, tmp_path, preset):
    def edit(arrays):
        arrays["blk.0.mixer.weight"] = np.ones((256, 4), np.float32)

    model = write_llama_gguf(tmp_path / "m.gguf", dtype="f32", edit=edit)
    report = bitlathe("quantize", model, "-o", tmp_path / "out.gguf", "--scheme", preset)
    assert (report["tensors"][-1]["type"], report["warnings"]) == ("f32", [])


@pytest.mark.parametrize("preset", [*PRESETS[: PRESETS.index("iq1_s")], "Q3_K", "q4_k", "q5_K"])
def test_file_type_is_that_of_llama_quantize(bitlathe, tmp_path, preset):
    """test_low_bits.py has the other presets, for which this program is too slow or too old."""
    model = write_llama_gguf(tmp_path / "m.gguf", layers=1, edit=shrink)
    imatrix = ("--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model)))
    bitlathe("quantize", model, "-o", tmp_path / "ours.gguf", "--scheme", preset, *imatrix)
    llama_cpp.run("llama-quantize", *imatrix, model, tmp_path / "stock.gguf", preset)
    ours, stock = (llama_cpp.metadata(tmp_path / name) for name in ("ours.gguf", "stock.gguf"))
    assert ours.pop("quantize.imatrix.file") == "i.gguf"
    assert ours.pop("quantize.imatrix.dataset") == "sample.txt"
    assert ours == {key: stock[key] for key in stock if not key.endswith((".file", ".dataset"))}


def test_projections_that_fit_no_block_become_f16(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=100, dtype="f32")
    for preset in ("q4_k_m", "q4_0", "q8_0", "iq4_xs"):
        assert planned_types(bitlathe, model, preset)["blk.0.ffn_down.weight"] == "f16"
