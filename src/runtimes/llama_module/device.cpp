#include "runtimes/llama_module/device.h"

#include <fmt/ranges.h>
#include <ggml-rpc.h>
#include <llama.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "core/fail.h"
#include "core/shared_library.h"
#include "core/text.h"
#include "runtimes/installation.h"

namespace bitlathe {
namespace {

constexpr std::string_view kRemotePrefix = "rpc:";

thread_local std::string first_error;

ggml_backend_dev_t remote_device(const std::string& address) {
  ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
  if (rpc == nullptr) {
    fail(ErrorCode::Unsupported,
         "this llama.cpp was built without its RPC back end; build it with -DGGML_RPC=ON");
  }
  const auto add_server =
      backend_function<decltype(&ggml_backend_rpc_add_server)>(rpc, "ggml_backend_rpc_add_server");
  ggml_backend_reg_t server = add_server(address.c_str());
  if (server == nullptr) {
    fail(ErrorCode::Io, "no device answers at {}; start llama.cpp's RPC server there", address);
  }
  return ggml_backend_reg_dev_get(server, 0);
}

/// A portable ggml has a library for each kind of CPU and GPU, and picks those that suit the
/// machine. Left to itself it would look for them in the current folder, which may be a stranger's
/// download.
void load_backends() {
  if (cpu_device() != nullptr) return;
  const std::filesystem::path folder =
      library_holding(reinterpret_cast<const void*>(&ggml_backend_load_all_from_path))
          .parent_path();
  ggml_backend_load_all_from_path(folder.c_str());
  if (cpu_device() == nullptr) {
    fail(ErrorCode::Unsupported, "{} has none of llama.cpp's libraries for this CPU; {}",
         folder.string(), kInstallAgain);
  }
}

}  // namespace

void start_llama() {
  static std::once_flag once;
  std::call_once(once, [] {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
          if (level == GGML_LOG_LEVEL_ERROR && first_error.empty())
            first_error.assign(text, std::strcspn(text, "\n"));
        },
        nullptr);
    load_backends();
    llama_backend_init();
  });
  first_error.clear();
}

void fail_to_run(std::string_view reason) {
  fail(ErrorCode::Unsupported,
       "llama.cpp cannot run this model: {}; quantizing it without calibration does not need to",
       reason.empty() ? first_error : reason);
}

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

ggml_backend_dev_t find_device(const std::string& name) {
  const std::string wanted = lower_case(name);
  if (wanted.empty() || wanted == "auto") {
    for (const auto type : {GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU}) {
      if (ggml_backend_dev_t device = ggml_backend_dev_by_type(type)) return device;
    }
    return cpu_device();
  }
  if (wanted.starts_with(kRemotePrefix)) return remote_device(name.substr(kRemotePrefix.size()));
  if (ggml_backend_dev_t device = ggml_backend_dev_by_name(name.c_str())) return device;
  std::vector<std::string_view> names(ggml_backend_dev_count());
  for (std::size_t i = 0; i < names.size(); ++i)
    names[i] = ggml_backend_dev_name(ggml_backend_dev_get(i));
  fail(ErrorCode::InvalidArgument,
       "there is no device \"{}\"; choose auto, {} or rpc:HOST:PORT. A GPU needs its Vulkan "
       "driver and pip's build of bitlathe, or a llama.cpp that was built for it",
       name, fmt::join(names, ", "));
}

void fail_to_allocate(ggml_backend_dev_t device, std::string_view what) {
  fail(ErrorCode::LimitExceeded, "the device {} has too little memory for {}; {}",
       ggml_backend_dev_name(device), what,
       device == cpu_device() ? "close other programs, or lower --max-memory or --context"
                              : "lower --context, or give --device cpu");
}

ggml_context_ptr make_ggml_context(std::size_t tensors, std::size_t more_bytes) {
  return ggml_context_ptr(ggml_init({.mem_size = tensors * ggml_tensor_overhead() + more_bytes,
                                     .mem_buffer = nullptr,
                                     .no_alloc = true}));
}

DeviceTensor::DeviceTensor(ggml_backend_dev_t device, const ggml_tensor& model, ggml_type type)
    : context(make_ggml_context(1)),
      tensor(
          ggml_set_name(ggml_new_tensor(context.get(), type, GGML_MAX_DIMS, model.ne), model.name)),
      buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(),
                                                      ggml_backend_dev_buffer_type(device))) {
  if (!buffer) fail_to_allocate(device, model.name);
}

}  // namespace bitlathe
