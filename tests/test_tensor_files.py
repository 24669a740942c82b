"""quantize, dequantize, inspect, compare and calibrate on files of tensors."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from generated import write_checkpoint, write_llama_gguf
from safetensors.numpy import load_file, save_file
from tensor_format import read_arrays, read_quantized

FIXTURES = Path(__file__).parent / "fixtures"


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_t(6, shape).astype(np.float32)


def rows_by_name(report, table="tensors"):
    return {row["name"]: row for row in report[table]}


@pytest.fixture
def model(tmp_path):
    arrays = {
        "weight": weights(6, 100),
        "conv": weights(4, 5, 3, 3).astype(np.float16),
        "bias": weights(6).astype(ml_dtypes.bfloat16),
        "ids": np.arange(6).reshape(2, 3) + 2**60,
        "mask": np.eye(3, dtype=bool),
        "nothing": weights(0, 4),
    }
    save_file(arrays, tmp_path / "model.safetensors", {"format": "pt", "licence": '"quoted" é'})
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("ending", [".safetensors", ".npz"])
def test_every_scheme_round_trips_and_reports_what_it_lost(bitlathe, model, tmp_path, ending):
    original = read_arrays(model)[0]["weight"]
    packed, restored = tmp_path / f"q{ending}", tmp_path / "r.npz"
    listed = [row["name"] for row in bitlathe("schemes")["tensor_schemes"]]
    assert {"int8", "uint8", "int4", "uint4", "fp8_e4m3", "mxfp4", "nvfp4", "nf4"} <= set(listed)
    for scheme in [*listed, "int3,offset,group:7:0", "int8,affine,row", "f16", "bf16"]:
        report = bitlathe("quantize", model, "-o", packed, "--scheme", scheme.upper())
        bitlathe("dequantize", packed, "-o", restored)
        values = read_arrays(restored)[0]["weight"]
        assert values.dtype == np.float32
        assert report["output_bytes"] == packed.stat().st_size
        if scheme not in ("nf4", "f16", "bf16"):
            np.testing.assert_array_equal(read_quantized(packed, "weight").values(), values)
        error = original.astype(float) - values
        expected = {
            "l1_loss": np.abs(error).sum(),
            "rmse": np.sqrt(np.mean(error**2)),
            "snr_db": 10 * np.log10(np.sum(original**2) / np.sum(error**2)),
            "max_error": np.abs(error).max(),
            "cosine": np.sum(original * values) / np.linalg.norm(original) / np.linalg.norm(values),
        }
        assert expected["snr_db"] > 1, scheme
        for measured in (report, bitlathe("compare", model, packed)):
            row = rows_by_name(measured)["weight"]
            assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
            assert (row["share_clipped"] > 0) == (scheme == "mxfp4")


def test_what_is_left_alone_passes_through(bitlathe, model, tmp_path):
    packed, restored = tmp_path / "q.safetensors", tmp_path / "r.safetensors"
    plan = bitlathe("quantize", model, "-o", packed, "--override", "conv=keep", "--dry-run")
    assert not packed.exists()
    bitlathe("quantize", model, "-o", packed, "--override", "conv=keep")
    assert plan["output_bytes"] == packed.stat().st_size
    bitlathe("dequantize", packed, "-o", restored)
    before, metadata = read_arrays(model)
    for path in (packed, restored):
        after, kept = read_arrays(path)
        assert metadata.items() <= kept.items()
        for name in before.keys() - {"weight"}:
            assert (after[name].dtype, after[name].shape) == (
                before[name].dtype,
                before[name].shape,
            )
            assert after[name].tobytes() == before[name].tobytes()
    assert read_arrays(restored)[1] == metadata
    assert bitlathe("compare", model, packed)["identical"] == 5


def test_granularity_and_overrides(bitlathe, model, tmp_path):
    def chosen(*options):
        bitlathe("quantize", model, "-o", tmp_path / "q.npz", *options)
        rows = rows_by_name(bitlathe("inspect", tmp_path / "q.npz"))
        return [
            f"{rows[n]['type']} {rows[n].get('granularity')}" for n in ("weight", "conv", "bias")
        ]

    assert chosen() == ["int8 channel", "int8 channel", "f32 None"]
    assert chosen("--scheme", "int4")[:2] == ["int4 group:64", "int4 channel"]
    assert chosen("--scheme", "q4_k")[:2] == ["f16 None", "f16 None"]
    options = ["--granularity", "group:8", "--override", "bias=uint8,channel"]
    assert chosen(*options, "--override", "conv=int2") == [
        "int8 group:8",
        "int2 group:8",
        "uint8 tensor",
    ]


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [
        ((700, 401), "uint4,tensor"),
        ((700, 401), "int8,channel:1"),
        ((700, 401), "int5,group:9:0"),
        ((90, 33, 91), "int8,channel"),
        ((2, 300001), "uint3,group:32"),
        ((2, 300001), "int4,offset,group:1000"),
        ((2, 300001), "nvfp4"),
    ],
)
def test_tensors_of_many_chunks(bitlathe, tmp_path, shape, scheme):
    x = weights(*shape)
    np.save(tmp_path / "x.npy", x)
    outputs = [tmp_path / "1.safetensors", tmp_path / "2.safetensors"]
    for threads, output in enumerate(outputs, 1):
        bitlathe(
            "quantize", tmp_path / "x.npy", "-o", output, "--scheme", scheme, "--threads", threads
        )
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    found = read_quantized(outputs[0], "arr_0")
    bitlathe("dequantize", outputs[0], "-o", tmp_path / "r.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "r.npy"), found.values())
    assert np.all(np.abs(found.values() - x) <= found.scale * (1 if scheme == "nvfp4" else 0.5001))


def test_shards_and_names_that_collide(bitlathe, tmp_path):
    shards = {"a.safetensors": {"w": weights(4, 8)}, "b.safetensors": {"w.scale": weights(4, 1)}}
    for name, arrays in shards.items():
        save_file(arrays, tmp_path / name)
    index = {"weight_map": {tensor: name for name in shards for tensor in shards[name]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert bitlathe("inspect", tmp_path)["weights"] == 36
    bitlathe("quantize", tmp_path, "-o", tmp_path / "q.npz")
    report = bitlathe("compare", tmp_path / "model.safetensors.index.json", tmp_path / "q.npz")
    assert (report["compared"], report["warnings"]) == (2, [])
    assert report["snr_db"] > 40
    assert "also an input" in bitlathe.fails(
        "quantize", tmp_path, "-o", tmp_path / "a.safetensors", status=2
    )


def test_quantizing_again_decodes_first_and_warns(bitlathe, model, tmp_path):
    first, second = tmp_path / "1.safetensors", tmp_path / "2.safetensors"
    bitlathe("quantize", model, "-o", first, "--scheme", "fp8_e4m3")
    report = bitlathe("quantize", first, "-o", second)
    assert "already quantized" in report["warnings"][0]
    assert rows_by_name(report)["weight"]["source_type"] == "fp8_e4m3"
    assert bitlathe("compare", model, second)["snr_db"] > 25


def test_gguf_dequantizes_and_compares(bitlathe, tmp_path):
    source, packed = tmp_path / "f.gguf", tmp_path / "q.gguf"
    write_llama_gguf(source)
    report = bitlathe("quantize", source, "-o", packed)
    assert bitlathe("compare", source, packed)["rmse"] == pytest.approx(report["rmse"])
    bitlathe("dequantize", packed, "-o", tmp_path / "r.safetensors")
    bitlathe("dequantize", packed, "-o", tmp_path / "r.gguf")
    restored = load_file(tmp_path / "r.safetensors")
    again = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "r.gguf").tensors}
    for tensor in gguf.GGUFReader(packed).tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(restored[tensor.name], expected)
        np.testing.assert_array_equal(again[tensor.name], expected)

    bitlathe("quantize", source, "-o", tmp_path / "blocks.safetensors", "--scheme", "q8_0")
    assert 40 < bitlathe("compare", source, tmp_path / "blocks.safetensors")["snr_db"] < 50


def test_a_checkpoint_compares_with_its_gguf(bitlathe, tmp_path):
    write_checkpoint(tmp_path / "checkpoint")
    report = bitlathe("quantize", tmp_path / "checkpoint", "-o", tmp_path / "q.gguf")
    compared = bitlathe("compare", tmp_path / "checkpoint", tmp_path / "q.gguf")
    assert compared["rmse"] == pytest.approx(report["rmse"])


def test_compare_says_what_does_not_match(bitlathe, tmp_path):
    def compare(run, **arrays):
        np.savez(tmp_path / "b.npz", **arrays)
        return run("compare", tmp_path / "a.npz", tmp_path / "b.npz")

    np.savez(tmp_path / "a.npz", x=np.ones(3), y=np.ones(3))
    report = compare(bitlathe, x=[1, np.nan, 1], z=np.ones(3))
    assert [tuple(row.values()) for row in report["unmatched"]] == [
        ("y", "original"),
        ("z", "quantized"),
    ]
    assert "NaN" in report["warnings"][0]
    assert "no tensor name in common" in compare(bitlathe.fails, z=np.ones(3))
    assert "[3] in one file and [4]" in compare(bitlathe.fails, x=np.ones(4))


def test_calibrate_prints_saves_and_merges(bitlathe, tmp_path):
    batches = [weights(50, 3000, seed=seed) * 10**seed for seed in range(3)]
    paths = [tmp_path / f"{seed}.npz" for seed in range(3)]
    for path, batch in zip(paths, batches, strict=True):
        np.savez(path, hidden=batch, ids=np.arange(5))
    report = bitlathe("calibrate", *paths, "--scheme", "uint8", "--bins", 512)
    x = np.array(batches, float)
    (row,) = report["tensors"]
    expected = {
        "count": x.size,
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std_dev": x.std(),
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    ranges = {row["method"]: row for row in report["ranges"]}
    assert list(ranges) == ["minmax", "percentile:99.99", "stddev:3", "entropy", "mse"]
    assert ranges["minmax"]["scale"] == pytest.approx(np.ptp(x) / 255)
    assert abs(ranges["percentile:99.99"]["max"] - np.percentile(x, 99.99)) < np.ptp(x) / 512

    saved = tmp_path / "statistics.safetensors"
    bitlathe("calibrate", *paths[:2], "--bins", 512, "-o", saved)
    assert load_file(saved)["hidden"].sum() == 2 * batches[0].size
    assert bitlathe("calibrate", paths[2], saved, "--scheme", "uint8")["ranges"] == report["ranges"]
    assert "has 512 bins, not 9" in bitlathe.fails("calibrate", saved, "--bins", 9)


def test_calibrate_skips_what_is_not_finite_only_if_asked(bitlathe, tmp_path):
    np.save(tmp_path / "x.npy", [[1, np.nan], [3, -np.inf]])
    message = bitlathe.fails("calibrate", tmp_path / "x.npy")
    assert "[0, 1]" in message
    assert "--skip-non-finite" in message
    (row,) = bitlathe("calibrate", tmp_path / "x.npy", "--skip-non-finite")["tensors"]
    assert (row["count"], row["skipped"], row["mean"]) == (2, 2, 2)
    np.save(tmp_path / "x.npy", [np.nan])
    assert "no finite value" in bitlathe.fails("calibrate", tmp_path / "x.npy", "--skip-non-finite")


def test_files_of_version_1_still_read(bitlathe, tmp_path):
    """Each tensor is named for its scheme, and was made from this matrix."""
    matrix = np.sin(np.arange(128.0)).reshape(2, 64) * [[1], [8]]
    l1_losses = {
        "int8,channel": 1.1203288,
        "uint8,tensor": 2.3032575,
        "int3,affine,group:24": 44.964341,
        "uint4,offset,group:32": 17.313127,
        "int6,row": 4.7223911,
        "fp8_e4m3,channel:1": 0.84348225,
        "mxfp4": 56.998045,
        "nvfp4": 28.410841,
        "nf4": 25.095734,
        "q4_0": 17.943957,
        "bf16": 0.44668962,
    }
    for fixture in ("tensors-v1.safetensors", "tensors-v1.npz"):
        bitlathe("dequantize", FIXTURES / fixture, "-o", tmp_path / "r.npz")
        restored = read_arrays(tmp_path / "r.npz")[0]
        errors = {name: np.abs(values - matrix).sum() for name, values in restored.items()}
        assert errors == pytest.approx(l1_losses, rel=1e-6)
    report = bitlathe("calibrate", FIXTURES / "statistics-v1.safetensors")
    (row,) = report["tensors"]
    expected = {"count": 128, "max": matrix.max(), "mean": matrix.mean(), "std_dev": matrix.std()}
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert abs(row["median"] - np.median(matrix)) < np.ptp(matrix) / 16
