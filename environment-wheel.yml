# What pip builds the wheel with. The libraries that it links travel in the wheel.
name: bitlathe-wheel
channels:
  - conda-forge
dependencies:
  # The oldest C library that the wheel runs on, as manylinux_2_28 asks.
  - sysroot_linux-64=2.28
  - cxx-compiler
  - binutils
  - cmake
  - ninja
  - python=3.12
  - pip
  - libhwy>=1.3
  - tbb-devel
  - cli11
  - nlohmann_json
  - fmt
  - zlib
  - openblas=*=*pthreads*
  - onnxruntime-cpp=1.24.*=*cpu*
  - onnx
  - libprotobuf
  # For ggml's Vulkan back end. The first three were released together: a later glslang writes
  # instructions that this optimiser does not know.
  - glslang=16.3
  - shaderc=2026.2
  - spirv-tools=2026.2
  - spirv-headers
  - libvulkan-headers
  - libvulkan-loader
