// llama.cpp's start and its errors, and the device that ggml computes on.
#pragma once

#include <ggml-cpp.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace bitlathe {

/// Also forgets the errors that llama.cpp has logged on this thread.
void start_llama();
/// Without a reason, the first error that was logged since then.
[[noreturn]] void fail_to_run(std::string_view reason = {});

/// `name` is as LlamaModel::Options has it.
ggml_backend_dev_t find_device(const std::string& name);
ggml_backend_dev_t cpu_device();

/// A back end may be a library that ggml loads, so its functions are reached by name.
template <class Function>
Function backend_function(ggml_backend_reg_t backend, const char* name) {
  return reinterpret_cast<Function>(ggml_backend_reg_get_proc_address(backend, name));
}

[[noreturn]] void fail_to_allocate(ggml_backend_dev_t device, std::string_view what);

/// For the descriptions of that many tensors, and not their values.
ggml_context_ptr make_ggml_context(std::size_t tensors, std::size_t more_bytes = 0);

/// A tensor that has memory of its own on a device.
struct DeviceTensor {
  /// With the name and shape of `model`.
  DeviceTensor(ggml_backend_dev_t device, const ggml_tensor& model, ggml_type type);

  ggml_context_ptr context;
  ggml_tensor* tensor;
  ggml_backend_buffer_ptr buffer;
};

}  // namespace bitlathe
