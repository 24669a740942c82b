#include "bitlathe/commands.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "bitlathe/culprits.h"

namespace bitlathe::python {
namespace {

template <class Options>
nb::class_<Options> bind_command(nb::module_& module, const char* name, const char* options,
                                 Report (*command)(const Options&, const Context&)) {
  auto type = nb::class_<Options>(module, options).def(nb::init<>());
  module.def(name, command, Long());
  return type;
}

}  // namespace

// An option is one line here, and a keyword of the same name in bitlathe/_commands.py.
void bind_commands(nb::module_& module) {
  nb::class_<Report>(module, "Report").def("to_json", &Report::to_json);

  nb::class_<Cluster>(module, "Cluster")
      .def(nb::init<std::size_t, decltype(Cluster::run)>(), nb::arg("workers"), nb::arg("run"));

  bind_command(module, "quantize_file", "QuantizeFileOptions", quantize_file)
      .def_rw("input", &QuantizeFileOptions::input)
      .def_rw("output", &QuantizeFileOptions::output)
      .def_rw("schemes", &QuantizeFileOptions::schemes)
      .def_rw("granularity", &QuantizeFileOptions::granularity)
      .def_rw("overrides", &QuantizeFileOptions::overrides)
      .def_rw("lora", &QuantizeFileOptions::lora)
      .def_rw("mmproj", &QuantizeFileOptions::mmproj)
      .def_rw("imatrix", &QuantizeFileOptions::imatrix)
      .def_rw("calibration", &QuantizeFileOptions::calibration)
      .def_rw("tokens", &QuantizeFileOptions::tokens)
      .def_rw("calibrations", &QuantizeFileOptions::calibrations)
      .def_rw("context_tokens", &QuantizeFileOptions::context_tokens)
      .def_rw("device", &QuantizeFileOptions::device)
      .def_rw("cluster", &QuantizeFileOptions::cluster)
      .def_rw("smooth", &QuantizeFileOptions::smooth)
      .def_rw("effort", &QuantizeFileOptions::effort)
      .def_rw("sizes", &QuantizeFileOptions::sizes)
      .def_rw("split_size", &QuantizeFileOptions::split_size)
      .def_rw("kv_cache", &QuantizeFileOptions::kv_cache)
      .def_rw("max_memory", &QuantizeFileOptions::max_memory)
      .def_rw("validation", &QuantizeFileOptions::validation)
      .def_rw("max_error", &QuantizeFileOptions::max_error)
      .def_rw("range", &QuantizeFileOptions::range)
      .def_rw("report", &QuantizeFileOptions::report)
      .def_rw("force", &QuantizeFileOptions::force)
      .def_rw("dry_run", &QuantizeFileOptions::dry_run);
  bind_command(module, "compare_files", "CompareFilesOptions", compare_files)
      .def_rw("original", &CompareFilesOptions::original)
      .def_rw("quantized", &CompareFilesOptions::quantized)
      .def_rw("others", &CompareFilesOptions::others)
      .def_rw("data", &CompareFilesOptions::data)
      .def_rw("tokens", &CompareFilesOptions::tokens)
      .def_rw("context_tokens", &CompareFilesOptions::context_tokens)
      .def_rw("device", &CompareFilesOptions::device)
      .def_rw("max_memory", &CompareFilesOptions::max_memory)
      .def_rw("report", &CompareFilesOptions::report);
  bind_command(module, "calibrate_file", "CalibrateFileOptions", calibrate_file)
      .def_rw("inputs", &CalibrateFileOptions::inputs)
      .def_rw("output", &CalibrateFileOptions::output)
      .def_rw("scheme", &CalibrateFileOptions::scheme)
      .def_rw("bins", &CalibrateFileOptions::bins)
      .def_rw("data", &CalibrateFileOptions::data)
      .def_rw("tokens", &CalibrateFileOptions::tokens)
      .def_rw("context_tokens", &CalibrateFileOptions::context_tokens)
      .def_rw("device", &CalibrateFileOptions::device)
      .def_rw("max_memory", &CalibrateFileOptions::max_memory)
      .def_rw("skip_non_finite", &CalibrateFileOptions::skip_non_finite);
  module.def("quantize_part", quantize_part, Long());
  module.def("dequantize_file", dequantize_file, Long());
  module.def("inspect_file", inspect_file, Long());
  module.def("list_schemes", list_schemes);

  module.def("error_to_aim_at", error_to_aim_at);
  module.def("find_culprits",
             [](std::size_t layers, const decltype(CulpritTrials::error_of)& error_of,
                const decltype(CulpritTrials::is_met)& is_met) {
               std::vector<std::pair<std::size_t, double>> found;
               for (const Culprit& it : find_culprits({layers, error_of, is_met}))
                 found.emplace_back(it.layer, it.error);
               return found;
             });
}

}  // namespace bitlathe::python
