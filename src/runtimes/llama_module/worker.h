#pragma once

#include <memory>

#include "runtimes/llama_model.h"
#include "runtimes/llama_module/device.h"

namespace bitlathe {

/// What `device` cannot compute is left to `threads` of the CPU.
std::unique_ptr<LlamaWorker> make_device_worker(ggml_backend_dev_t device, int threads,
                                                const Context& context);

}  // namespace bitlathe
