"""The current llama.cpp, as an oracle: its library through llama_oracle.cpp, and helpers.

The programs on the PATH (llama-imatrix, llama-perplexity and others) are an older release, which
knows fewer architectures.
"""

import re
import subprocess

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


def quantize(model, output, preset, imatrix=None, threads=1):
    """What llama-quantize does, by llama_model_quantize. No output is a dry run. Gives the log."""
    name = "ALL_F32" if preset == "f32" else f"MOSTLY_{preset.upper()}"
    arguments = (model, output or "", gguf.LlamaFileType[name].value, threads, imatrix or "")
    return run(ORACLE, "quantize", *arguments).stderr.decode("latin-1")


def planned_types(model, preset, *options):
    """The type that llama-quantize would give each tensor. Options: "--imatrix" and a file."""
    assert options[:-1] in ((), ("--imatrix",))
    log = quantize(model, None, preset, *options[1:])
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),.*?(?:\((\w+)\))?$", log, re.M)
    return {name: (new or old).lower() for name, old, new in lines}


def metadata(model):
    fields = gguf.GGUFReader(model).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def tensor_bytes(model):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(model).tensors}
