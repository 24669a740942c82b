"""compressed-tensors folders beside llm-compressor's, judged in transformers."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from bench.language_support import (
    CALIBRATION_TOKENS,
    CHUNK_TOKENS,
    EVALUATION_CHUNKS,
    LARGE,
    MODELS,
    SMALL,
    TEXTS,
)
from bench.support import (
    BITLATHE,
    CACHE,
    ROOT,
    THREADS,
    Cost,
    Options,
    call,
    cost_of,
    print_table,
    remembered,
    this_build,
)

RIVAL = "llmcompressor==0.15.0"
# The small model's rows are no multiple of 128.
GROUPS = {SMALL: 64, LARGE: 128}
# On the large model, only the best of the small one's.
RIVAL_METHODS = {SMALL: ("gptq", "gptq-actorder-mse", "awq"), LARGE: ("gptq-actorder-mse",)}
STREAMED = ("w4a16", "w4a16_asym", "w8a8", "fp8_dynamic", "fp8_block", "nvfp4a16", "mxfp4a16")


def checkpoint(name: str) -> Path:
    return Path(snapshot_download(MODELS[name], allow_patterns=["*.json", "*.txt", "model*"]))


def rival_python() -> list[object]:
    """In an environment of its own, as it needs older releases of PyTorch and transformers."""
    folder = CACHE / "llm-compressor"
    python = ["env", "-u", "PYTHONPATH", folder / "bin" / "python"]
    if not (folder / RIVAL).exists():
        call(sys.executable, "-m", "venv", "--clear", folder)
        call(*python, "-m", "pip", "install", RIVAL)
        (folder / RIVAL).touch()
    return python


def chunks(name: str, text: str, count: int, options: Options) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name))
    ids = tokenizer.encode(options.data_file(f"text/{text}.txt").read_text())
    return torch.tensor(ids[: count * CHUNK_TOKENS]).view(count, CHUNK_TOKENS)


def predictions(name: str, folder: Path, options: Options) -> Iterator[Any]:
    """Log-probabilities, for each chunk of each text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for text in TEXTS:
        for chunk in chunks(name, text, EVALUATION_CHUNKS, options):
            with torch.no_grad():
                logits = model(chunk[None], use_cache=False).logits[0]
            yield logits.log_softmax(-1)


def judge(name: str, folder: Path, options: Options) -> list[float]:
    saved = CACHE / f"{name}-transformers.pt"
    if not saved.exists():
        torch.save(list(predictions(name, checkpoint(name), options)), saved)
    pairs = zip(torch.load(saved, mmap=True), predictions(name, folder, options), strict=True)
    means = [(float_.exp() * (float_ - found)).sum(-1).mean() for float_, found in pairs]
    return list(torch.stack(means).view(len(TEXTS), -1).mean(1).tolist())


def measured(name: str, method: str, command: list[object], options: Options) -> Any:
    """The command takes its output last."""
    folder = CACHE / f"{name}-{method}"

    def make() -> Cost:
        shutil.rmtree(folder, ignore_errors=True)
        return cost_of(*command, f"{folder}/")

    cost = Cost(*remembered(f"{folder.name}-cost", make))
    divergences = remembered(f"{folder.name}-kl", lambda: judge(name, folder, options))
    return cost, sum(path.stat().st_size for path in folder.glob("*.safetensors")), divergences


def calibrated_rows(name: str, options: Options) -> Iterator[list[str]]:
    source, group = checkpoint(name), GROUPS[name]
    tokens = CACHE / f"{name}-tokens.json"
    ids = chunks(name, "calibration", CALIBRATION_TOKENS // CHUNK_TOKENS, options)
    tokens.write_text(json.dumps(ids.tolist()))
    results = {}
    for method in RIVAL_METHODS[name]:
        if options.wants(f"{name} {method}"):
            script = [*rival_python(), "-P", ROOT / "bench" / "llm_compressor_support.py"]
            command = [*script, source, tokens, method, group]
            results[f"llm-compressor {method}"] = measured(name, method, command, options)
    rivals = [divergences for *_, divergences in results.values()]
    ours: list[object] = [BITLATHE, "quantize", source, f"--scheme=w4a16,group:{group}", "--quiet"]
    calibrated = ["--calibration", options.data_file("text/calibration.txt")]
    calibrated += [f"--tokens={CALIBRATION_TOKENS}", f"--context={CHUNK_TOKENS}"]
    for method, flags in (
        ("plain", []),
        ("calibrated", calibrated),
        ("smooth", [*calibrated, "--smooth"]),
    ):
        if options.wants(f"{name} {method}"):
            command = [*ours, *flags, f"--threads={THREADS}", "-o"]
            results[f"bitlathe {method}"] = measured(
                name, f"{method}-{this_build()}", command, options
            )
    for label, (cost, size, divergences) in results.items():
        cells = [f"{it:.4f}" for it in divergences]
        for i, best in enumerate(map(min, zip(*rivals, strict=True))):
            cells[i] += f" ({divergences[i] / best:.2f}x)"
        yield [
            label,
            f"{size / 1e6:.1f}",
            *cells,
            f"{cost.seconds:.0f}",
            f"{cost.peak_bytes / 1e6:.0f}",
        ]


def streamed_rows(options: Options) -> Iterator[list[str]]:
    source, output = checkpoint(LARGE), CACHE / "streamed"
    size = sum(path.stat().st_size for path in source.glob("*.safetensors"))

    def best(*command: object) -> Cost:
        costs = []
        for _ in range(2):
            costs.append(cost_of(*command))
            shutil.rmtree(output)
        return min(costs)

    # Both sides end with their bytes on the disk.
    copying = best("sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync "$1"/*', source, output)
    yield ["cp and sync", f"{size / copying.seconds / 1e6:.0f}", "", ""]
    for scheme in STREAMED:
        cost = best(BITLATHE, "quantize", source, "--scheme", scheme, "-o", output, "--quiet")
        rate, share = size / cost.seconds / 1e6, copying.seconds / cost.seconds
        yield [scheme, f"{rate:.0f}", f"{share:.0%}", f"{cost.peak_bytes / 1e6:.0f}"]


def run(options: Options) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in GROUPS:
        header = [f"{name}, w4a16", "MB", *TEXTS, "seconds", "peak MB"]
        print_table(header, calibrated_rows(name, options))
    if options.wants("streaming"):
        print_table([LARGE, "MB/s read", "of copying", "peak MB"], streamed_rows(options))
