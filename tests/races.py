"""Each job that shares work among threads, under ThreadSanitizer. `./dev races` runs this.

A race ends the command with an error.
"""

import shlex

import numpy as np
import onnx_models
import pytest
from conftest import BUILD, Command
from generated import add_huge_channels, shuffled_text, write_checkpoint, write_llama_gguf

TEXT = "--calibration text.txt --tokens 512 --context 64"
JOBS = [
    "quantize dense.gguf -o {scheme}.gguf --scheme iq3_s --scheme q4_k_m --report card.md",
    f"quantize dense.gguf -o {{scheme}}.gguf --scheme q3_k_m --size 4bpw --smooth {TEXT}",
    f"quantize experts.gguf -o q.gguf {TEXT} --report page.html",
    "quantize dense.gguf -o q.gguf --calibration auto --tokens 256 --context 64",
    "calibrate experts.gguf --data text.txt --tokens 512 --context 64 -o imatrix.gguf",
    "compare dense.gguf dense.gguf dense.gguf --data text.txt --tokens 512 --context 64",
    "quantize checkpoint -o q.gguf",
    f"quantize checkpoint -o packed/ --scheme w4a16 {TEXT}",
    f"quantize checkpoint -o packed/ --scheme w8a8 --smooth {TEXT}",
    "quantize checkpoint -o packed/ --scheme fp8_dynamic",
    "quantize model.onnx -o q.onnx --calibration samples.npz --max-error 0.005",
]


@pytest.mark.parametrize("job", JOBS)
def test_no_race(job, tmp_path):
    write_llama_gguf(tmp_path / "dense.gguf", hidden=256, edit=add_huge_channels)
    write_llama_gguf(tmp_path / "experts.gguf", hidden=256, experts=4)
    write_checkpoint(tmp_path / "checkpoint")
    shuffled_text(tmp_path / "text.txt")
    onnx_models.residual_network(tmp_path / "model.onnx")
    np.savez(tmp_path / "samples.npz", image=onnx_models.images(32))
    command = Command()
    command.path = BUILD.parent / "races" / "bitlathe"
    result = command.run(*shlex.split(job), "--threads=2", cwd=tmp_path)
    assert result.returncode == 0 and "ThreadSanitizer" not in result.stderr, result.stderr
