#!/usr/bin/env bash
# Builds what is published into dist/, and tests each file. ./dev runs this in its environment, and
# gives it the program that creates conda environments.
set -euo pipefail
cd "$(dirname "$0")/.."
installer=$1
work=$PWD/build/dist
platform=manylinux_2_28_$(uname -m)

rm -rf dist "$work"/{source,wheels,archive}
python -m build --quiet --sdist --outdir dist

# Building the wheels from the sdist is its test. ccache spares the later ones all but the module.
mkdir -p "$work/source"
tar -xf dist/*.tar.gz -C "$work/source" --strip-components=1 --touch
export CMAKE_CXX_COMPILER_LAUNCHER=$work/python3.12/bin/ccache CCACHE_DIR=$work/ccache
for version in 3.12 3.11 3.10; do
  [[ -x $work/python$version/bin/pip ]] ||
    "$installer" create --yes --quiet --prefix "$work/python$version" --override-channels \
      --channel conda-forge "python=$version" pip ccache
  echo "dev: building the wheel for Python $version" >&2
  rm -f "$work/source/build/CMakeCache.txt"
  env -u PYTHONPATH "$work/python$version/bin/python" -m pip wheel --quiet --no-deps \
    --wheel-dir "$work/wheels" "$work/source" -Cbuild-dir=build \
    -Ccmake.define.BITLATHE_TOOLCHAIN_FOLDER="$PWD/build/toolchain"
done
# They need no repair. This checks them, and gives them the tag.
auditwheel repair --only-plat --plat "$platform" --wheel-dir dist "$work"/wheels/*.whl

# The archive is the package without its Python.
name=$(basename dist/*.tar.gz .tar.gz)-linux-$(uname -m)
python -m wheel unpack --dest "$work/archive" dist/*abi3*.whl
mv "$work"/archive/*/bitlathe "$work/archive/$name"
rm -r "$work/archive/$name"/{nn,_core.*,*.py,py.typed}
tar -czf "dist/$name.tar.gz" -C "$work/archive" "$name"

python -m pytest -q tests/distribution.py
ls -l dist
