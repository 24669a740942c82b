"""The manual's examples for language models run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import Command
from generated import TEXT, write_checkpoint, write_llama_gguf

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, program):
    """The arguments of each line of the page's shell examples that calls `program`."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    lines = [line for line in "".join(blocks).splitlines() if line.startswith(f"{program} ")]
    assert lines
    return [shlex.split(line.removeprefix(program)) for line in lines]


@pytest.mark.parametrize(
    "page",
    [
        "command",
        "calibration",
        "compressed-tensors",
        "ladder",
        "llama-quantize",
        "report",
        "smoothing",
    ],
)
def test_examples_run(bitlathe, tmp_path, page):
    write_llama_gguf(tmp_path / "model.gguf", layers=1, hidden=256)
    if page == "compressed-tensors":
        write_checkpoint(tmp_path / "checkpoint")
    (tmp_path / "text.txt").write_text(TEXT * 20)
    (tmp_path / "other.txt").write_text(TEXT.upper() * 10)
    for arguments in examples(f"docs/{page}.md", "bitlathe"):
        result = bitlathe.run(*arguments, cwd=tmp_path)
        assert result.returncode == 0 and result.stdout, (arguments, result.stderr)


@pytest.fixture
def product(bitlathe):
    """The command, and a Python that has the package. distribution.py gives a wheel's instead."""
    python = Command()
    python.path = sys.executable
    return bitlathe, python


def run_python_examples(python, page, folder):
    """Gives what they print."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    result = python.run("-c", "\n".join(blocks), cwd=folder)
    assert blocks and result.returncode == 0, result.stderr
    return result.stdout


def test_the_examples_for_pytorch_run(product, tmp_path):
    run_python_examples(product[1], "docs/pytorch.md", tmp_path)


@pytest.mark.models
def test_the_guide_for_llama_cpp(product, tmp_path, monkeypatch):
    bitlathe, _ = product
    # Spinning threads would crawl beside the other tests.
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    shutil.copy(ROOT / "README.md", tmp_path / "text.txt")
    for arguments in examples("docs/guide-llama-cpp.md", "bitlathe"):
        report = bitlathe(*arguments, cwd=tmp_path)
    assert report["kl_divergence"] < 0.1
    (arguments,) = examples("docs/guide-llama-cpp.md", "llama-completion")
    command = ["llama-completion", *arguments]
    assert "Paris" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.models
def test_the_guide_for_vllm(product, tmp_path):
    bitlathe, python = product
    shutil.copy(ROOT / "README.md", tmp_path / "text.txt")
    (arguments,) = examples("docs/guide-vllm.md", "bitlathe")
    assert bitlathe(*arguments, cwd=tmp_path)["kl_divergence"] < 0.5
    assert "Paris" in run_python_examples(python, "docs/guide-vllm.md", tmp_path)


@pytest.mark.models
def test_the_guide_for_pytorch_and_onnx(product, tmp_path):
    run_python_examples(product[1], "docs/guide-pytorch-onnx.md", tmp_path)


@pytest.mark.models
def test_the_readmes_main_job_runs(bitlathe, tmp_path):
    report = bitlathe(*examples("README.md", "./dev run")[0], cwd=tmp_path)
    assert (tmp_path / "smollm2.gguf").stat().st_size == report["output_bytes"]


@pytest.mark.models
def test_the_readmes_model_fits_its_size(bitlathe, tmp_path):
    (arguments,) = examples("README.md", "bitlathe")
    # The default number of tokens would take a quarter of the tests' time.
    report = bitlathe(*arguments, "--tokens=512", "--context=64", cwd=tmp_path)
    assert 89e6 < (tmp_path / "smollm2.gguf").stat().st_size <= 90e6
    assert report["kl_divergence"] < 0.2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
