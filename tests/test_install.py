"""The installed package, used from a project outside the tree: the examples and the docs' code."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import BUILD
from generated import write_llama_gguf
from safetensors.numpy import save_file

ROOT = BUILD.parent.parent
RUNS_A_MODEL = """#include <bitlathe/commands.h>
int main() {
  bitlathe::QuantizeFileOptions options;
  options.input = "m.gguf";
  options.output = "q.gguf";
  options.calibration = "auto";
  options.tokens = 512;
  bitlathe::quantize_file(options);
}
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def docs_program(headers):
    """Each block of C++ in a scope of its own, and what its `// prints` comments promise."""
    snippets = blocks("library.md", "cpp") + blocks("arithmetic.md", "cpp")
    lines = [f"#include <bitlathe/{header.name}>" for header in headers]
    lines += ["#include <iostream>", "using namespace bitlathe;", "int main() {"]
    lines += [f"{{\n{snippet}}}" for snippet in snippets]
    return "\n".join([*lines, "}"]), re.findall(r"// prints (.*)", "".join(snippets))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    installed = tmp_path_factory.mktemp("install") / "first"
    run("cmake", "--install", BUILD, "--prefix", installed)
    return installed.rename(installed.with_name("moved since"))


def test_a_project_finds_the_package_and_runs_the_examples(prefix, tmp_path):
    project = shutil.copytree(ROOT / "examples", tmp_path / "project")
    program, promised = docs_program(sorted((prefix / "include" / "bitlathe").iterdir()))
    (project / "docs.cpp").write_text(program)
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    (project / "runs_a_model.cpp").write_text(RUNS_A_MODEL)
    build = tmp_path / "build"
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-GNinja", "-S", project, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", flags)
    run("cmake", "--build", build)
    printed = {
        source.stem: run(build / source.stem, cwd=tmp_path) for source in project.glob("*.cpp")
    }

    assert (tmp_path / "q.gguf").stat().st_size < model.stat().st_size
    assert printed["docs"].splitlines() == promised
    decibels = dict(re.findall(r"(\S+): (\S+) dB", printed["compare_schemes"]))
    assert float(decibels["int8,channel"]) > float(decibels["int8"]) > float(decibels["q4_k"]) > 20
    assert "num_samples: 409600" in printed["calibrate_activations"]
    assert printed["save_and_load"].splitlines() == [
        "[7, 3, -1, -1, 7, 2] int4,channel",
        "[7.0, 3.0, -1.0, -2.0, 14.0, 4.0]",
    ]


def test_the_installed_command_runs_the_docs_commands(prefix, tmp_path):
    random = np.random.default_rng(0)
    names = ("embed.weight", "mlp.weight", "lm_head.weight")
    save_file(
        {name: random.normal(size=(8, 64)).astype("f4") for name in names},
        tmp_path / "model.safetensors",
    )
    for batch in range(3):
        np.savez(tmp_path / f"batch-{batch}.npz", hidden=random.normal(size=(4, 64)))
    script = "".join(blocks("tensor-files.md", "sh"))
    printed = run(
        "bash", "-ec", script, cwd=tmp_path, env={"PATH": f"{prefix}/bin"}, executable="/bin/bash"
    )
    assert printed.count("Summary") == len(re.findall("^bitlathe", script, re.MULTILINE))


def test_the_installed_command_finds_llama_cpp(prefix, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", width=64, hidden=64)
    flags = ("--calibration", "auto", "--tokens", "512", "--json")
    printed = run(
        prefix / "bin/bitlathe", "quantize", model, "-o", tmp_path / "q.gguf", *flags, env={}
    )
    assert json.loads(printed)["calibration_tokens"] == 512
