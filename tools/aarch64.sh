#!/usr/bin/env bash
# ./dev aarch64: cross-builds the library, and tests it under qemu. All that it fetches goes in
# build/. oneTBB and GoogleTest come from Debian's arm64 packages, so it needs Debian's apt.
set -euo pipefail
installer=$1
cd "$(dirname "$0")/.."
kit=$PWD/build/aarch64-kit
libraries=$kit/debian/usr/lib/aarch64-linux-gnu

create() { "$installer" create --yes --quiet --override-channels --channel conda-forge "$@"; }
apt_for_arm() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State::Lists="$kit/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$kit/cache" "$@"
}

if [[ ! -f $kit/complete ]]; then
  rm -rf "$kit" && mkdir -p "$kit/lists/partial" "$kit/cache"
  create --prefix "$kit/host" gxx_linux-aarch64 'sysroot_linux-aarch64>=2.34' qemu-execve-aarch64
  CONDA_SUBDIR=linux-aarch64 CONDA_OVERRIDE_GLIBC=2.34 create --prefix "$kit/target" 'libhwy>=1.3' fmt zlib
  apt_for_arm update
  (cd "$kit/cache" && apt_for_arm download libtbb-dev libtbb12 libtbbmalloc2 libtbbbind-2-5 libgtest-dev libgmock-dev)
  for package in "$kit"/cache/*.deb; do dpkg-deb --extract "$package" "$kit/debian"; done
  # Headers alone, and so the same for every CPU.
  cp -r "$CONDA_PREFIX"/include/{CLI,nlohmann} "$kit/target/include"
  cp -r --dereference "$CONDA_PREFIX"/share/cmake/{CLI11,nlohmann_json} "$kit/target/lib/cmake"
  touch "$kit/complete"
fi

export PATH=$PATH:$kit/host/bin QEMU_LD_PREFIX=$kit/host/aarch64-conda-linux-gnu/sysroot
export QEMU_SET_ENV=LD_LIBRARY_PATH=$kit/target/lib:$libraries
CMAKE_PREFIX_PATH=$kit/target:$kit/debian/usr:$libraries/cmake \
  cmake --preset aarch64 --log-level=WARNING -DCMAKE_IGNORE_PREFIX_PATH="$CONDA_PREFIX"
cmake --build build/aarch64 --target bitlathe_cli bitlathe_tests -j "$(getconf _NPROCESSORS_ONLN)"
qemu-execve-aarch64 build/aarch64/bitlathe --version
qemu-execve-aarch64 build/aarch64/bitlathe_tests --gtest_brief=1
python tests/same_bytes.py qemu-execve-aarch64 build/aarch64/bitlathe
