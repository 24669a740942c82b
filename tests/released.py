"""What users got from the first release, which later ones must go on giving.

`./dev exec python tests/released.py` pins this build's bytes anew. Do that only for an output
that a change improves, and say why in its commit. Keys that were pinned stay pinned.
"""

import hashlib
import json
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_models
from conftest import Command
from generated import (
    TEXT,
    byte_level_tokenizer,
    importance_for,
    llama_shapes,
    save_tokenizer,
    write_imatrix,
    write_llama_gguf,
)
from safetensors.numpy import save_file

PINS = Path(__file__).parent / "fixtures" / "released.json"

PRESETS = """q2_k iq3_s iq3_m q3_k_s q3_k_m q3_k_l iq4_xs iq4_nl q4_0 q4_k_s q4_k_m q4_1 q5_0 q5_k_s
    q5_k_m q5_1 q6_k q8_0 f16 bf16 f32"""
SCHEMES = "int8 uint8 int4 uint4 nf4 fp8_e4m3 fp8_e5m2 mxfp4 nvfp4 f16 bf16 q4_k int8,tensor"

# The bytes of these do not depend on the machine. Later ones read what earlier ones wrote.
EXACT = [
    *(f"quantize m.gguf --scheme {name} -o q.gguf" for name in PRESETS.split()),
    *(
        f"quantize m.gguf --imatrix im.gguf --scheme {name} -o q.gguf"
        for name in ("q2_k_s", "iq3_xxs", "iq3_xs", "q4_0", "q4_k_m")
    ),
    "quantize experts.gguf --override ffn_down=q6_k -o moe.gguf",
    "quantize checkpoint --scheme q8_0 -o converted.gguf",
    "dequantize q.gguf -o back.gguf",
    *(f"quantize t.safetensors --scheme {name} -o q.safetensors" for name in SCHEMES.split()),
    "quantize t.safetensors --scheme uint4 --granularity group:32 --override conv=keep -o q.npz",
    "quantize one.npy --scheme f16 -o q.npy",
    "dequantize q.npz -o back.safetensors",
    "calibrate t.safetensors -o statistics.safetensors",
    *(f"quantize checkpoint --scheme {name} -o {name}" for name in ("int8", "int4", "fp8_e4m3")),
    "quantize checkpoint --override 'lm_head|0.mlp=int4' -o mixed",
    *(f"quantize text.onnx --scheme {name} -o q.onnx" for name in ("f16", "int4", "int8")),
]
# Of these, only the reports' keys are pinned.
OTHERS = [
    "schemes",
    *(f"inspect {name}" for name in ("q.gguf", "q.npz", "checkpoint", "m.onnx")),
    "quantize m.gguf --dry-run -o q.gguf",
    "quantize m.gguf --report r.html -o q.gguf",
    "quantize checkpoint --report r.html --force -o int8",
    "quantize m.gguf --size 5bpw --calibration text.txt --tokens 512 --report r.html -o c.gguf",
    "quantize m.onnx --calibration images.npy --report r.html -o static.onnx",
    "compare t.safetensors q.npz --report r.html",
    "compare m.gguf q.gguf --data text.txt --tokens 512",
    "compare m.onnx static.onnx --data images.npy",
    "calibrate m.gguf --data text.txt --tokens 512 -o own.gguf",
    "calibrate m.onnx --data images.npy",
]


def write_llama_checkpoint(folder):
    """By hand, because what transformers saves changes with its version."""
    sizes = {"width": 128, "hidden": 192, "layers": 2, "heads": 4, "kv_heads": 2}
    shapes = llama_shapes(**sizes, vocabulary=544, experts=0, tied=False, fused=False)
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    parts = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    parts |= {f"attn_{it}": f"self_attn.{it[0]}_proj" for it in ("q", "k", "v", "output")}
    parts |= {f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")}
    names |= {f"blk.{i}.{a}": f"model.layers.{i}.{b}" for i in (0, 1) for a, b in parts.items()}
    random = np.random.default_rng(0)
    arrays = {
        f"{names[name.removesuffix('.weight')]}.weight": random.random(shape, np.float32) - 0.5
        for name, shape in shapes.items()
    }
    config = {"model_type": "llama", "vocab_size": 544, "hidden_size": 128, "num_hidden_layers": 2}
    config |= {"intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder.mkdir()
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, byte_level_tokenizer())


def write_inputs(folder):
    model = write_llama_gguf(folder / "m.gguf", hidden=256, layers=1)
    write_llama_gguf(folder / "experts.gguf", hidden=96, layers=1, experts=4, tied=True)
    means = {name: np.round(mean, 2) for name, mean in importance_for(model).items()}
    write_imatrix(folder / "im.gguf", means)
    write_llama_checkpoint(folder / "checkpoint")
    random = np.random.default_rng(0)
    shapes = {"matrix": (37, 256), "ragged": (5, 301), "conv": (8, 4, 3, 3), "stack": (2, 3, 64)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(arrays | {"bias": np.ones(7, "f4"), "ids": np.arange(5)}, folder / "t.safetensors")
    np.save(folder / "one.npy", arrays["matrix"])
    onnx_models.residual_network(folder / "m.onnx")
    onnx_models.text_encoder(folder / "text.onnx")
    np.save(folder / "images.npy", np.tile(onnx_models.images(4), (2, 1, 1, 1)))
    (folder / "text.txt").write_text(TEXT * 10)


def keys_of(report):
    """Each key, and "table.key" for those of rows."""
    tables = {key: rows for key, rows in report.items() if isinstance(rows, list)}
    inner = {
        f"{table}.{key}"
        for table, rows in tables.items()
        for row in rows
        if isinstance(row, dict)
        for key in row
    }
    return report.keys() | inner


def digest(path):
    # A folder's other files are copies of the input's.
    files = [path / "config.json", path / "model.safetensors"] if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def observe(bitlathe, folder):
    """Gives the digest of each exact output, and the keys of each job's report."""
    write_inputs(folder)
    digests, keys = {}, {}
    for job in EXACT + OTHERS:
        words = shlex.split(job)
        keys[job] = keys_of(bitlathe(*words, cwd=folder))
        if job in EXACT:
            digests[job] = digest(folder / words[-1])
    return digests, keys


def pin(bitlathe):
    with tempfile.TemporaryDirectory() as scratch:
        digests, keys = observe(bitlathe, Path(scratch))
    # Jobs that differ only in their scheme have the same keys.
    chosen = [job for job in keys if "--scheme" not in job or job.endswith(("q.npz", " int8"))]
    pinned = {job: " ".join(sorted(keys[job])) for job in [*chosen, EXACT[-1]]}
    pinned |= json.loads(PINS.read_text())["keys"] if PINS.exists() else {}
    PINS.write_text(json.dumps({"bytes": digests, "keys": pinned}, indent=1) + "\n")


if __name__ == "__main__":
    command = Command()
    command.path = sys.argv[1] if sys.argv[1:] else command.path
    pin(command)
