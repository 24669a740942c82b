"""Runs one benchmark, or all. A benchmark is a module here with a `run(options)` function."""

import argparse
import importlib
import pkgutil
from pathlib import Path

from bench.support import ROOT, Options

NAMES = sorted(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.name.endswith(("__main__", "support"))
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES, help="default: all")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="the folder of texts and images that docs/performance.md describes",
    )
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument(
        "--gigabytes", type=float, default=10, help="the size of conversion's generated checkpoints"
    )
    arguments = parser.parse_args()
    options = Options(data=arguments.data, only=arguments.only, gigabytes=arguments.gigabytes)
    for name in [arguments.name] if arguments.name else NAMES:
        print(f"\n## {name}\n", flush=True)
        importlib.import_module(f"bench.{name}").run(options)


if __name__ == "__main__":
    main()
