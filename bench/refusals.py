"""How long, and how much memory, it takes to refuse a file that claims too much."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.support import BITLATHE, ROOT, Options, best_seconds, peak_bytes, print_table

sys.path.append(str(ROOT / "tests"))
from oversized import CASES, write_case


def measure(path: Path) -> tuple[str, str, str]:
    command = ["sh", "-c", '! "$@"', "-", BITLATHE, "quantize", path, "-o", path.with_stem("out")]
    words = [str(word) for word in command]
    seconds = best_seconds(lambda: subprocess.run(words, capture_output=True, check=True), 3)
    return path.name, f"{seconds:.2f}", f"{peak_bytes(*words) / 1e6:.0f}"


def rows(options: Options) -> Iterator[tuple[str, str, str]]:
    for name in filter(options.wants, CASES):
        with tempfile.TemporaryDirectory() as folder:
            yield measure(write_case(Path(folder), name))


def run(options: Options) -> None:
    print_table(["file", "seconds", "peak MB"], rows(options))
