# How ./dev and pip's builds install what they need. The script that reads this sets `root`, the
# source folder, `prefix`, the conda environment, and `build`, the folder that is built with it.
cores=$(getconf _NPROCESSORS_ONLN)

say() { echo "dev: $*" >&2; }
trap 'say "\`$BASH_COMMAND\` failed with status $?; its own message is above"' ERR

# Runs a command while no other ./dev sets up or builds in this checkout. The first argument names
# the lock.
alone() {
  mkdir -p "$root/build"
  (
    flock --nonblock 9 || { say "waiting for another ./dev" && flock 9; }
    "${@:2}" 9>&-
  ) 9>"$root/build/$1.lock"
}

# Prints the path of a program that can create conda environments.
find_installer() {
  command -v micromamba || command -v mamba || command -v conda || {
    local own=$root/build/micromamba platform
    case "$(uname -s)-$(uname -m)" in
      Linux-x86_64) platform=linux-64 ;;
      Linux-aarch64) platform=linux-aarch64 ;;
      *) say "install micromamba, mamba or conda, then run this again" && return 1 ;;
    esac
    if [[ ! -x $own ]]; then
      say "downloading micromamba"
      curl -fsSL --create-dirs -o "$own" \
        "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform" ||
        return 1
      chmod +x "$own"
    fi
    echo "$own"
  }
}

# The environment keeps a copy of each list that it was made from, to notice a change.
installed() { cmp -s "$root/$1" "$prefix/.installed-$1"; }
mark_installed() { cp "$root/$1" "$prefix/.installed-$1"; }

# From the list that the argument names. What was built in an earlier one goes with it.
create_environment() {
  installed "$1" && return
  local installer
  installer=$(find_installer)
  say "creating the environment in $prefix (a few minutes, once)"
  if [[ -d $prefix/conda-meta ]]; then rm -rf "$prefix" "$build"; fi
  "$installer" env create --yes --quiet --prefix "$prefix" --file "$root/$1" >&2
  mark_installed "$1"
}

# conda-forge's llama.cpp is too old to run today's models, so a current one is compiled into a
# folder of its own. The arguments are for CMake. Your own CMAKE_ARGS come last, and may add a GPU
# back end.
compile_llama() {
  installed requirements-llama.txt && return
  say "compiling llama.cpp, which runs language models (10 CPU-minutes or more, once)"
  local options="'-DCMAKE_PROJECT_llama_cpp_INCLUDE=$root/cmake/llama_build_options.cmake'"
  # A wheel in pip's cache may have been built with other options, or for another CPU.
  CMAKE_ARGS="$options -DGGML_RPC=ON -DLLAMA_OPENSSL=OFF $* ${CMAKE_ARGS:-}" \
    CMAKE_BUILD_PARALLEL_LEVEL=$cores \
    python -m pip install --quiet --no-compile --root-user-action=ignore --no-deps --no-cache-dir \
    --upgrade --target "$prefix/llama" -r "$root/requirements-llama.txt" >&2
  mark_installed requirements-llama.txt
}

use_environment() {
  export PATH=$prefix/bin:$PATH CONDA_PREFIX=$prefix CMAKE_PREFIX_PATH=$prefix
  export CC=$prefix/bin/gcc CXX=$prefix/bin/g++ PYTHONNOUSERSITE=1
}
