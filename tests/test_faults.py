"""Whatever happens to a run, its inputs and an earlier output survive, and nothing piles up."""

import ctypes
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import bitlathe as package
import numpy as np
import onnx_models
import pytest
from conftest import BUILD
from generated import TEXT, write_checkpoint, write_llama_gguf

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}
# The input, the output, and the file that holds the weights.
JOBS = {
    "gguf": ("model.gguf", "out.gguf", "model.gguf"),
    "safetensors": ("checkpoint", "out.safetensors", "checkpoint/model.safetensors"),
    "npz": ("arrays.npz", "out.npz", "arrays.npz"),
    "folder": ("checkpoint", "out", "checkpoint/model.safetensors"),
    "onnx": ("model.onnx", "out.onnx", "model.onnx"),
    "onnx with data": ("split.onnx", "out.onnx", "weights.bin"),
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_llama_gguf(folder / "model.gguf", layers=1)
    write_checkpoint(folder / "checkpoint")
    np.savez(folder / "arrays.npz", *np.random.default_rng(0).standard_normal((6, 64, 256), "f4"))
    onnx_models.residual_network(folder / "model.onnx")
    onnx_models.residual_network(folder / "split.onnx", **EXTERNAL)
    (folder / "text.txt").write_text(TEXT * 20)
    return folder


class Job:
    """A command whose output exists already, in another scheme."""

    def __init__(self, bitlathe, folder, source, output, weights):
        self.bitlathe, self.folder, self.weights = bitlathe, folder, folder / "in" / weights
        self.outputs = folder / "outputs"
        self.outputs.mkdir()
        self.words = ["quantize", folder / "in" / source, "-o", self.outputs / output]
        self.words += ["--threads", "1", *["--force"] * (output == "out")]
        self.other_scheme = ["--scheme", "int4" if output == "out" else "f16"]
        bitlathe(*self.words, *self.other_scheme)
        self.before = contents(folder)

    def with_fault(self, fault):
        return os.environ | {
            "LD_PRELOAD": str(BUILD / "tests/libfaults.so"),
            "BITLATHE_FAULT": fault,
        }

    def paused(self, fault="pause_writing"):
        process = subprocess.Popen(
            [self.bitlathe.path, *self.words, "--quiet"],
            env=self.with_fault(fault),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        return process

    def changed_nothing(self):
        return contents(self.folder) == self.before


def resumed(process):
    process.send_signal(signal.SIGCONT)
    return process.communicate()[1]


@pytest.fixture(params=JOBS)
def job(request, bitlathe, inputs, tmp_path):
    shutil.copytree(inputs, tmp_path / "in")
    return Job(bitlathe, tmp_path, *JOBS[request.param])


def test_a_full_disk(bitlathe, job):
    message = bitlathe.fails(*job.words, env=job.with_fault("full"))
    assert f"cannot write {job.outputs}/out" in message and "No space left" in message
    assert job.changed_nothing()


def test_a_folder_that_cannot_be_written(bitlathe, job):
    def obey_permissions_even_as_root():
        drop_capability, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0)

    job.outputs.chmod(0o555)
    message = bitlathe.fails(*job.words, preexec_fn=obey_permissions_even_as_root)
    job.outputs.chmod(0o755)
    assert f"cannot write {job.outputs}/out" in message and "Permission denied" in message
    assert job.changed_nothing()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_during_the_write(job, sent):
    process = job.paused()
    process.send_signal(sent)
    assert "interrupted" in resumed(process)
    assert process.returncode == -sent
    assert job.changed_nothing()


def test_what_killed_runs_left_goes_with_the_next(bitlathe, job):
    counts = []
    for _ in range(3):
        process = job.paused()
        process.kill()
        process.communicate()
        assert job.before.items() < contents(job.folder).items()
        counts.append(len(list(job.outputs.iterdir())))
    assert len(set(counts)) == 1
    bitlathe(*job.words, *job.other_scheme)
    assert job.changed_nothing()


def test_an_input_cut_short_while_it_is_read(job):
    process = job.paused("pause_reading" if job.words[1].suffix == ".onnx" else "pause_writing")
    os.truncate(job.weights, job.weights.stat().st_size // 2)
    assert f"{job.weights} is cut short" in resumed(process)
    assert process.returncode == 1
    job.weights.write_bytes(job.before[job.weights])
    assert job.changed_nothing()


@pytest.mark.parametrize("job", ["gguf", "safetensors"], indirect=True)
def test_an_input_rewritten_while_it_is_read(job):
    process = job.paused()
    with job.weights.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    assert f"{job.weights} was changed during the run" in resumed(process)
    assert process.returncode == 1
    job.weights.write_bytes(job.before[job.weights])
    assert job.changed_nothing()


def test_of_two_runs_to_one_output_the_last_wins_whole(bitlathe, job):
    process = job.paused()
    bitlathe(*job.words, *job.other_scheme)
    assert job.before.items() < contents(job.folder).items()
    resumed(process)
    assert process.returncode == 0
    overlapped = contents(job.folder)
    bitlathe(*job.words)
    assert overlapped == contents(job.folder) != job.before


def test_commands_run_from_several_threads_at_once(inputs, tmp_path):
    calibrated = {"calibration": inputs / "text.txt", "tokens": 1024}
    jobs = [(source, output, {}) for source, output, _ in list(JOBS.values())[:5]]
    jobs += [("model.gguf", "out.gguf", calibrated)] * 2

    def run(name, source, output, options):
        folder = tmp_path / name
        folder.mkdir()
        package.quantize_file(inputs / source, folder / output, **options)
        return sorted(data for data in contents(folder).values() if data)

    alone = [run(f"alone{i}", *job) for i, job in enumerate(jobs)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = [pool.submit(run, f"together{i}", *job) for i, job in enumerate(jobs)]
        assert [future.result() for future in together] == alone
