"""A wheel built by pip, in a clean virtual environment that sees nothing of ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD

ROOT = BUILD.parent.parent
# It installs its dependencies from the package index, and its main job is on a real model.
pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs a program of that environment, which is not activated."""
    folder = tmp_path_factory.mktemp("wheel")
    launcher = f"{sys.executable};-S;{ROOT / 'tests/reuse_objects.py'}"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    settings = [f"-Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER={launcher}", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", ROOT, "--no-deps", "-w", folder, *settings], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    ours = ("PYTHONPATH", "CONDA_PREFIX", "LD_LIBRARY_PATH")
    clean = {name: value for name, value in os.environ.items() if name not in ours}
    clean["PATH"] = os.defpath
    target = ["--python", folder / "env/bin/python"]
    wheels = folder.glob("*.whl")
    subprocess.run([*pip, *target, "install", "--no-compile", *wheels], check=True, env=clean)

    def run(program, *arguments, status=0):
        command = [folder / "env/bin" / program, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=clean, cwd=folder)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    run.folder = folder
    return run


def test_it_needs_no_library_but_the_c_runtime(installed):
    (package,) = installed.folder.glob("env/lib/*/site-packages/bitlathe")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    for binary in (package / "bitlathe", *package.glob("_core*.so")):
        for line in installed("/usr/bin/ldd", binary).splitlines():
            if "=>" in line and not Path(line.split()[2]).is_relative_to(package):
                assert line.split()[2].startswith(("/lib", "/usr/lib")) and "stdc++" not in line


def test_the_command_and_the_module_do_the_main_job(installed, bitlathe):
    model = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    report = json.loads(installed("bitlathe", "quantize", model, "-o", "x.gguf", "--json"))
    assert report["compression"] > 2
    assert bitlathe("inspect", installed.folder / "x.gguf")["weights"] == report["weights"]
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
    assert installed("python", "-c", script).split() == expected


def test_what_is_left_out_says_how_to_get_it(installed):
    assert "pip install torch" in installed("python", "-c", "import bitlathe.nn", status=1)
    model = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    message = installed("bitlathe", "quantize", model, "-oz.gguf", "--calibration=auto", status=1)
    assert "llama.cpp" in message and "./dev" in message
