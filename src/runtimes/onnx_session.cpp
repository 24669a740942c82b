#include "runtimes/onnx_session.h"

#include <onnxruntime_c_api.h>

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/parallel.h"

namespace bitlathe::onnx {
namespace {

constexpr auto kTypeCodes = std::to_array<std::pair<DType, int>>({{DType::F32, 1},
                                                                  {DType::U8, 2},
                                                                  {DType::I8, 3},
                                                                  {DType::U16, 4},
                                                                  {DType::I16, 5},
                                                                  {DType::I32, 6},
                                                                  {DType::I64, 7},
                                                                  {DType::Bool, 9},
                                                                  {DType::F16, 10},
                                                                  {DType::F64, 11},
                                                                  {DType::U32, 12},
                                                                  {DType::U64, 13},
                                                                  {DType::BF16, 16}});

const OrtApi& api() {
  static const OrtApi* const loaded = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (loaded == nullptr) {
    fail(ErrorCode::Unsupported, "ONNX Runtime {} is older than the one bitlathe was built with",
         OrtGetApiBase()->GetVersionString());
  }
  return *loaded;
}

void check(OrtStatus* status) {
  if (status == nullptr) return;
  std::string message = api().GetErrorMessage(status);
  api().ReleaseStatus(status);
  message.erase(message.find_last_not_of(" \n") + 1);
  std::ranges::replace(message, '\n', ' ');
  fail(ErrorCode::BadFile, "ONNX Runtime says: {}", message);
}

/// Owns what `create` makes through its last argument.
template <class T, class Create, class... Args>
std::shared_ptr<T> make(void (*release)(T*), Create create, Args... arguments) {
  T* made = nullptr;
  check(create(arguments..., &made));
  return {made, release};
}

/// Never released: a host program may still have sessions when statics are destroyed.
OrtEnv* environment() {
  static OrtEnv* const shared = [] {
    OrtEnv* made = nullptr;
    check(api().CreateEnv(ORT_LOGGING_LEVEL_FATAL, "bitlathe", &made));
    check(api().DisableTelemetryEvents(made));
    return made;
  }();
  return shared;
}

std::shared_ptr<OrtSessionOptions> options_for(const Context& context) {
  throw_if_cancelled(context);
  environment();
  auto options = make(api().ReleaseSessionOptions, api().CreateSessionOptions);
  check(api().SetIntraOpNumThreads(options.get(), context.threads()));
  check(api().SetSessionLogSeverityLevel(options.get(), ORT_LOGGING_LEVEL_FATAL));
  // Between runs the cores are ours.
  check(api().AddSessionConfigEntry(options.get(), "session.force_spinning_stop", "1"));
  // It would plan one more block of memory for each new shape.
  check(api().DisableMemPattern(options.get()));
  return options;
}

TensorData view_of(const std::shared_ptr<OrtValue>& value, const std::string& name) {
  const auto info =
      make(api().ReleaseTensorTypeAndShapeInfo, api().GetTensorTypeAndShape, value.get());
  ONNXTensorElementDataType code = {};
  std::size_t rank = 0;
  check(api().GetTensorElementType(info.get(), &code));
  check(api().GetDimensionsCount(info.get(), &rank));
  std::vector<std::int64_t> sizes(rank);
  check(api().GetDimensions(info.get(), sizes.data(), rank));
  const std::optional<DType> dtype = dtype_of_code(code);
  if (!dtype) fail(ErrorCode::Unsupported, "\"{}\" is not a tensor of plain numbers", name);
  void* data = nullptr;
  check(api().GetTensorMutableData(value.get(), &data));
  const TensorMeta meta = TensorMeta::from_shape({sizes.begin(), sizes.end()}, *dtype);
  return TensorData::borrow({static_cast<const std::byte*>(data), meta.byte_size()}, meta, value);
}

}  // namespace

std::optional<DType> dtype_of_code(int code) {
  const auto found = std::ranges::find(kTypeCodes, code, &std::pair<DType, int>::second);
  return found == kTypeCodes.end() ? std::nullopt : std::optional(found->first);
}

int code_of_dtype(DType dtype) {
  const auto found = std::ranges::find(kTypeCodes, dtype, &std::pair<DType, int>::first);
  if (found == kTypeCodes.end()) fail(ErrorCode::TypeMismatch, "ONNX has no {}", dtype_name(dtype));
  return found->second;
}

Session::Session(const std::filesystem::path& path, const Context& context)
    : session_(make(api().ReleaseSession, api().CreateSession, environment(), path.c_str(),
                    options_for(context).get())),
      context_(&context) {}

Session::Session(const ModelImage& image, const Context& context) : context_(&context) {
  const auto options = options_for(context);
  for (const auto& [name, bytes] : image.files) {
    const char* file = name.c_str();
    char* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
    const std::size_t size = bytes.size();
    check(api().AddExternalInitializersFromFilesInMemory(options.get(), &file, &data, &size, 1));
  }
  session_ = make(api().ReleaseSession, api().CreateSessionFromArray, environment(),
                  image.proto.data(), image.proto.size(), options.get());
}

std::vector<TensorData> Session::run(const Sample& sample,
                                     std::span<const std::string> outputs) const {
  throw_if_cancelled(*context_);
  if (outputs.empty()) return {};
  const auto memory = make(api().ReleaseMemoryInfo, api().CreateCpuMemoryInfo, OrtDeviceAllocator,
                           OrtMemTypeDefault);
  std::vector<std::shared_ptr<OrtValue>> owned;
  std::vector<const OrtValue*> inputs;
  std::vector<const char*> names;
  for (const auto& [name, tensor] : sample) {
    const std::vector<std::int64_t> sizes(tensor.shape().begin(), tensor.shape().end());
    const std::span<const std::byte> bytes = tensor.as_bytes();
    owned.push_back(make(api().ReleaseValue, api().CreateTensorWithDataAsOrtValue, memory.get(),
                         const_cast<std::byte*>(bytes.data()), bytes.size(), sizes.data(),
                         sizes.size(),
                         static_cast<ONNXTensorElementDataType>(code_of_dtype(tensor.dtype()))));
    inputs.push_back(owned.back().get());
    names.push_back(name.c_str());
  }
  for (const std::string& name : outputs) names.push_back(name.c_str());
  std::vector<OrtValue*> results(outputs.size());
  check(api().Run(session_.get(), nullptr, names.data(), inputs.data(), inputs.size(),
                  &names[inputs.size()], outputs.size(), results.data()));
  for (OrtValue* result : results) owned.emplace_back(result, api().ReleaseValue);
  std::vector<TensorData> views;
  views.reserve(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    views.push_back(view_of(owned[inputs.size() + i], outputs[i]));
  }
  return views;
}

}  // namespace bitlathe::onnx
