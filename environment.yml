# Everything that builds, tests and measures bitlathe. ./dev creates it on first use.
name: bitlathe
channels:
  - conda-forge
dependencies:
  # Build
  - cxx-compiler
  - binutils
  - cmake
  - ninja
  - libhwy>=1.3
  - tbb-devel
  - cli11
  - nlohmann_json
  - fmt
  - zlib
  - libblas=*=*openblas
  - libcblas
  - liblapacke
  - openblas
  - nanobind
  - scikit-build-core
  # Runtimes, which are also the tests' oracles. Without "cpu" the solver may pick CUDA builds.
  - llama.cpp=9222=cpu*
  - onnxruntime-cpp=*=*cpu*
  - onnx
  - libprotobuf
  - huggingface_hub
  # Tests, benchmarks and lint
  - python=3.12
  - pip
  - gtest
  - gmock
  - benchmark
  - clang-22  # the compiler headers that clang-tidy needs
  - clang-format=22
  - clang-tools=22
