#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iosfwd>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/element.h"
#include "bitlathe/error.h"
#include "bitlathe/scheme.h"
#include "bitlathe/tensor_meta.h"

namespace bitlathe {

/// What TensorData::random draws from. As constructed: [0, 1) for floats, the whole range for
/// integers, and a fair coin for Bool.
struct Distribution {
  enum class Kind : std::uint8_t { Default, Bernoulli, Uniform, Normal };

  Kind kind = Kind::Default;
  double first = 0;
  double second = 0;

  static Distribution bernoulli(double probability) { return {Kind::Bernoulli, probability, 0}; }
  /// [low, high), after both are converted to the element type.
  static Distribution uniform(double low, double high) { return {Kind::Uniform, low, high}; }
  static Distribution normal(double mean, double std_dev) { return {Kind::Normal, mean, std_dev}; }

  bool operator==(const Distribution&) const = default;
};

/// x and y are close if |x - y| < max(abs, rel * |x + y|).
class Tolerance {
 public:
  /// 0 <= rel <= 1 and abs >= 0.
  static Tolerance rel_abs(double rel, double abs);
  static Tolerance relative(double rel) { return rel_abs(rel, 0); }
  static Tolerance absolute(double abs) { return rel_abs(0, abs); }
  /// 64 epsilons of a float type, and 16 times its smallest normal number.
  static Tolerance default_for(DType dtype);

  [[nodiscard]] double rel() const noexcept { return rel_; }
  [[nodiscard]] double abs() const noexcept { return abs_; }

  bool operator==(const Tolerance&) const = default;

 private:
  Tolerance(double rel, double abs) : rel_(rel), abs_(abs) {}

  double rel_;
  double abs_;
};

/// A valid TensorMeta and the bytes that it describes, which are owned or borrowed. A copy is deep
/// and owns its bytes.
class TensorData {
 public:
  /// An empty f32 vector.
  TensorData();
  /// The count of values must be the product of `shape`.
  template <Element E>
  TensorData(std::vector<E> values, Shape shape);
  template <Element E>
  TensorData(std::initializer_list<E> values, Shape shape)
      : TensorData(std::vector<E>(values), std::move(shape)) {}

  TensorData(const TensorData& other);
  TensorData(TensorData&& other) noexcept;
  TensorData& operator=(const TensorData& other);
  TensorData& operator=(TensorData&& other) noexcept;
  ~TensorData() = default;

  /// From arrays, vectors or spans nested to any depth, which gives the shape. size_t becomes I64.
  template <class Nested>
  static TensorData from(const Nested& values);
  /// Copies `bytes`, after checking their length and that each Bool is 0 or 1.
  static TensorData from_bytes(std::span<const std::byte> bytes, Shape shape, DType dtype);
  static TensorData from_bytes(std::span<const std::byte> bytes, TensorMeta meta);
  /// Packs ready codes, given as one integer for each element.
  static TensorData quantized(const TensorData& codes, DType dtype, QuantizationParams params);
  template <Element E>
  static TensorData quantized(std::vector<E> codes, Shape shape, DType dtype,
                              QuantizationParams params) {
    return quantized(TensorData(std::move(codes), std::move(shape)), dtype, std::move(params));
  }
  /// Room for a contiguous tensor, aligned to 64 bytes, for the caller to fill.
  static TensorData uninitialized(TensorMeta meta);

  template <Element E = float>
  static TensorData zeros(Shape shape) {
    return full(std::move(shape), E(0));
  }
  template <Element E = float>
  static TensorData ones(Shape shape) {
    return full(std::move(shape), E(1));
  }
  template <Element E>
  static TensorData full(Shape shape, E value) {
    TensorData data = uninitialized(TensorMeta::from_shape(std::move(shape), dtype_of<E>));
    std::ranges::fill(data.as_mut_slice<E>(), value);
    return data;
  }
  /// `engine` is any standard random engine. Equal engines give equal uniform values everywhere.
  template <Element E = float, class Engine>
  static TensorData random(Shape shape, const Distribution& distribution, Engine& engine);

  /// Views of the caller's memory, with any strides and no need for alignment. It must outlive the
  /// view, which `owner` can see to. Packed codes and blocks must be contiguous, at offset 0.
  static TensorData borrow(std::span<const std::byte> storage, TensorMeta meta,
                           std::shared_ptr<const void> owner = nullptr);
  static TensorData borrow_mut(std::span<std::byte> storage, TensorMeta meta,
                               std::shared_ptr<const void> owner = nullptr);
  /// A contiguous read-only view of a vector, array or span.
  template <class Values>
    requires Element<typename Values::value_type>
  static TensorData borrow(const Values& values, Shape shape) {
    using E = typename Values::value_type;
    check_count(values.size(), shape);
    return borrow(std::as_bytes(std::span<const E>(values)),
                  TensorMeta::from_shape(std::move(shape), dtype_of<E>));
  }
  /// The same storage under another description. The view keeps owned bytes alive.
  [[nodiscard]] TensorData view(TensorMeta meta) const;
  [[nodiscard]] TensorData view_mut(TensorMeta meta);

  [[nodiscard]] const TensorMeta& meta() const noexcept { return meta_; }
  [[nodiscard]] const Shape& shape() const noexcept { return meta_.shape(); }
  [[nodiscard]] DType dtype() const noexcept { return meta_.dtype(); }
  [[nodiscard]] std::size_t num_elements() const noexcept { return meta_.numel(); }
  [[nodiscard]] bool is_quantized() const { return meta_.is_quantized(); }
  /// The type, mapping and granularity that the codes and their parameters show.
  [[nodiscard]] Scheme scheme() const;

  /// The whole storage, of which a view may use a part.
  [[nodiscard]] std::span<const std::byte> as_bytes() const;
  [[nodiscard]] std::span<std::byte> as_mut_bytes();
  [[nodiscard]] std::vector<std::byte> into_bytes() &&;

  /// TypeMismatch unless E is exactly the dtype. A slice needs contiguous, aligned elements, or
  /// else CastError.
  template <Element E>
  [[nodiscard]] std::span<const E> as_slice() const {
    return {reinterpret_cast<const E*>(slice_start(dtype_of<E>)), num_elements()};
  }
  template <Element E>
  [[nodiscard]] std::span<E> as_mut_slice() {
    check_writable();
    return {const_cast<E*>(as_slice<E>().data()), num_elements()};
  }
  template <Element E>
  [[nodiscard]] std::vector<E> to_vec() const {
    check_dtype(dtype_of<E>);
    return iter<E>();
  }
  template <Element E>
  [[nodiscard]] std::vector<E> into_vec() && {
    return std::exchange(*this, {}).to_vec<E>();
  }
  /// Each element converted to E, in row-major order; of a quantized tensor, each raw code.
  template <Element E>
  [[nodiscard]] std::vector<E> iter() const {
    const TensorData converted = elements_as(dtype_of<E>);
    const std::span<const E> slice = converted.as_slice<E>();
    return {slice.begin(), slice.end()};
  }
  /// One unpacked code for each element: I8 for signed integers and GGUF blocks, otherwise U8.
  [[nodiscard]] TensorData codes() const;

  /// An owned copy without strides or offset.
  [[nodiscard]] TensorData contiguous(const Context& context = Context::shared()) const;
  /// Overwrites the elements, through any strides, with converted `values` of the same shape.
  void assign(const TensorData& values, const Context& context = Context::shared());

  /// Floats become integers by truncation; what does not fit is an error. Narrowed floats may
  /// overflow. Quantized tensors do not convert.
  [[nodiscard]] TensorData convert_dtype(DType dtype,
                                         const Context& context = Context::shared()) const;
  template <Element E>
  [[nodiscard]] TensorData convert(const Context& context = Context::shared()) const {
    return convert_dtype(dtype_of<E>, context);
  }

  /// quantize() and dequantize() of quantize.h. Here dequantize needs a quantized tensor.
  [[nodiscard]] TensorData with_quantization(const Scheme& scheme,
                                             const Context& context = Context::shared()) const;
  [[nodiscard]] TensorData dequantize(const Context& context = Context::shared()) const;

  /// Each throws AssertionFailed, listing the first five mismatches. assert_eq compares bits, after
  /// converting `other` unless `strict`. The rest read quantized tensors as their values.
  void assert_eq(const TensorData& other, bool strict) const;
  template <Element F = float>
    requires(!std::integral<F>)
  void assert_approx_eq(const TensorData& other,
                        const Tolerance& tolerance = Tolerance::default_for(dtype_of<F>)) const {
    assert_approx_eq_as(dtype_of<F>, other, tolerance);
  }
  void assert_within_range(long double low, long double high) const;
  void assert_within_range_inclusive(long double low, long double high) const;

  /// The bytes of a safetensors file that holds this tensor alone, and back. Nothing that ==
  /// compares is lost. files.h saves and loads files.
  [[nodiscard]] std::vector<std::byte> serialize() const;
  static TensorData deserialize(std::span<const std::byte> bytes);

  /// The meta and the elements. operator<< prints the elements alone.
  [[nodiscard]] std::string debug_string() const;

  /// Shape, dtype, parameters and the elements' bytes, wherever those lie.
  bool operator==(const TensorData& other) const;

 private:
  enum class Access : std::uint8_t { ReadOnly, Writable };

  TensorData(TensorMeta meta, std::span<const std::byte> storage, Access access,
             std::shared_ptr<const void> owner);
  static void check_count(std::size_t count, const Shape& shape);
  static TensorData from_random_bits(TensorMeta meta, const Distribution& distribution,
                                     const std::function<std::uint64_t()>& bits);
  template <class Nested, class E>
  static void flatten(const Nested& values, std::size_t depth, Shape& shape, std::vector<E>& flat);

  void check_dtype(DType dtype) const;
  void check_writable() const;
  [[nodiscard]] const std::byte* slice_start(DType dtype) const;
  [[nodiscard]] TensorData elements_as(DType dtype) const;
  void assert_approx_eq_as(DType dtype, const TensorData& other, const Tolerance& tolerance) const;

  TensorMeta meta_;
  std::span<const std::byte> storage_;
  Access access_ = Access::Writable;
  std::shared_ptr<const void> owner_;
};

std::ostream& operator<<(std::ostream& out, const Distribution& distribution);
std::ostream& operator<<(std::ostream& out, const Tolerance& tolerance);
/// A flat list such as `[1.0, 0.1, NaN, inf]`. A quantized tensor prints its codes and its scheme.
std::ostream& operator<<(std::ostream& out, const TensorData& data);

namespace detail {

template <class T>
struct Nesting {
  using Inner = Nesting<
      std::remove_cvref_t<std::iter_value_t<decltype(std::begin(std::declval<const T&>()))>>>;
  using Leaf = typename Inner::Leaf;
  static constexpr std::size_t kDepth = Inner::kDepth + 1;
};

template <Element E>
struct Nesting<E> {
  using Leaf = E;
  static constexpr std::size_t kDepth = 0;
};

}  // namespace detail

template <Element E>
TensorData::TensorData(std::vector<E> values, Shape shape) {
  check_count(values.size(), shape);
  TensorMeta meta = TensorMeta::from_shape(std::move(shape), dtype_of<E>);
  if constexpr (std::same_as<E, bool>) {
    *this = uninitialized(std::move(meta));
    std::ranges::copy(values, as_mut_slice<bool>().begin());
  } else {
    const auto owner = std::make_shared<std::vector<E>>(std::move(values));
    *this = borrow_mut(std::as_writable_bytes(std::span(*owner)), std::move(meta), owner);
  }
}

template <class Nested, class E>
void TensorData::flatten(const Nested& values, std::size_t depth, Shape& shape,
                         std::vector<E>& flat) {
  if constexpr (Element<Nested>) {
    flat.push_back(values);
  } else {
    if (depth == shape.size()) shape.push_back(std::size(values));
    if (shape[depth] != std::size(values)) {
      throw Error(ErrorCode::ShapeMismatch, "nested rows of one depth must be equally long");
    }
    for (const auto& inner : values) flatten(inner, depth + 1, shape, flat);
  }
}

template <class Nested>
TensorData TensorData::from(const Nested& values) {
  using E = typename detail::Nesting<Nested>::Leaf;
  Shape shape;
  std::vector<E> flat;
  flatten(values, 0, shape, flat);
  shape.resize(detail::Nesting<Nested>::kDepth);
  TensorData data(std::move(flat), std::move(shape));
  if constexpr (std::same_as<E, std::size_t>) return data.convert_dtype(DType::I64);
  return data;
}

template <Element E, class Engine>
TensorData TensorData::random(Shape shape, const Distribution& distribution, Engine& engine) {
  constexpr std::uint64_t kSpan = Engine::max() - Engine::min();
  constexpr int kBits = kSpan == UINT64_MAX ? 64 : std::bit_width(kSpan + 1) - 1;
  const auto bits = [&engine] {
    std::uint64_t word = 0;
    for (int filled = 0; filled < 64;) {
      const std::uint64_t draw = engine() - Engine::min();
      // An engine whose range is no power of two would favour the low values.
      if (std::cmp_greater(std::bit_width(draw), kBits)) continue;
      word |= draw << filled;
      filled += kBits;
    }
    return word;
  };
  return from_random_bits(TensorMeta::from_shape(std::move(shape), dtype_of<E>), distribution,
                          bits);
}

}  // namespace bitlathe
