"""A wheel built by pip, in a clean virtual environment.

To be quick, this one takes its libraries from ./dev's environment. distribution.py runs the same
tests on the wheels that are published.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_models
import pytest
from clean_install import CleanCommand, CleanInstall
from conftest import BUILD
from generated import correlate, shuffled_text, write_llama_gguf

ROOT = BUILD.parent.parent
# It installs its dependencies from the package index, and its main job is on a real model.
pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    launcher = f"{sys.executable};-S;{ROOT / 'tests/reuse_objects.py'}"
    defines = (f"CMAKE_CXX_COMPILER_LAUNCHER={launcher}", "BITLATHE_CONDA_TOOLCHAIN=OFF")
    pip = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", "--no-build-isolation"]
    settings = [f"-Ccmake.define.{define}" for define in defines]
    subprocess.run([*pip, ROOT, "-w", folder, *settings], check=True)
    (wheel,) = folder.glob("*.whl")
    return CleanInstall(folder / "env", wheel)


def test_it_needs_no_library_but_the_c_runtime(installed):
    package = installed.package
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    listing = CleanCommand("/usr/bin/ldd").run(package / "bitlathe", *package.glob("*.so*")).stdout
    found = {line.split()[2] for line in listing.splitlines() if "=>" in line}
    outside = {Path(path).name for path in found if not Path(path).is_relative_to(package)}
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libutil", "libgcc_s"}
    assert "libc.so.6" in outside and {name.split(".")[0] for name in outside} <= system


def test_the_command_starts_without_importing_the_package(installed):
    result = installed.bitlathe.run("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "bitlathe" in result.stdout and "signal" in result.stderr
    assert "numpy" not in result.stderr
    assert installed.interpreter.run("-m", "bitlathe", "--version").stdout == result.stdout


def test_the_libraries_come_with_their_licences(installed):
    folders = {path.name: path for path in (installed.package / "licenses").iterdir()}
    assert {"llama.cpp", "onnxruntime-cpp", "libopenblas", "libstdcxx", "nanobind"} <= set(folders)
    for folder in folders.values():
        assert any(path.is_file() and path.suffix != ".json" for path in folder.rglob("*")), folder


def test_the_command_and_the_module_do_the_main_job(installed, bitlathe, tmp_path):
    model = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    report = installed.bitlathe("quantize", model, "-o", "x.gguf", cwd=tmp_path)
    assert report["compression"] > 2
    assert bitlathe("inspect", tmp_path / "x.gguf")["weights"] == report["weights"]
    script = f"""
import numpy, bitlathe
print(bitlathe.quantize_file("{model}", "y.gguf", overrides=["n.*e=q8_0"], dry_run=True)["weights"])
print((numpy.ones(999) @ bitlathe.quantize(numpy.ones((999, 999)))).mean().round())
try:
    bitlathe.quantize(numpy.full(1 << 20, numpy.nan))
except bitlathe.Error as error:
    print(error.code)
"""
    expected = [str(report["weights"]), "999.0", "NonFinite"]
    assert installed.python(script, tmp_path).split() == expected


def test_it_fits_a_size_and_loses_as_little_as_the_checkout(installed, bitlathe, tmp_path):
    write_llama_gguf(tmp_path / "m.gguf", hidden=256, edit=correlate)
    shuffled_text(tmp_path / "text.txt")
    flags = ("-o", "q.gguf", "--size=4bpw", "--calibration=text.txt", "--tokens=1024")
    expected = bitlathe("quantize", "m.gguf", *flags, cwd=tmp_path)["kl_divergence"]
    call = "quantize_file('m.gguf', 'q.gguf', size='4bpw', calibration='text.txt', tokens=1024)"
    for report in (
        installed.bitlathe("quantize", "m.gguf", *flags, cwd=tmp_path),
        installed.evaluate(f"bitlathe.{call}", tmp_path),
    ):
        assert report["kl_divergence"] == pytest.approx(expected, rel=0.2)
        assert report["bits_per_weight"] <= 4


def test_it_quantizes_an_onnx_model(installed, tmp_path):
    source = onnx_models.residual_network(tmp_path / "m.onnx")
    np.savez(tmp_path / "samples.npz", image=onnx_models.images(32))
    call = "bitlathe.quantize_file('m.onnx', 'q.onnx', calibration='samples.npz')"
    assert installed.evaluate(call, tmp_path)["compression"] > 2
    fresh = {"image": onnx_models.images(5, seed=2)}
    assert onnx_models.error(source, tmp_path / "q.onnx", fresh) < 0.02


def test_what_is_missing_says_how_to_get_it(installed, tmp_path):
    assert "pip install" in installed.interpreter.run("-c", "import bitlathe.nn").stderr
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    without = shutil.ignore_patterns("libggml-cpu*")
    damaged = shutil.copytree(installed.package, tmp_path / "damaged", ignore=without)
    command = ("quantize", model, "-o", tmp_path / "q.gguf", "--calibration=auto")
    # The current folder is no place to take libraries from, though it has them.
    message = CleanCommand(damaged / "bitlathe").fails(*command, cwd=installed.package)
    assert "llama.cpp" in message and "pip install" in message
