"""Where calibration keeps its work: within a memory limit, on disk, and across interruptions."""

import os
import re
import signal
import subprocess
import time

import pytest
from conftest import BUILD
from generated import shuffled_text, write_checkpoint, write_llama_gguf

WIDE = {"width": 32, "hidden": 1024, "layers": 6, "heads": 1, "kv_heads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def text(folder):
    return shuffled_text(folder / "text.txt")


@pytest.fixture(scope="module")
def wide(folder):
    return write_llama_gguf(folder / "wide.gguf", **WIDE)


@pytest.fixture(scope="module")
def experts(folder):
    return write_llama_gguf(folder / "experts.gguf", width=128, hidden=128, experts=32, layers=1)


def words(model, text, output, *flags):
    return ["quantize", model, "-o", output, "--calibration", text, "--tokens", 1024, *flags]


@pytest.fixture(scope="module")
def expected(bitlathe, wide, text, folder):
    bitlathe(*words(wide, text, folder / "expected.gguf"))
    return (folder / "expected.gguf").read_bytes()


def pieces_in(folder):
    return sorted(folder.glob(".*work*/[0-9]*"))


def stopped_midway(bitlathe, arguments, has_work, **options):
    process = subprocess.Popen(
        [str(word) for word in (bitlathe.path, *arguments)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
    while not has_work():
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGSTOP)
    return process


def kill_midway(bitlathe, arguments, folder):
    process = stopped_midway(bitlathe, arguments, lambda: len(pieces_in(folder)) >= 16)
    process.kill()
    process.communicate()


@pytest.mark.parametrize(
    ("kind", "goal"), [("wide", ()), ("experts", ()), ("experts", ("--size", "5bpw"))]
)
def test_memory_and_threads_change_no_byte(bitlathe, request, text, tmp_path, kind, goal):
    output = tmp_path / "out.gguf"
    command = words(request.getfixturevalue(kind), text, output, *goal)
    bitlathe(*command, "--threads", 12)
    free = output.read_bytes()
    command += ["--threads", 1, "--max-memory"]
    least = re.search(r"give --max-memory (\S+)", bitlathe.fails(*command, "1MB"))[1]
    bitlathe(*command, least)
    assert output.read_bytes() == free
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_goes_on_from_what_it_finished(
    bitlathe, wide, text, expected, tmp_path, sent
):
    output = tmp_path / "out.gguf"
    command = words(wide, text, output)
    process = stopped_midway(bitlathe, command, lambda: len(pieces_in(tmp_path)) >= 10)
    assert "another run" in bitlathe.fails(*command)
    process.send_signal(sent)
    process.send_signal(signal.SIGCONT)
    assert re.search("of memory, .* of disk and .* s", process.communicate()[1])
    assert not output.exists()

    assert bitlathe(*command)["resumed_tensors"] >= 4
    assert output.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [output]


DAMAGE = {
    "zeros": lambda data, other: bytes(len(data)),
    "empty": lambda data, other: b"",
    "cut short": lambda data, other: data[: len(data) // 2],
    "one bit": lambda data, other: bytes([data[0] ^ 1]) + data[1:],
    "another piece": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_work_is_done_again(bitlathe, wide, text, expected, tmp_path, damage):
    command = words(wide, text, tmp_path / "out.gguf")
    kill_midway(bitlathe, command, tmp_path)
    pieces = pieces_in(tmp_path)
    contents = [piece.read_bytes() for piece in pieces]
    # Each tensor has two files, so this hits both kinds, and spares some tensors.
    for i in range(2, len(pieces), 3):
        pieces[i].write_bytes(DAMAGE[damage](contents[i], contents[i - 2]))
    assert 0 < bitlathe(*command)["resumed_tensors"] < len(pieces) // 2
    assert (tmp_path / "out.gguf").read_bytes() == expected


def test_work_on_another_model_of_the_same_path_size_and_time_is_dropped(
    bitlathe, wide, text, expected, tmp_path
):
    model = write_llama_gguf(tmp_path / "model.gguf", **WIDE, seed=1)
    command = words(model, text, tmp_path / "out.gguf")
    kill_midway(bitlathe, command, tmp_path)
    before = model.stat()
    model.write_bytes(wide.read_bytes())
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bitlathe(*command)["resumed_tensors"] == 0
    assert (tmp_path / "out.gguf").read_bytes() == expected


def test_a_full_disk_names_the_folder_of_work(bitlathe, wide, text, tmp_path):
    command = words(wide, text, tmp_path / "out.gguf")
    fault = {"LD_PRELOAD": str(BUILD / "tests/libfaults.so"), "BITLATHE_FAULT": "full_later"}
    message = bitlathe.fails(*command, env=os.environ | fault)
    assert ".out.gguf.bitlathe-work" in message
    assert bitlathe(*command)["resumed_tensors"] > 0


def test_a_checkpoint_is_not_copied(bitlathe, text, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", hidden_size=128, intermediate_size=256)
    command = words(checkpoint, text, tmp_path / "out.gguf", "--scheme", "q4_0")
    process = stopped_midway(
        bitlathe, command, lambda: pieces_in(tmp_path), env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    written = [p for p in tmp_path.rglob("*") if p.is_file() and checkpoint not in p.parents]
    used = sum(path.stat().st_size for path in written)
    process.kill()
    process.communicate()
    assert used < (checkpoint / "model.safetensors").stat().st_size / 3


def test_what_a_killed_dry_run_leaves_is_removed_by_the_next(bitlathe, wide, text, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = words(wide, text, tmp_path / "out.gguf", "--size", "6bpw", "--dry-run")
    process = stopped_midway(bitlathe, command, lambda: any(scratch.iterdir()), env=environment)
    process.kill()
    process.communicate()
    bitlathe(*command, env=environment)
    assert list(tmp_path.rglob("*")) == [scratch]
