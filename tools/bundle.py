"""Copies binaries into a folder with every library that they need, so that the folder stands alone.

The libraries get names of their own, because a process loads only one of each name, and NumPy or
PyTorch may already have brought an older libstdc++ or TBB. Their licences go in `licenses`.
"""

import argparse
import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

# Every Linux has these.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|util))\.so")
# Only the system's copy can unwind a thread that the C library ends. So ours is just for a library
# that needs arithmetic from a release after GCC 7, as Highway does.
LIBGCC = "libgcc_s.so.1"
LATE_GCC_VERSION = re.compile(rb"(?<=\0)GCC_(?=(8|9|\d\d)\.\d\.\d\0)")
# Conda packages that are compiled in, and leave no library to trace.
HEADER_PACKAGES = ("cli11", "nlohmann_json", "spirv-headers", "libvulkan-headers")


class Package(NamedTuple):
    """An installed conda package."""

    name: str
    files: list[str]
    # As it was downloaded, which is before the environment's path is written into its files.
    folder: Path


def conda_packages(prefix: Path) -> list[Package]:
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    return [Package(it["name"], it["files"], Path(it["extracted_package_dir"])) for it in records]


def copy_licences(package: Package, into: Path) -> None:
    into.mkdir(parents=True)
    # These say which release it is, and where its source is.
    for name in ("about.json", "index.json"):
        shutil.copy(package.folder / "info" / name, into)
    for folder in package.folder.glob("*/licenses"):
        shutil.copytree(folder, into, dirs_exist_ok=True)


def libraries_of(binaries: list[Path]) -> dict[str, Path]:
    """Each by the name that it is asked for under."""
    # ggml's back ends have no run path to the libraries beside them.
    beside = {"LD_LIBRARY_PATH": ":".join(str(binary.parent) for binary in binaries)}
    listing = subprocess.check_output(["ldd", *binaries], text=True, env=os.environ | beside)
    if missing := re.findall(r"(\S+) => not found", listing):
        raise SystemExit(f"cannot find {', '.join(sorted(set(missing)))}")
    found = re.findall(r"(\S+) => (/.*) \(0x", listing)
    return {name: Path(path).resolve() for name, path in found if not SYSTEM_LIBRARY.match(name)}


def with_own_versions(binary: bytes) -> bytes:
    """Renames the symbol versions of GCC's libraries, in names of the same length.

    A symbol binds to the first library in the process that has its name and version. So PyTorch's
    libstdc++ would otherwise serve some of our calls, and ours the rest.
    """
    binary = re.sub(rb"(?<=\0)GLIBCXX_(?=\d)", b"OWN_CXX_", binary)
    binary = re.sub(rb"(?<=\0)CXXABI_", b"OWNABI_", binary)
    return LATE_GCC_VERSION.sub(b"OWN_", binary)


def without_unique_symbols(binary: bytes) -> bytes:
    """Makes weak each symbol that the loader would share in the process, whatever its version.

    Two copies of libstdc++ would share the numbers of some locale facets, and crash in streams.
    """
    dynamic_symbols, symbol_bytes, unique, weak = 11, 24, 10, 2
    changed = bytearray(binary)
    # ELF64: where the sections' headers are, the size of one, and their number.
    first, step, count = struct.unpack_from("<Q10xHH", binary, 0x28)
    for header in range(first, first + step * count, step):
        kind, start, size = struct.unpack_from("<4xI16xQQ", binary, header)
        if kind != dynamic_symbols:
            continue
        # A symbol's fifth byte has its binding in the upper half.
        for at in range(start + 4, start + size, symbol_bytes):
            if binary[at] >> 4 == unique:
                changed[at] = weak << 4 | binary[at] & 0xF
    return bytes(changed)


def copy_binary(source: Path, copy: Path, renames: dict[str, str], strip: str, patch: str) -> None:
    # Stripping comes first, as it damages a file that has been patched.
    subprocess.run([strip, "--strip-unneeded", "-o", copy, source], check=True)
    copy.chmod(0o755)
    if not LATE_GCC_VERSION.search(copy.read_bytes()):
        renames = {name: own for name, own in renames.items() if name != LIBGCC}
    copy.write_bytes(without_unique_symbols(with_own_versions(copy.read_bytes())))
    changes = [["--force-rpath", "--set-rpath", "$ORIGIN"]]
    if renames:
        changes.append([word for pair in renames.items() for word in ("--replace-needed", *pair)])
    if copy.name in renames.values():
        changes.append(["--set-soname", copy.name])
    for change in changes:
        subprocess.run([patch, *change, copy], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", nargs="+", type=Path, help="they keep their names")
    parser.add_argument("--into", required=True, type=Path)
    parser.add_argument("--strip", required=True, help="the program")
    parser.add_argument("--patchelf", required=True, help="the program")
    arguments = parser.parse_args()

    libraries = libraries_of(arguments.binaries)
    renames = {name: name.replace(".so", "-bitlathe.so", 1) for name in libraries}
    sources = {renames[name]: path for name, path in libraries.items()}
    sources |= {binary.name: binary for binary in arguments.binaries}

    prefix = Path(os.environ.get("CONDA_PREFIX", "/")).resolve()
    names = {os.path.relpath(path, prefix): name for name, path in sources.items()}
    for package in conda_packages(prefix):
        taken = [file for file in package.files if file in names]
        if not taken and package.name not in HEADER_PACKAGES:
            continue
        if not package.folder.exists():
            raise SystemExit(f"{package.folder} had a licence, and is gone; remove {prefix} too")
        sources |= {names[file]: package.folder / file for file in taken}
        copy_licences(package, arguments.into / "licenses" / package.name)

    for name, source in sources.items():
        copy_binary(source, arguments.into / name, renames, arguments.strip, arguments.patchelf)


if __name__ == "__main__":
    main()
