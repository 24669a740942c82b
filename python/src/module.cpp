#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <cstring>
#include <thread>
#include <utility>

#include "bindings.h"
#include "bitlathe/version.h"

namespace bitlathe::python {
namespace {

using Clock = std::chrono::steady_clock;
// Checking takes the GIL, which a busy Python thread gives up only every few milliseconds.
constexpr std::chrono::milliseconds kSignalInterval(100);

thread_local LongCall* current_call = nullptr;

/// Once Python is exiting, it ends a daemon thread that asks for the GIL by unwinding its stack,
/// which destructors answer with an abort. Such a thread sleeps here instead.
void take_gil(PyThreadState* thread) {
  struct SleepWhenUnwound {
    bool has_returned = false;
    ~SleepWhenUnwound() {
      if (has_returned) return;
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  PyEval_RestoreThread(thread);
  guard.has_returned = true;
}

/// `gomp_parallel` is 0, or the address of that function in the OpenMP runtime whose threads to
/// use.
void make_context(Context* self, int threads, std::uintptr_t gomp_parallel) {
  ContextOptions options{.threads = threads, .should_stop = LongCall::interrupted};
  if (gomp_parallel != 0) {
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    const auto parallel = reinterpret_cast<Parallel>(gomp_parallel);  // NOLINT(*-no-int-to-ptr)
    options.run_on_threads = [parallel](int count, std::function<void()> work) {
      parallel([](void* data) { (*static_cast<std::function<void()>*>(data))(); }, &work,
               static_cast<unsigned>(count), 0);
    };
  }
  new (self) Context(std::move(options));
}

void translate(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;
    // Messages quote names from files, which need not be UTF-8.
    const nb::object message =
        nb::bytes(error.what(), std::strlen(error.what())).attr("decode")("utf-8", "replace");
    const nb::object type = nb::module_::import_("bitlathe._errors").attr("Error");
    PyErr_SetObject(type.ptr(), type(message, nb::cast(error.code()).attr("name")).ptr());
  }
}

void bind_error_codes(nb::module_& module) {
  nb::enum_<ErrorCode> codes(module, "ErrorCode");
#define CODE(name) codes.value(#name, ErrorCode::name)
  // clang-format off
  CODE(InvalidArgument); CODE(Io); CODE(BadFile); CODE(Unsupported); CODE(LimitExceeded);
  CODE(NonFinite); CODE(OutOfRange); CODE(Cancelled); CODE(ShapeMismatch); CODE(TypeMismatch);
  CODE(CastError); CODE(AssertionFailed); CODE(EmptyQuantizationChannels);
  CODE(QuantizationVectorLengthMismatch); CODE(InvalidQuantizationScale);
  CODE(InvalidQuantizationZeroPoint); CODE(MissingQuantizationParams);
  CODE(UnexpectedQuantizationParams); CODE(InvalidQuantizationAxis);
  CODE(QuantizationChannelCountMismatch); CODE(RankStrideMismatch); CODE(StrideOverflow);
  CODE(StorageOffsetOverflow); CODE(ElementCountOverflow); CODE(IndexRankMismatch);
  CODE(IndexOutOfBounds);
  // clang-format on
#undef CODE
}

}  // namespace

LongCall::LongCall()
    : outer_(std::exchange(current_call, this)),
      next_check_(Clock::now() + kSignalInterval),
      thread_(PyEval_SaveThread()) {}

LongCall::~LongCall() {
  take_gil(thread_);
  current_call = outer_;
}

bool LongCall::interrupted() {
  LongCall* const call = current_call;
  if (call == nullptr) return false;
  if (!call->interrupted_ && Clock::now() >= call->next_check_) {
    take_gil(call->thread_);
    call->interrupted_ = PyErr_CheckSignals() != 0;
    call->thread_ = PyEval_SaveThread();
    call->next_check_ = Clock::now() + kSignalInterval;
  }
  return call->interrupted_;
}

}  // namespace bitlathe::python

NB_MODULE(_core, module) {  // NOLINT
  using namespace bitlathe;
  using namespace bitlathe::python;
  // Tensors that other libraries still hold at exit are no fault.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_error_codes(module);
  module.def("version", version).def("simd_target", simd_target);
  nb::class_<Context>(module, "Context")
      .def("__init__", make_context)
      .def_prop_ro("threads", &Context::threads);
  bind_tensors(module);
  bind_commands(module);
}
