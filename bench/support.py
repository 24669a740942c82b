"""What the benchmarks share: paths, running and timing programs, and printing tables."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "release"
BITLATHE = BUILD / "bitlathe"
# Models and results that are slow to make. Ours are kept by the digest of the build that made them.
CACHE = ROOT / "build" / "bench"
THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Options:
    data: Path
    only: str
    gigabytes: float = 10

    def wants(self, row: str) -> bool:
        return re.search(self.only, row) is not None

    def data_file(self, name: str) -> Path:
        path = self.data / name
        if not path.is_file():
            sys.exit(f"{path} is missing: pass --data FOLDER, laid out as docs/performance.md says")
        return path


def call(*command: object) -> subprocess.CompletedProcess[str]:
    """Runs a program quietly; a failure ends the benchmark with the program's own words."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The file `name` in the cache, which `make` writes if it is not there."""
    path = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"lock-{name}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            make(partial)
            partial.rename(path)
    return path


def remembered(name: str, measure: Callable[[], object]) -> Any:
    """A result that JSON can hold, measured once, so that a stopped benchmark goes on by row."""
    path = cached(f"{name}.json", lambda path: path.write_text(json.dumps(measure())))
    return json.loads(path.read_text())


def digest(*files: Path) -> str:
    hashed = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashed.update(hashlib.file_digest(file, "sha256").digest())
    return hashed.hexdigest()[:12]


def this_build() -> str:
    return digest(BITLATHE, BUILD / "libbitlathe-llama.so")


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    """The shortest of several runs: other load on the machine only ever adds time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, each row as soon as it is measured."""
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(str(cell) for cell in row) + " |", flush=True)
    print()


class Cost(NamedTuple):
    seconds: float
    # Resident memory, mapped pages included.
    peak_bytes: int
    printed: str = ""


def cost_of(*command: object) -> Cost:
    # From a fresh interpreter of about 10 MB: a child's peak starts at its parent's size.
    script = (
        "import resource, subprocess, sys, time;"
        "start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = call(sys.executable, "-S", "-c", script, *command)
    seconds, kibibytes = result.stdout.split()
    return Cost(float(seconds), 1024 * int(kibibytes), result.stderr)


def peak_bytes(*command: object) -> int:
    return cost_of(*command).peak_bytes
