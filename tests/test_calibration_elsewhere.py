"""Calibration on another device, and on a cluster, gives what it gives here."""

import os
import subprocess
import sys

import bitlathe as package
import llama_cpp
import pytest
from conftest import BUILD
from generated import add_huge_channels, correlate, shuffled_text, write_llama_gguf

ROOT = BUILD.parent.parent


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return shuffled_text(tmp_path_factory.mktemp("elsewhere") / "text.txt")


@pytest.fixture(scope="module")
def device():
    with llama_cpp.remote_device() as name:
        yield name


@pytest.mark.parametrize(
    ("experts", "goal"), [(0, ("--scheme", "q3_k_m")), (0, ("--size", "4bpw")), (4, ())]
)
def test_a_device_loses_as_little_as_the_cpu(bitlathe, device, text, tmp_path, experts, goal):
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=256, experts=experts, edit=correlate)
    flags = ("--calibration", text, "--tokens", 1024, *goal, "--device")
    here, there = (
        bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags, name)["kl_divergence"]
        for name in ("cpu", device)
    )
    assert there == pytest.approx(here, rel=0.2)
    compared = [
        bitlathe(
            "compare", model, tmp_path / "q.gguf", "--data", text, *flags[2:4], "--device", name
        )
        for name in ("cpu", device)
    ]
    assert compared[1]["kl_divergence"] == pytest.approx(compared[0]["kl_divergence"], rel=0.02)


def test_a_device_sums_the_bands_of_a_wide_input(bitlathe, device, text, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=4352, layers=1, edit=correlate)
    command = ("quantize", model, "-o", tmp_path / "q.gguf", "--calibration", text, "--tokens", 512)
    here, there = (bitlathe(*command, "--device", name) for name in ("cpu", device))
    assert there["kl_divergence"] == pytest.approx(here["kl_divergence"], rel=0.2)
    assert "inputs of 2304 columns" in " ".join(here["warnings"])


def test_a_device_writes_text(bitlathe, device, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64, edit=correlate)
    flags = ("--scheme", "q4_0", "--calibration", "auto", "--tokens", 512, "--device")
    here, there = (
        bitlathe.run("quantize", model, "-o", tmp_path / "q.gguf", *flags, name)
        for name in ("cpu", device)
    )
    assert (here.returncode, there.returncode) == (0, 0), there.stderr
    assert "runs on RPC" in there.stderr and "runs on" not in here.stderr


def test_a_device_that_is_not_there_is_named_with_those_that_are(bitlathe, text, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    command = ("quantize", model, "-o", tmp_path / "q.gguf", "--calibration", text, "--device")
    message = bitlathe.fails(*command, "abacus0", status=2)
    assert '"abacus0"' in message and "CPU" in message
    with llama_cpp.remote_device() as stopped:
        pass
    assert "no device answers" in bitlathe.fails(*command, stopped)
    assert list(tmp_path.iterdir()) == [model]


def test_two_ray_workers_of_which_one_is_killed_give_the_same_file(bitlathe, text, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=1024, layers=12)
    bitlathe(
        "quantize", model, "-o", tmp_path / "here.gguf", "--calibration", text, "--tokens", 2048
    )
    command = [sys.executable, ROOT / "tests/ray_cluster.py", "m.gguf", "there.gguf", text, "2048"]
    environment = os.environ | {"PYTHONPATH": f"{BUILD / 'python'}:{ROOT / 'examples'}"}
    printed = subprocess.check_output(
        [*command, "--kill"], cwd=tmp_path, env=environment, text=True, timeout=300
    )
    assert "both workers had parts, and one was killed" in printed
    assert (tmp_path / "there.gguf").read_bytes() == (tmp_path / "here.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["here.gguf", "m.gguf", "there.gguf"]


def cluster_options(model, text, output, run, smooth=False):
    options = package._core.QuantizeFileOptions()
    options.input, options.output = str(model), output
    options.calibration, options.tokens, options.smooth = str(text), 1024, smooth
    if run:
        options.cluster = package._core.Cluster(2, run)
    return options


@pytest.mark.parametrize("chosen", [slice(None), slice(1, None), slice(0)])
def test_parts_may_be_repeated_or_lost(bitlathe, text, tmp_path, chosen):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64, layers=5)
    output, context, saved = tmp_path / "parts.gguf", package._core.Context(1, 0), []

    def run(parts):
        for part in 2 * parts[chosen][::-1]:
            package._core.quantize_part(cluster_options(model, text, output, None), part, context)
        saved.append(len(list(tmp_path.glob(".*/*.note"))))

    package._core.quantize_file(cluster_options(model, text, output, run), context)
    bitlathe("quantize", model, "-o", tmp_path / "q.gguf", "--calibration", text, "--tokens", 1024)
    assert output.read_bytes() == (tmp_path / "q.gguf").read_bytes()
    assert (saved[-1] == 5 * 7 + 1) == (chosen == slice(None))


def test_workers_smooth_as_the_run_does(bitlathe, text, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64, edit=add_huge_channels)
    output, context = tmp_path / "parts.gguf", package._core.Context(1, 0)

    def run(parts):
        for part in parts:
            options = cluster_options(model, text, output, None, smooth=True)
            package._core.quantize_part(options, part, context)

    package._core.quantize_file(cluster_options(model, text, output, run, smooth=True), context)
    flags = ("--calibration", text, "--tokens", 1024, "--smooth")
    assert bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)["smoothed_channels"] > 0
    assert output.read_bytes() == (tmp_path / "q.gguf").read_bytes()


def test_a_worker_with_other_files_is_refused(text, tmp_path):
    model, other = (
        write_llama_gguf(tmp_path / f"{seed}.gguf", width=64, hidden=64, seed=seed)
        for seed in (0, 1)
    )
    output, context = tmp_path / "q.gguf", package._core.Context(1, 0)
    for seen, words in [
        (cluster_options(other, text, output, None), "another model"),
        (cluster_options(model, text, tmp_path / "elsewhere.gguf", None), "all machines share"),
    ]:

        def run(parts, seen=seen):
            package._core.quantize_part(seen, parts[0], context)

        with pytest.raises(package.Error, match=words):
            package._core.quantize_file(cluster_options(model, text, output, run), context)
    assert not output.exists()
