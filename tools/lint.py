"""Runs every linter over the files that git knows or would add. Warnings are errors."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "release"
# Each layer may include only those before it.
LAYERS = """
    core codecs tensor compute statistics rounding
    files/io files/stored files/gguf files/safetensors files/numpy files/tensor_file files/hub
    runtimes models report engine diagnosis calibrate outputs commands
""".split()  # noqa: SIM905
INCLUDE = re.compile(r'^#include ([<"])([^>"]+)', re.MULTILINE)


def project_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, text=True).split("\0")
    return [Path(name) for name in names if Path(name).is_file()]


def layer_of(path: str) -> str | None:
    return next((layer for layer in LAYERS if path.startswith(f"{layer}/")), None)


def include_is_allowed(source: Path, bracket: str, header: str) -> bool:
    if source.parts[0] == "include":
        is_standard = bracket == "<" and "." not in header
        return is_standard or header.startswith("bitlathe/")
    included = layer_of(header)
    if source.parts[0] != "src":
        return included is None or source.parts[0] in ("tests", "bench")
    own = layer_of(source.relative_to("src").as_posix())
    if own is None or (header == "bitlathe/commands.h" and own != "commands"):
        return False
    if included is None:
        return True
    is_container = included.startswith("files/") and included not in ("files/io", "files/stored")
    return LAYERS.index(included) <= LAYERS.index(own) and not (own == "engine" and is_container)


def check_layers(sources: list[Path]) -> bool:
    faults = [
        f"{source}: may not include {header}; see docs/architecture.md"
        for source in sources
        for bracket, header in INCLUDE.findall(source.read_text())
        if not include_is_allowed(source, bracket, header)
    ]
    print(*faults, sep="\n", end="\n" if faults else "")
    return not faults


def tidy_flags(command: str) -> list[str]:
    """The flags that decide what a file means, without those that only GCC understands."""
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return [word for word in words if word.startswith(("-D", "-I", "-isystem", "-std="))]


def precompile_usual_headers(flags: list[str]) -> Path:
    """Reading these again for each file would be most of clang-tidy's time."""
    headers = "algorithm chrono cmath filesystem functional map random set sstream fmt/ranges.h"
    source = BUILD / "tidy.h"
    source.write_text("".join(f"#include <{header}>\n" for header in headers.split()))
    precompiled = source.with_suffix(".pch")
    command = ["clang-22", "-xc++-header", "-fpch-instantiate-templates", "-DFMT_SHARED", *flags]
    subprocess.run([*command, source, "-o", precompiled], check=True)
    return precompiled


def translation_units(sources: list[Path], compiled: Iterable[Path]) -> list[Path]:
    """Files that are compiled together are checked together."""
    unit_of = {
        Path(name): unit
        for unit in compiled
        if unit.parent.name == "Unity"
        for _, name in INCLUDE.findall(unit.read_text())
    }
    files = [source.resolve() for source in sources if source.suffix == ".cpp"]
    return sorted({unit_of.get(file, file) for file in files})


def check_tidy(sources: list[Path]) -> bool:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    prefix = os.environ["CONDA_PREFIX"]
    # Kernels are the same text on every SIMD target, so one is enough.
    common = ["-std=c++20", "-DHWY_COMPILE_ONLY_STATIC", f"--gcc-toolchain={prefix}"]
    common.append(f"-isystem{prefix}/include")
    precompiled = precompile_usual_headers(common)

    def tidy(source: Path) -> bool:
        # Examples and the fuzzer are outside this build.
        flags = tidy_flags(commands.get(source, "-Iinclude -Isrc"))
        flags += [*common, "-include-pch", str(precompiled)]
        result = subprocess.run(
            ["clang-tidy", "--quiet", str(source), "--", *flags], capture_output=True, text=True
        )
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(tidy, translation_units(sources, commands))))


def run(*command: str | Path) -> bool:
    return subprocess.run(command).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat, and skip the slow checks")
    parser.add_argument("files", nargs="*", type=Path, help="C++ files to check (default: all)")
    arguments = parser.parse_args()
    os.chdir(ROOT)
    # clang-format would rewrite any other file as if it were C++.
    sources = [f for f in arguments.files or project_files() if f.suffix in (".cpp", ".h")]
    if not sources:
        parser.error("name at least one C++ file; all the Python is checked in any case")

    if arguments.fix:
        results = {
            "clang-format": run("clang-format", "-i", *sources),
            "ruff format": run("ruff", "format", "--quiet"),
            "ruff check": run("ruff", "check", "--quiet", "--fix"),
        }
    else:
        results = {
            "clang-format": run("clang-format", "--dry-run", "--Werror", *sources),
            "ruff format": run("ruff", "format", "--quiet", "--check"),
            "ruff check": run("ruff", "check", "--quiet"),
            "mypy": run("mypy", "--no-error-summary"),
            "layers": check_layers(sources),
            "clang-tidy": check_tidy(sources),
        }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint is clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
