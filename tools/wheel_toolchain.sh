#!/usr/bin/env bash
# Installs what pip builds the wheel with, into the folder that the argument names: a compiler, the
# libraries, and a llama.cpp for any CPU and any GPU with a Vulkan driver.
set -Eeuo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
prefix=$1
build=$root/build/wheel
source "$root/tools/setup.sh"

install() {
  create_environment environment-wheel.yml
  use_environment
  # The pip that runs this hides every package but its own build tools.
  unset PYTHONPATH
  # OpenMP would be a second copy beside PyTorch's. BINDIR is where the back ends go.
  compile_llama -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DGGML_VULKAN=ON \
    -DGGML_OPENMP=OFF -DLLAVA_BUILD=OFF -DCMAKE_INSTALL_BINDIR=lib -DCMAKE_INSTALL_LIBDIR=lib
}
alone toolchain install
