"""The current llama.cpp, as an oracle: its library through llama_oracle.cpp, and helpers.

The programs on the PATH (llama-imatrix, llama-perplexity and others) are an older release, which
knows fewer architectures.
"""

import re
import socket
import subprocess
import time
from contextlib import contextmanager

import gguf
import numpy as np
from conftest import BUILD

ORACLE = BUILD / "llama_oracle"


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result


def logits(model, ids):
    """[tokens, vocabulary], with f32 caches and no flash attention."""
    output = run(ORACLE, "logits", model, input=np.int32(ids).tobytes()).stdout
    return np.frombuffer(output, np.float32).reshape(len(ids), -1)


def predictions(model, text, chunks, length=512, threads=1):
    """Log-probabilities at the positions that llama-perplexity scores, by the kernels users run."""
    ids, start = token_ids(model, text), token_ids(model, "")[:1]
    rows = np.int32(ids[: chunks * length]).reshape(chunks, length)
    rows[:, : len(start)] = start
    output = run(ORACLE, "predict", model, length, threads, input=rows.tobytes()).stdout
    values = np.frombuffer(output, np.float32).reshape(chunks * (length - length // 2 - 1), -1)
    values = values - values.max(axis=1, keepdims=True)
    return values - np.log(np.exp(values).sum(axis=1, keepdims=True, dtype=np.float64), dtype="f4")


def divergences(original, other):
    """The KL divergence at each position of two results of `predictions`."""
    return (np.exp(original) * (original - other)).sum(axis=1, dtype=np.float64)


def token_ids(model, text):
    """With the special tokens that the model adds, and those that the text spells out."""
    output = run(ORACLE, "tokenize", model, input=text.encode()).stdout
    return np.frombuffer(output, np.int32).tolist()


def embeddings(model, text_or_ids):
    """As the file's pooling says: a vector that is not normalized, or a reranker's scores.

    With no pooling, the vectors of all tokens follow one another.
    """
    ids = token_ids(model, text_or_ids) if isinstance(text_or_ids, str) else text_or_ids
    output = run(ORACLE, "embeddings", model, input=np.int32(ids).tobytes()).stdout
    return np.frombuffer(output, np.float32)


def image_embeddings(mmproj, model, rgb_pixels):
    """[image tokens, width of the model's input], for bytes of shape [height, width, 3]."""
    height, width, _ = rgb_pixels.shape
    command = (ORACLE, "image", model, mmproj, width, height)
    output = run(*command, input=np.uint8(rgb_pixels).tobytes()).stdout
    return np.frombuffer(output[4:], np.float32).reshape(-1, np.frombuffer(output[:4], np.int32)[0])


def quantize(model, output, preset, imatrix=None, threads=1, tensor_types=None):
    """What llama-quantize does, by llama_model_quantize. No output is a dry run. Gives the log.

    `tensor_types` is {regex: type}, as for --tensor-type.
    """
    name = "ALL_F32" if preset == "f32" else f"MOSTLY_{preset.upper()}"
    # The gguf package is older than the library.
    file_type = 41 if preset == "q2_0" else gguf.LlamaFileType[name].value
    arguments = (model, output or "", file_type, threads, imatrix or "")
    for pattern, kind in (tensor_types or {}).items():
        arguments += (pattern, gguf.GGMLQuantizationType[kind.upper()].value)
    return run(ORACLE, "quantize", *arguments).stderr.decode("latin-1")


def planned_types(model, preset, *options):
    """The type that llama-quantize would give each tensor. Options: "--imatrix" and a file."""
    assert options[:-1] in ((), ("--imatrix",))
    log = quantize(model, None, preset, *options[1:])
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),.*?(?:\((\w+)\))?$", log, re.M)
    return {name: (new or old).lower() for name, old, new in lines}


@contextmanager
def remote_device():
    """Serves this CPU on loopback by ggml's RPC back end, and gives its name for --device."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([ORACLE, "serve", str(address[1])], **quiet) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(address) == 0:
                        break
                assert server.poll() is None
                time.sleep(0.01)
            yield "rpc:{}:{}".format(*address)
        finally:
            server.kill()


def metadata(model):
    fields = gguf.GGUFReader(model).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def tensor_bytes(model):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(model).tensors}
