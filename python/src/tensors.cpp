#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <sstream>

#include "bindings.h"
#include "bitlathe/files.h"
#include "bitlathe/hessian.h"
#include "bitlathe/layer_calibration.h"
#include "bitlathe/layers.h"
#include "bitlathe/quantize.h"

namespace bitlathe::python {
namespace {

using AnyArray = nb::ndarray<nb::ro, nb::device::cpu>;
template <class T>
using Flat = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using NumPy = nb::ndarray<nb::numpy, T>;

/// A view of the array's elements as `dtype`, which is as wide as they are.
void borrow(TensorData* self, const AnyArray& array, std::string_view dtype) {
  Shape shape;
  Shape strides;
  std::size_t reach = 1;
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    shape.push_back(array.shape(axis));
    strides.push_back(shape.back() > 1 ? static_cast<std::size_t>(array.stride(axis)) : 0);
    reach += strides.back() * (shape.back() - 1);
  }
  const std::size_t bytes = array.size() == 0 ? 0 : reach * array.itemsize();
  new (self) TensorData(TensorData::borrow(
      {static_cast<const std::byte*>(array.data()), bytes},
      TensorMeta::from_shape_and_strides(shape, strides, 0, dtype_from_name(dtype)),
      std::make_shared<AnyArray>(array)));
}

/// The array takes over the F32 tensor.
NumPy<float> to_array(TensorData tensor) {
  auto* held = new TensorData(std::move(tensor));
  const nb::capsule owner(held, [](void* it) noexcept { delete static_cast<TensorData*>(it); });
  const std::vector<std::int64_t> strides(held->meta().strides().begin(),
                                          held->meta().strides().end());
  return {held->as_mut_bytes().data(), strides.size(), held->shape().data(), owner, strides.data()};
}

template <class T>
NumPy<const T> view_of(std::span<const T> values) {
  return NumPy<const T>(values.data(), {values.size()});
}

template <class T>
std::vector<T> to_vector(const Flat<T>& array) {
  return {array.data(), array.data() + array.size()};
}

nb::bytes to_bytes(const std::vector<std::byte>& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

template <class T>
std::string printed(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

/// Runs `work` as a LongCall, and gives its result to NumPy.
template <class Work>
NumPy<float> floats_from(const Work& work) {
  return to_array([&] {
    const LongCall call;
    return work();
  }());
}

void bind_data(nb::module_& module) {
  using Params = QuantizationParams;
  nb::class_<Scheme>(module, "Scheme")
      .def(nb::new_(&Scheme::parse))
      .def_prop_ro("dtype", [](const Scheme& it) { return dtype_name(it.dtype); })
      .def_prop_ro("granularity", [](const Scheme& it) { return it.granularity.name(); })
      .def_prop_ro("name", &Scheme::name);
  nb::class_<Params>(module, "Params")
      .def("__init__",
           [](Params* self, const Flat<float>& scales, const Flat<std::int32_t>& zero_points,
              const Flat<float>& offsets, const Scheme& scheme) {
             new (self) Params{to_vector(scales), to_vector(zero_points), scheme.granularity,
                               to_vector(offsets)};
           })
      .def_prop_ro("scales", [](const Params& it) { return view_of<float>(it.scales); })
      .def_prop_ro("zero_points",
                   [](const Params& it) { return view_of<std::int32_t>(it.zero_points); })
      .def_prop_ro("offsets", [](const Params& it) { return view_of<float>(it.offsets); })
      .def_ro("scale_divisor", &Params::scale_divisor)
      .def_prop_ro("axis", [](const Params& it) { return it.granularity.axis; })
      .def_prop_ro("granularity", [](const Params& it) { return it.granularity.name(); });
  nb::class_<TensorData>(module, "Tensor")
      .def("__init__", borrow)
      .def_static("from_codes",
                  [](const TensorData& codes, const Scheme& scheme, const Params& params) {
                    return TensorData::quantized(codes, scheme.dtype, params);
                  })
      .def_static("deserialize",
                  [](const nb::bytes& bytes) { return TensorData::deserialize(span_of(bytes)); })
      .def("serialize", [](const TensorData& it) { return to_bytes(it.serialize()); })
      .def_prop_ro("shape", &TensorData::shape)
      .def_prop_ro("dtype", [](const TensorData& it) { return dtype_name(it.dtype()); })
      .def_prop_ro("is_quantized", &TensorData::is_quantized)
      .def_prop_ro("scheme", &TensorData::scheme)
      .def_prop_ro("params",
                   [](const TensorData& it) {
                     return it.meta().quantization() ? &*it.meta().quantization() : nullptr;
                   })
      .def_prop_ro("storage",
                   [](TensorData& it) {
                     return NumPy<std::uint8_t>(it.as_mut_bytes().data(), {it.as_bytes().size()});
                   })
      .def("codes", &TensorData::codes, Long())
      .def("equals", &TensorData::operator==, Long());

  module.def("quantize",
             nb::overload_cast<const TensorData&, const Scheme&, const Context&>(quantize), Long());
  module.def("quantize",
             nb::overload_cast<const TensorData&, const Scheme&, Params, const Context&>(quantize),
             Long());
  module.def("dequantize", [](const TensorData& tensor, const Context& context) {
    return floats_from([&] { return dequantize(tensor, context); });
  });
  module.def("measure_error", measure_error, Long());
  nb::class_<ErrorMeasures>(module, "ErrorMeasures")
      .def_prop_ro("count", &ErrorMeasures::count)
      .def_prop_ro("l1_loss", &ErrorMeasures::l1_loss)
      .def_prop_ro("relative_l1_loss", &ErrorMeasures::relative_l1_loss)
      .def_prop_ro("rmse", &ErrorMeasures::rmse)
      .def_prop_ro("relative_rmse", &ErrorMeasures::relative_rmse)
      .def_prop_ro("snr_db", &ErrorMeasures::snr_db)
      .def_prop_ro("max_error", &ErrorMeasures::max_error)
      .def_prop_ro("cosine", &ErrorMeasures::cosine)
      .def_prop_ro("share_clipped", &ErrorMeasures::share_clipped);

  module.def("load_tensors", load_tensors, Long());
  module.def(
      "save_tensors",
      [](const std::filesystem::path& path, const std::map<std::string, const TensorData*>& tensors,
         const Context& context) {
        NamedTensors views;
        for (const auto& [name, it] : tensors) views.emplace(name, it->view(it->meta()));
        save_tensors(path, views, context);
      },
      Long());
}

void bind_calibration(nb::module_& module) {
  using Data = CalibrationData;
  nb::class_<Data>(module, "Statistics")
      .def("__init__",
           [](Data* self, std::size_t bins, bool skip_non_finite) {
             new (self) Data({bins, skip_non_finite ? NonFinite::Skip : NonFinite::Refuse});
           })
      .def("update", nb::overload_cast<const TensorData&, const Context&>(&Data::update), Long())
      .def("merge", &Data::merge)
      .def_prop_ro("num_samples", &Data::num_samples)
      .def_prop_ro("num_skipped", &Data::num_skipped)
      .def_prop_ro("min", &Data::min)
      .def_prop_ro("max", &Data::max)
      .def_prop_ro("mean", &Data::mean)
      .def_prop_ro("std_dev", &Data::std_dev)
      .def("histogram", &Data::histogram)
      .def("percentile", &Data::percentile)
      .def("range",
           [](const Data& it, std::string_view method, const Scheme& scheme) {
             const Range range = it.range(RangeMethod::parse(method), scheme);
             return std::pair(range.min, range.max);
           })
      .def("params",
           [](const Data& it, std::string_view method, const Scheme& scheme) {
             return it.params(RangeMethod::parse(method), scheme);
           })
      .def("describe", printed<Data>)
      .def("equals", &Data::operator==)
      .def("serialize", [](const Data& it) { return to_bytes(it.serialize()); })
      .def_static("deserialize",
                  [](const nb::bytes& bytes) { return Data::deserialize(span_of(bytes)); });
  nb::class_<Histogram>(module, "Histogram")
      .def_ro("start", &Histogram::start)
      .def_ro("bin_width", &Histogram::bin_width)
      .def_ro("counts", &Histogram::counts);
  nb::class_<Hessian>(module, "Hessian")
      .def(nb::init<std::size_t>())
      .def_static("from_matrix", Hessian::from_matrix)
      .def("update", nb::overload_cast<const TensorData&, const Context&>(&Hessian::update), Long())
      .def("merge", &Hessian::merge)
      .def_prop_ro("columns", &Hessian::columns)
      .def_prop_ro("num_samples", &Hessian::num_samples)
      .def_prop_ro("num_skipped", &Hessian::num_skipped)
      .def("matrix", [](const Hessian& it) { return to_array(it.matrix()); })
      .def(
          "quantize",
          [](const Hessian& it, const TensorData& matrix, const Scheme& scheme,
             const Context& context) { return quantize(matrix, scheme, it, context); },
          Long());
  module.def("load_statistics", load_statistics, Long());
  module.def("save_statistics", save_statistics);
}

template <class Layer>
nb::class_<Layer> bind_layer(nb::module_& module, const char* name) {
  return nb::class_<Layer>(module, name)
      .def("forward",
           [](const Layer& it, const TensorData& input, const Context& context) {
             return floats_from([&] { return it.forward(input, context); });
           })
      .def("with_steps", &Layer::with_steps)
      .def("weight", &Layer::weight, Long())
      .def_prop_ro("byte_size", &Layer::byte_size);
}

void bind_products(nb::module_& module) {
  nb::enum_<Activations>(module, "Activations")
      .value("exact", Activations::Exact)
      .value("int7", Activations::Int7)
      .value("int8", Activations::Int8);
  nb::enum_<WeightLayout>(module, "WeightLayout")
      .value("inputs_by_outputs", WeightLayout::InputsByOutputs)
      .value("outputs_by_inputs", WeightLayout::OutputsByInputs);
  nb::class_<PackedWeights>(module, "PackedWeights")
      .def(nb::init<const TensorData&, WeightLayout, const Context&>(), Long());
  module.def("matmul", [](const TensorData& left, const PackedWeights& right,
                          Activations activations, const Context& context) {
    return floats_from([&] { return quantized_matmul(left, right, activations, context); });
  });
  module.def("dot",
             nb::overload_cast<const TensorData&, const TensorData&, const Context&>(quantized_dot),
             Long());

  module.def("layer_granularity", [](const Scheme& scheme, std::size_t rank) {
    return layer_granularity(scheme.dtype, rank).name();
  });
  using Bias = std::optional<TensorData>;
  using Pair = std::array<std::size_t, 2>;
  nb::class_<LayerOptions>(module, "LayerOptions").def(nb::init<Scheme, Activations>());
  nb::class_<ConvGeometry>(module, "ConvGeometry").def(nb::init<Pair, Pair, Pair, std::size_t>());
  nb::class_<LayerSteps>(module, "LayerSteps")
      .def("__init__", [](LayerSteps* self, Activations activations,
                          const Flat<float>& input_scales, const Flat<float>& output_scales,
                          const Flat<float>& bias, float lowest, float highest) {
        new (self) LayerSteps{activations,
                              to_vector(input_scales),

                              to_vector(output_scales),
                              to_vector(bias),
                              lowest,
                              highest};
      });
  nb::class_<LayerCalibration>(module, "LayerCalibration")
      .def(nb::init<const TensorData&, std::size_t>())
      .def(
          "update",
          [](LayerCalibration& it, const Flat<float>& vectors, const Context& context) {
            it.update({vectors.data(), vectors.size()}, context);
          },
          Long())
      .def("fit", &LayerCalibration::fit, Long());
  nb::class_<FittedLayer>(module, "FittedLayer")
      .def_ro("weight", &FittedLayer::weight)
      .def_ro("input_scales", &FittedLayer::input_scales)
      .def_ro("bias_correction", &FittedLayer::bias_correction);
  bind_layer<QuantizedLinear>(module, "Linear")
      .def(
          "rows",
          [](const QuantizedLinear& it, const Flat<std::int64_t>& outputs, const Context& context) {
            return floats_from([&] { return it.rows({outputs.data(), outputs.size()}, context); });
          })
      .def("recur",
           [](const QuantizedLinear& it, const TensorData& gates, const TensorData& state,
              const std::vector<std::size_t>& batch_sizes, bool is_lstm, bool backwards,
              const Context& context) {
             using enum Recurrence::Cell;
             const Recurrence recurrence = {is_lstm ? Lstm : Gru, it, batch_sizes, backwards};
             return floats_from([&] { return recurrence.forward(gates, state, context); });
           })
      .def(nb::init<const TensorData&, const Bias&, const LayerOptions&, const Context&>(),
           nb::arg("weight"), nb::arg("bias").none(), nb::arg("options"), nb::arg("context"),
           Long());
  bind_layer<QuantizedConv2d>(module, "Conv2d")
      .def(nb::init<const TensorData&, const Bias&, const ConvGeometry&, const LayerOptions&,
                    const Context&>(),
           nb::arg("weight"), nb::arg("bias").none(), nb::arg("geometry"), nb::arg("options"),
           nb::arg("context"), Long());
}

}  // namespace

void bind_tensors(nb::module_& module) {
  bind_data(module);
  bind_calibration(module);
  bind_products(module);
}

}  // namespace bitlathe::python
