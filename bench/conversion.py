"""A generated checkpoint with 128 experts becomes q4_k_m: memory, disk and rate.

The shapes are those of Qwen3-30B-A3B, with as many layers as --gigabytes allows.
"""

import json
import math
import os
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from bench.support import BITLATHE, CACHE, THREADS, Options, peak_bytes, print_table

WIDTH, HEADS, KEY_HEADS, HEAD_SIZE = 2048, 32, 4, 128
EXPERTS, EXPERT_WIDTH, DENSE_WIDTH = 128, 768, 6144
VOCABULARY = 151936
# The first is the measure of the others.
LAYOUTS = ("dense", "experts one by one", "experts fused", "experts fused and transposed")

Shapes = dict[str, tuple[int, ...]]


def feed_forward(prefix: str, inner: int) -> Shapes:
    shapes = {"gate_proj": (inner, WIDTH), "up_proj": (inner, WIDTH), "down_proj": (WIDTH, inner)}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def layer_shapes(layout: str) -> Shapes:
    modules: Shapes = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_norm": (HEAD_SIZE,),
        "self_attn.k_norm": (HEAD_SIZE,),
        "self_attn.q_proj": (HEADS * HEAD_SIZE, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_SIZE),
    }
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    if layout == "dense":
        return shapes | feed_forward("mlp", DENSE_WIDTH)
    shapes["mlp.gate.weight"] = (EXPERTS, WIDTH)
    if "fused" not in layout:
        for expert in range(EXPERTS):
            shapes |= feed_forward(f"mlp.experts.{expert}", EXPERT_WIDTH)
        return shapes
    order = -1 if "transposed" in layout else 1
    shapes["mlp.experts.gate_up_proj"] = (EXPERTS, *(2 * EXPERT_WIDTH, WIDTH)[::order])
    shapes["mlp.experts.down_proj"] = (EXPERTS, *(WIDTH, EXPERT_WIDTH)[::order])
    return shapes


def bf16_bytes(shapes: Shapes) -> int:
    return sum(2 * math.prod(shape) for shape in shapes.values())


def write_weights(path: Path, shapes: Shapes) -> None:
    """One stretch of random bf16 values, over and over."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = 0.02 * np.random.default_rng(0).standard_normal(1 << 23, np.float32)
    stretch = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for done in range(0, end, len(stretch)):
            file.write(stretch[: end - done])
        file.flush()
        os.fsync(file.fileno())


def write_tokenizer(folder: Path, size: int) -> None:
    """As large as the vocabulary, since reading it takes memory too."""
    letters = sorted(ByteLevel.alphabet())
    longer = (word for length in (2, 3) for word in product(letters, repeat=length))
    merges = [("".join(word[:-1]), word[-1]) for word in islice(longer, size - len(letters) - 1)]
    tokens = ["<|endoftext|>", *letters, *map("".join, merges)]
    tokenizer = {
        "added_tokens": [{"id": 0, "content": tokens[0], "special": True}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_checkpoint(folder: Path, layout: str, gigabytes: float) -> int:
    """Gives the bytes of its weights."""
    vocabulary = round(VOCABULARY * min(max(gigabytes / 10, 0.01), 1))
    shapes: Shapes = {"model.norm.weight": (WIDTH,)}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (vocabulary, WIDTH)
    layer = layer_shapes(layout)
    layers = max(1, math.ceil((gigabytes * 1e9 - bf16_bytes(shapes)) / bf16_bytes(layer)))
    shapes |= {f"model.layers.{i}.{name}": layer[name] for i in range(layers) for name in layer}
    config = {
        "model_type": "qwen3" if layout == "dense" else "qwen3_moe",
        "vocab_size": vocabulary,
        "hidden_size": WIDTH,
        "intermediate_size": DENSE_WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_SIZE,
        "num_experts": EXPERTS,
        "moe_intermediate_size": EXPERT_WIDTH,
        "norm_topk_prob": True,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, vocabulary)
    write_weights(folder / "model.safetensors", shapes)
    return bf16_bytes(shapes)


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def convert(checkpoint: Path, work: Path) -> tuple[float, int, float]:
    """Seconds, peak memory, and the most that `work` held, as a multiple of the output."""
    output = work / "model.gguf"
    command = ("env", f"TMPDIR={work}", BITLATHE, "quantize", checkpoint, "-o", output)
    disk = 0
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_bytes, *command, "--scheme", "q4_k_m", "--threads", THREADS)
        while wait([peak], timeout=0.2).not_done:
            disk = max(disk, bytes_in(work))
    seconds = time.perf_counter() - start
    return seconds, peak.result(), max(disk, bytes_in(work)) / output.stat().st_size


def rows(options: Options) -> Iterator[list[str]]:
    wanted = [layout for layout in LAYOUTS if options.wants(layout)]
    dense_rate = 0.0
    for layout in dict.fromkeys(["dense", *wanted] if wanted else []):
        with TemporaryDirectory(dir=CACHE) as checkpoint, TemporaryDirectory(dir=CACHE) as work:
            gigabytes = write_checkpoint(Path(checkpoint), layout, options.gigabytes) / 1e9
            seconds, peak, disk = convert(Path(checkpoint), Path(work))
        rate = gigabytes / seconds
        dense_rate = dense_rate or rate
        figures = [f"{gigabytes:.1f}", f"{peak / 1e6:.0f}", f"{disk:.2f}", f"{seconds:.1f}"]
        yield [layout, *figures, f"{1000 * rate:.0f}", f"{rate / dense_rate:.2f}"]


def run(options: Options) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    header = ["checkpoint", "GB", "peak MB", "disk / output", "s", "MB/s", "rate / dense"]
    print_table(header, rows(options))
