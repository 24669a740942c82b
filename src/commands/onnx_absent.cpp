// Stands in for commands/onnx/ in a build without ONNX, and in the Python module.
#ifndef BITLATHE_HAVE_ONNX

#include "commands/onnx/graph_commands.h"
#include "core/fail.h"
#include "runtimes/installation.h"

namespace bitlathe::onnx {
namespace {

[[noreturn]] void fail_missing() {
  fail(ErrorCode::Unsupported, "this build of bitlathe leaves out ONNX; {}", kInstallAgain);
}

}  // namespace

Report quantize_model(const Recipe&, const Context&) { fail_missing(); }
Report inspect_model(const std::string&, const Context&) { fail_missing(); }
Report compare_models(const CompareFilesOptions&, const Context&) { fail_missing(); }
NamedStatistics gather_statistics(const CalibrateFileOptions&, const Context&) { fail_missing(); }

}  // namespace bitlathe::onnx

#endif
