"""hf:// inputs, with a stand-in for the Hub's command that copies from a folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from generated import write_checkpoint, write_llama_gguf
from huggingface_hub.utils import parse_hf_uri
from onnx_models import residual_network

STAND_IN = """
import fnmatch, json, os, pathlib, shutil, sys, time
root = pathlib.Path(__file__).parent
with open(root / "calls", "a") as calls:
    print(json.dumps([os.getpid(), *sys.argv[1:]]), file=calls)
time.sleep(float(os.environ.get("DELAY", 0)))
if sys.argv[1:3] != ["download", "org/tiny"]:
    sys.exit("Error: Repository not found.")
patterns = [word.split("=", 1)[1] for word in sys.argv if word.startswith("--include=")]
snapshot = root / "the cache/models--org--tiny/snapshots/0123abc"
for file in (root / "remote").rglob("*.*"):
    name = file.relative_to(root / "remote")
    if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, snapshot / name)
print(os.environ.get("LABEL", "") + str(snapshot))
"""


class Hub:
    def __init__(self, root):
        self.root, self.remote, self.out = root, root / "remote", root / "out.gguf"
        self.env = os.environ | {"PATH": str(root)}
        self.remote.mkdir()
        (root / "hf").write_text(f"#!{sys.executable} -S{STAND_IN}")
        (root / "hf").chmod(0o755)

    def fetched(self):
        return {file.name for file in self.root.glob("the cache/**/*.*")}

    def calls(self):
        log = self.root / "calls"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("saved"), shard_size="200KB")


@pytest.mark.parametrize("label", ["", "path=", "✓ Downloaded\n  path: "])
def test_only_the_files_needed_are_fetched(bitlathe, hub, checkpoint, label):
    shutil.copytree(checkpoint, hub.remote, dirs_exist_ok=True)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx"):
        (hub.remote / name).write_text("other weights")
    address = "hf://org/tiny@refs%2Fpr%2F1"
    bitlathe("quantize", address, "-o", hub.out, env=hub.env | {"LABEL": label})
    assert hub.fetched() == {file.name for file in checkpoint.iterdir()}
    assert ["--revision=refs/pr/1" in call for call in hub.calls()] == [True, True]


def test_another_family_is_refused_before_its_weights_come(bitlathe, hub, checkpoint):
    shutil.copytree(checkpoint, hub.remote, dirs_exist_ok=True)
    (hub.remote / "config.json").write_text('{"model_type": "t5"}')
    message = bitlathe.fails("quantize", "hf://org/tiny", "-o", hub.out, env=hub.env)
    assert '"t5"' in message and "convert_hf_to_gguf.py" in message
    assert not [name for name in hub.fetched() if name.endswith(".safetensors")]


def test_a_gguf_file_brings_its_parts(bitlathe, hub):
    (hub.remote / "f16").mkdir()
    first = write_llama_gguf(hub.remote / "f16" / "m [1] $(x).gguf", tensors_per_part=8)
    write_llama_gguf(hub.remote / "other.gguf")
    bitlathe("quantize", f"hf://org/tiny/f16/{first.name}", "-o", hub.out, env=hub.env)
    assert hub.fetched() == {file.name for file in first.parent.iterdir()}


def test_an_onnx_file_brings_its_external_data(bitlathe, hub):
    external = {"save_as_external_data": True, "location": "m.onnx_data_1"}
    residual_network(hub.remote / "m.onnx", **external)
    residual_network(hub.remote / "other.onnx")
    bitlathe("quantize", "hf://org/tiny/m.onnx", "-o", hub.root / "out.onnx", env=hub.env)
    assert hub.fetched() == {"m.onnx", "m.onnx_data_1"}
    assert "has no file n.onnx" in bitlathe.fails("inspect", "hf://org/tiny/n.onnx", env=hub.env)


@pytest.mark.parametrize(
    "address",
    [
        "hf://models/org/tiny/f16/m 1.gguf",
        "hf://datasets/org/tiny@v1.0/f16/m 1.gguf",
        "hf://org/tiny@refs/pr/3/f16/m 1.gguf",
        "hf://org/tiny@refs/convert/gguf/f16/m 1.gguf",
        "hf://org/tiny@feature%2fx/f16/m 1.gguf",
        "https://huggingface.co/org/tiny/blob/main/f16/m%201.gguf",
        "https://hf.co/org/tiny/resolve/refs%2Fpr%2F3/f16/m%201.gguf?download=true",
        "huggingface.co/org/tiny/resolve/refs/pr/3/f16/m%201.gguf#top",
    ],
)
def test_an_address_is_read_as_by_the_hubs_client(bitlathe, hub, address):
    (hub.remote / "f16").mkdir()
    write_llama_gguf(hub.remote / "f16" / "m 1.gguf", layers=1)
    bitlathe("inspect", address, env=hub.env)
    uri = parse_hf_uri(address)
    expected = ["download", uri.id, *[f"--repo-type={uri.type}"] * (uri.type != "model")]
    expected += [f"--revision={uri.revision}"] * bool(uri.revision)
    assert [call[1:] for call in hub.calls()] == [
        [*expected, f"--include={uri.path_in_repo}", "--quiet"]
    ]


@pytest.mark.parametrize(("page", "folder"), [("", ""), ("/tree/main", ""), ("/tree/v2/a", "a")])
def test_a_page_of_the_site_is_its_checkpoint(bitlathe, hub, checkpoint, page, folder):
    shutil.copytree(checkpoint, hub.remote / folder, dirs_exist_ok=True)
    bitlathe("quantize", f"https://huggingface.co/org/tiny{page}", "-o", hub.out, env=hub.env)
    assert hub.fetched() == {file.name for file in checkpoint.iterdir()}


@pytest.mark.parametrize("folder", ["org/tiny", "huggingface.co/org/tiny"])
def test_a_folder_that_is_there_is_no_address(bitlathe, hub, checkpoint, folder):
    shutil.copytree(checkpoint, hub.root / folder)
    bitlathe("quantize", folder, "-o", hub.out, env=hub.env, cwd=hub.root)
    assert hub.calls() == []


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("hf://org/absent", 1, "Repository not found"),
        ("hf://org/tiny", 1, "hf://org/tiny/FILE"),
        ("hf://org/tiny/absent.gguf", 1, "has no file absent.gguf"),
        ("hf://tiny", 2, "hf://ORG/NAME"),
        ("hf://--help/tiny", 2, "hf://ORG/NAME"),
        ("hf://org/tiny/../m.gguf", 2, "hf://ORG/NAME"),
        ("hf://org/tiny@", 2, "hf://ORG/NAME"),
        ("https://huggingface.co/org", 2, "hf://ORG/NAME"),
        ("https://huggingface.co/org/tiny/discussions/3", 2, "hf://ORG/NAME"),
        ("https://huggingface.co/org/tiny/blob/main/%2E%2E/m.gguf", 2, "hf://ORG/NAME"),
        ("https://example.com/org/tiny", 2, "hf://ORG/NAME"),
        ("org/tiny-0.5B", 1, "write hf://org/tiny-0.5B"),
    ],
)
def test_a_wrong_address(bitlathe, hub, address, status, words):
    assert words in bitlathe.fails("quantize", address, "-o", hub.out, status=status, env=hub.env)


def test_an_interrupt_stops_the_download(bitlathe, hub):
    command = [bitlathe.path, "quantize", "hf://org/tiny", "-o", hub.out]
    # Tests that were started in the background would pass on that the signal is ignored.
    with subprocess.Popen(
        command,
        env=hub.env | {"DELAY": "600"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not hub.calls() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
    with pytest.raises(ProcessLookupError):
        os.kill(hub.calls()[0][0], 0)
    assert not list(hub.root.glob("*out.gguf*"))
