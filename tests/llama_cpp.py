"""Stock llama.cpp, as an oracle."""

import json
import re
import subprocess

import gguf
import numpy as np
from conftest import BUILD


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result


def logits(model, ids):
    output = run(BUILD / "llama_logits", model, *ids).stdout
    return np.frombuffer(output, np.float32).reshape(len(ids), -1)


def token_ids(model, text):
    command = ("llama-tokenize", "-m", model, "--ids", "--stdin", "--no-escape", "--log-disable")
    return json.loads(run(*command, input=text.encode()).stdout)


def planned_types(model, preset, *options):
    """The type that llama-quantize would give each tensor."""
    log = run("llama-quantize", *options, "--dry-run", model, preset).stderr.decode("latin-1")
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),.*?(?:\((\w+)\))?$", log, re.M)
    return {name: (new or old).lower() for name, old, new in lines}


def metadata(model):
    fields = gguf.GGUFReader(model).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def tensor_bytes(model):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(model).tensors}
