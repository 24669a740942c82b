"""What any command owes to the files, shells and processes around it."""

import json
import os
import resource
import stat
import subprocess
import sys

import gguf
import numpy as np
import pytest
from generated import importance_for, write_checkpoint, write_imatrix, write_llama_gguf
from safetensors.numpy import save_file

from bench.support import peak_bytes


@pytest.fixture
def arrays(tmp_path):
    np.savez(tmp_path / "in.npz", w=np.ones((4, 64), "f4"))
    return tmp_path / "in.npz"


def test_a_report_that_cannot_be_written_leaves_the_old_output(bitlathe, arrays, tmp_path):
    output = tmp_path / "out.npz"
    output.write_text("before")
    bitlathe.fails("quantize", arrays, "-o", output, "--report", tmp_path / "absent" / "r.html")
    assert output.read_text() == "before"


def test_an_output_keeps_its_link_and_its_mode(bitlathe, arrays, tmp_path):
    (tmp_path / "store").mkdir()
    link, target = tmp_path / "out.npz", tmp_path / "store" / "real.npz"
    link.symlink_to("store/real.npz")
    bitlathe("quantize", arrays, "-o", link, "--scheme=f16")
    target.chmod(0o600)
    bitlathe("quantize", arrays, "-o", link)
    assert link.is_symlink() and np.load(target)["w"].dtype == np.int8
    assert stat.S_IMODE(target.stat().st_mode) == 0o600

    folder = tmp_path / "private"
    folder.mkdir(0o700)
    bitlathe("quantize", write_checkpoint(tmp_path / "model"), "-o", folder)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    link.unlink()
    link.symlink_to(link.name)
    assert "symbolic links" in bitlathe.fails("quantize", arrays, "-o", link)


def test_a_path_that_is_not_utf8_gives_valid_metadata(bitlathe, tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", layers=1)
    imatrix = write_imatrix(tmp_path / "im.gguf", importance_for(model))
    imatrix = imatrix.rename(tmp_path / os.fsdecode(b"caf\xe9.gguf"))
    bitlathe("quantize", model, "-o", tmp_path / "q.gguf", "--imatrix", imatrix)
    field = gguf.GGUFReader(tmp_path / "q.gguf").fields["quantize.imatrix.file"]
    assert field.contents() == "caf\ufffd.gguf"


def test_two_models_of_many_shards_need_few_descriptors(bitlathe, tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        shards = {f"w{i}": f"{i}.safetensors" for i in range(600)}
        for name, shard in shards.items():
            save_file({name: np.ones(4, "f4")}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    report = bitlathe(
        "compare",
        tmp_path / "a",
        tmp_path / "b",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)),
    )
    assert len(report["tensors"]) == 600 and report["max_error"] == 0


def test_many_tiny_tensors_get_small_histograms(bitlathe, tmp_path):
    source = tmp_path / "tiny.safetensors"
    save_file({f"w{i}": np.float32([[0, i], [1, 2]]) for i in range(6000)}, source)
    assert peak_bytes(bitlathe.path, "calibrate", source, "--quiet") < 250e6


@pytest.mark.parametrize(
    "script",
    [
        "import onnxruntime, bitlathe",
        """
import threading, time, numpy, bitlathe
def work(size):
    values = numpy.broadcast_to(numpy.float32(1), size)
    while True:
        bitlathe.measure_error(values, values)
for size in (9, (1 << 17, 1 << 19)):
    threading.Thread(target=work, args=(size,), daemon=True).start()
time.sleep(0.2)
""",
    ],
    ids=["another import first", "daemon threads"],
)
def test_python_ends_cleanly(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("qu", "quantize"),
        ("quantize model --sm", "--smooth"),
        ("compare a b --sm", ""),
        ("quantize model --scheme w4a16", "w4a16 w4a16_asym"),
        ("quantize mod", ""),
    ],
)
def test_bash_completes(bitlathe, line, expected):
    script = bitlathe.run("completion", "bash").stdout
    script += f"COMP_WORDS=(bitlathe {line}) COMP_CWORD={len(line.split())}\n"
    script += '_bitlathe; echo "${COMPREPLY[*]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == expected


def test_every_command_has_an_example_in_its_help(bitlathe):
    commands = bitlathe.run("completion", "fish").stdout.split("'")[1].split()
    assert len(commands) == 8
    for command in commands:
        assert f"bitlathe {command}" in bitlathe.run(command, "--help").stdout.split("Examples:")[1]
