"""The types of two bits and below, and weights that were trained on a type's levels."""

import llama_cpp
import numpy as np
import pytest
from generated import correlate, importance_for, shuffled_text, write_imatrix, write_llama_gguf

PRESETS = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq2_m tq1_0 tq2_0 mxfp4_moe q1_0 q2_0"
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The levels, and how many weights share a step.
GRIDS = {
    "int4": (np.arange(-8, 8), 32),
    "fp4": (np.r_[FP4, -FP4], 32),
    "ternary": ([-1, 0, 1], 256),
    "ternary groups": ([-1, 0, 1], 128),
    "binary": ([-1, 1], 128),
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return shuffled_text(tmp_path_factory.mktemp("low") / "text.txt")


def file_type_of(model):
    """The gguf package cannot open a file that has q2_0."""
    return model.read_bytes().partition(b"general.file_type")[2][:8]


@pytest.mark.parametrize("preset", PRESETS.split())
def test_llama_cpp_runs_it_and_calibration_loses_less_than_stock(bitlathe, text, tmp_path, preset):
    sizes = {"hidden": 256, "layers": 1, "experts": 4 * (preset == "mxfp4_moe")}
    model = write_llama_gguf(tmp_path / "m.gguf", **sizes, edit=correlate)
    imatrix, ours, stock = (tmp_path / f"{name}.gguf" for name in ("imatrix", "ours", "stock"))
    bitlathe("calibrate", model, "--data", text, "--tokens=2048", "-o", imatrix)
    llama_cpp.quantize(model, stock, preset, imatrix)
    bitlathe(
        "quantize", model, "-o", ours, "--scheme", preset, "--calibration", text, "--tokens=2048"
    )

    unseen = shuffled_text(tmp_path / "unseen.txt", seed=1).read_text()
    original, *others = (llama_cpp.predictions(it, unseen, 2, 128) for it in (model, ours, stock))
    own, theirs = (llama_cpp.divergences(original, other).mean() for other in others)
    assert 0 < own < theirs
    assert file_type_of(ours) == file_type_of(stock) != b""


@pytest.mark.parametrize(("size", "needs_it"), [("2.6bpw", True), ("7bpw", False)])
def test_a_size_takes_the_newest_type_only_where_it_pays(bitlathe, text, tmp_path, size, needs_it):
    model = write_llama_gguf(tmp_path / "m.gguf", width=192, hidden=192, heads=3, kv_heads=3)
    flags = ["--size", size, "--calibration", text, "--tokens=1024"]
    report = bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)
    assert ("q2_0" in [it["type"] for it in report["types"]]) == needs_it
    assert any("a recent llama.cpp" in warning for warning in report["warnings"]) == needs_it
    assert np.isfinite(llama_cpp.logits(tmp_path / "q.gguf", [1, 2, 3])).all()


def write_trained(path, grid, dtype="f32"):
    """The layers' matrices lie on the grid. Few levels occur in some blocks, and none in others."""
    levels, group = GRIDS[grid]
    random = np.random.default_rng(2)

    def edit(arrays):
        for name, array in arrays.items():
            if name.startswith("blk.") and array.ndim > 1:
                codes = np.float32(random.choice(levels, (array.size // group, group)))
                codes[1::5] = np.where(abs(codes[1::5]) > 3, 1, codes[1::5])
                codes[::11] = 0
                steps = np.float16(random.uniform(0.003, 0.03, (len(codes), 1)))
                steps = 2 ** np.round(np.log2(steps)) if grid == "fp4" else steps
                arrays[name] = (codes * np.float32(steps)).reshape(array.shape)

    return write_llama_gguf(path, hidden=256, layers=1, dtype=dtype, edit=edit)


def layer_matrices(report):
    return [it for it in report["tensors"] if "blk." in it["name"] and len(it["shape"]) > 1]


@pytest.mark.parametrize(
    ("grid", "flags", "written"),
    [
        ("int4", "--scheme=q4_0", "q4_0"),
        ("int4", "--scheme=q4_k_m", "q4_0"),
        ("int4", "--scheme=q8_0", "q8_0"),
        ("int4", "--scheme=q5_0 --calibration={} --tokens=512", "q5_0"),
        ("int4", "--size=7bpw --calibration={} --tokens=512", "q4_0"),
        ("fp4", "--scheme=q4_k_s", "gguf_mxfp4"),
        ("ternary", "--scheme=tq1_0", "tq1_0"),
        ("ternary", "--scheme=tq2_0", "tq2_0"),
        ("ternary groups", "--scheme=q2_k", "q2_0"),
        ("binary", "--scheme=q1_0", "q1_0"),
    ],
)
def test_trained_levels_are_kept_exactly(bitlathe, text, tmp_path, grid, flags, written):
    model, output = write_trained(tmp_path / "m.gguf", grid), tmp_path / "q.gguf"
    report = bitlathe("quantize", model, "-o", output, *flags.format(text).split())
    assert {(it["type"], it["max_error"]) for it in layer_matrices(report)} == {(written, 0)}
    assert {it["max_error"] for it in layer_matrices(bitlathe("compare", model, output))} == {0}


def test_levels_that_bf16_has_rounded_are_found(bitlathe, tmp_path):
    write_trained(tmp_path / "exact.gguf", "int4")
    model = write_trained(tmp_path / "m.gguf", "int4", "bf16")
    bitlathe("quantize", model, "-o", tmp_path / "q.gguf")
    errors = [
        [
            it["relative_rmse"]
            for it in layer_matrices(bitlathe("compare", "exact.gguf", name, cwd=tmp_path))
        ]
        for name in ("q.gguf", "m.gguf")
    ]
    assert max(errors[0]) < min(errors[1])


def test_types_that_were_asked_for_by_name_stay(bitlathe, tmp_path):
    model, output = write_trained(tmp_path / "m.gguf", "int4"), tmp_path / "q.gguf"
    report = bitlathe("quantize", model, "-o", output, "--scheme=q3_k_s", "--override=ffn=q6_k")
    assert {it["type"] for it in layer_matrices(report)} == {"q3_k", "q6_k"}
    report = bitlathe("llama-quantize", "--pure", model, output, "Q4_K")
    assert {it["type"] for it in layer_matrices(report)} == {"q4_k"}


def test_smoothing_them_gets_a_warning(bitlathe, tmp_path):
    model = write_trained(tmp_path / "m.gguf", "int4")
    imatrix = write_imatrix(tmp_path / "i.gguf", importance_for(model))
    report = bitlathe(
        "quantize", model, "-o", tmp_path / "q.gguf", "--imatrix", imatrix, "--smooth"
    )
    assert ["trained on levels" in warning for warning in report["warnings"]] == [True]
