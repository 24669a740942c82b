#include "bitlathe/hessian.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "bitlathe/quantize.h"
#include "codecs/floats.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "rounding/blas.h"
#include "rounding/hessian_access.h"
#include "rounding/outliers.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

// Larger inputs are as good as infinite: sums of their squares would overflow.
constexpr float kLargestInput = 1e12F;

void shorten_outliers(std::span<float> inputs, std::size_t width) {
  const std::vector<double> energies = relative_energies(inputs, width);
  for (std::size_t row = 0; row < energies.size(); ++row) {
    if (energies[row] <= kOutlierEnergy) continue;
    const auto factor = static_cast<float>(std::sqrt(kOutlierEnergy / energies[row]));
    for (float& value : inputs.subspan(row * width, width)) value *= factor;
  }
}

}  // namespace

// The narrowest bands keep the factor of a diagonal form small.
Hessian::Hessian(std::size_t columns, Form form)
    : band_(form == Form::Full ? columns : std::min(columns, kLongestBlock)) {
  if (columns == 0 || (columns > kMostColumns && form == Form::Full)) {
    fail(columns == 0 ? ErrorCode::InvalidArgument : ErrorCode::LimitExceeded,
         "a Hessian has from 1 to {} columns, not {}", kMostColumns, columns);
  }
  squares_.resize(columns);
  if (form == Form::Full) products_.resize(columns * columns);
}

Hessian Hessian::from_matrix(const TensorData& matrix, std::size_t num_samples,
                             std::size_t num_skipped) {
  const Shape& shape = matrix.shape();
  if (shape.size() != 2 || shape[0] != shape[1])
    fail(ErrorCode::ShapeMismatch, "a Hessian is a square matrix, not of shape {}", shape);
  check_is_float(matrix, "a Hessian");
  check_values(matrix, FLT_MAX, "make a Hessian");
  Hessian hessian(shape[0]);
  dequantize_into(matrix, hessian.products_);
  hessian.samples_ = num_samples;
  hessian.skipped_ = num_skipped;
  for (std::size_t i = 0; i < shape[0]; ++i) {
    hessian.squares_[i] = hessian.at(i, i);
    if (hessian.squares_[i] >= 0) continue;
    fail(ErrorCode::InvalidArgument, "a Hessian's diagonal holds sums of squares, not {} as at {}",
         hessian.at(i, i), i);
  }
  return hessian;
}

void Hessian::update(const TensorData& inputs, const Context& context) {
  if (inputs.shape().empty() || inputs.shape().back() != columns()) {
    fail(ErrorCode::ShapeMismatch, "this Hessian takes inputs of shape [..., {}], not {}",
         columns(), inputs.shape());
  }
  update(dequantize(inputs, context).as_slice<float>(), context);
}

void Hessian::update(std::span<const float> inputs, const Context& context) {
  const std::size_t width = columns();
  if (inputs.size() % width != 0) {
    fail(ErrorCode::ShapeMismatch, "this Hessian takes inputs of {} values, and {} is no multiple",
         width, inputs.size());
  }
  throw_if_cancelled(context);
  std::vector<float> kept;
  HessianAccess::admit(*this, inputs, kept);
  HessianAccess::add_products(*this, kept, context);
}

std::size_t band_width(std::size_t columns, std::size_t widest) {
  const std::size_t bands = divide_up(columns, widest);
  return std::min(columns, round_up(divide_up(columns, bands), kLongestBlock));
}

Hessian HessianAccess::banded(std::size_t columns, std::size_t width) {
  Hessian hessian(columns, Hessian::Form::Diagonal);
  hessian.band_ = width;
  hessian.products_.resize(columns * width);
  return hessian;
}

std::vector<Band> HessianAccess::bands(const Hessian& hessian) {
  std::vector<Band> bands;
  for (std::size_t first = 0; first < hessian.columns(); first += hessian.band_)
    bands.push_back({first, std::min(hessian.band_, hessian.columns() - first)});
  return bands;
}

void HessianAccess::admit(Hessian& hessian, std::span<const float> inputs,
                          std::vector<float>& kept) {
  const std::size_t width = hessian.columns();
  const std::size_t before = kept.size();
  const bool is_full = !hessian.products_.empty();
  if (is_full && kept.empty()) kept.reserve(inputs.size());
  for (; !inputs.empty(); inputs = inputs.subspan(width)) {
    const std::span<const float> row = inputs.first(width);
    if (find_unencodable(row, kLargestInput)) {
      ++hessian.skipped_;
      continue;
    }
    ++hessian.samples_;
    for (std::size_t i = 0; i < width; ++i) hessian.squares_[i] += double{row[i]} * row[i];
    if (is_full) kept.insert(kept.end(), row.begin(), row.end());
  }
  if (kept.size() != before) shorten_outliers(std::span(kept).subspan(before), width);
}

void HessianAccess::emphasize(Hessian& hessian, std::span<const float> input, float weight,
                              std::vector<float>& kept) {
  if (find_unencodable(input, kLargestInput)) return;
  hessian.emphasized_.resize(input.size());
  for (std::size_t i = 0; i < input.size(); ++i) {
    const float value = kept.emplace_back(input[i] * std::sqrt(weight));
    hessian.emphasized_[i] += double{value} * value;
  }
}

void HessianAccess::add_products(Hessian& hessian, std::span<const float> kept,
                                 const Context& context) {
  if (kept.empty()) return;
  const std::size_t width = hessian.columns();
  const std::size_t count = kept.size() / width;
  const std::vector<Band> all = bands(hessian);
  // Square tiles, whatever the thread count. Larger ones are a little faster, but fewer.
  const std::size_t side = width >= 4096 ? 1024 : 512;
  const std::size_t tiles = divide_up(hessian.band_, side);
  parallel_for(context, all.size() * tiles * tiles, 1, [&](std::size_t tile, std::size_t) {
    const Band band = all[tile / tiles / tiles];
    const std::size_t row = tile / tiles % tiles * side;
    const std::size_t column = tile % tiles * side;
    if (row < column || row >= band.size) return;
    const std::size_t rows = std::min(side, band.size - row);
    const float* inputs = &kept[band.first];
    blas::View<float> sums = products(hessian, band);
    sums.data += row * sums.stride + column;
    if (row == column) {
      blas::add_gram(rows, count, {inputs + row, width}, sums);
    } else {
      blas::add_product(1, rows, side, count, {inputs + row, width}, {inputs + column, width},
                        sums);
    }
  });
}

void HessianAccess::scale(Hessian& hessian, std::span<const float> factors) {
  for (std::size_t i = 0; i < hessian.columns(); ++i) {
    hessian.squares_[i] *= factors[i] * factors[i];
    const std::size_t first = i - i % hessian.band_;
    for (std::size_t j = first; j <= i; ++j)
      hessian.products_[i * hessian.band_ + j - first] *= factors[i] * factors[j];
  }
}

void HessianAccess::blend(Hessian& hessian, const Hessian& other, std::size_t samples) {
  const auto weight = static_cast<float>(samples) / static_cast<float>(other.samples_);
  const auto add = [&](auto own, auto others) { return own + weight * others; };
  std::ranges::transform(hessian.squares_, other.squares_, hessian.squares_.begin(), add);
  std::ranges::transform(hessian.products_, other.products_, hessian.products_.begin(), add);
  hessian.emphasized_.resize(std::max(hessian.emphasized_.size(), other.emphasized_.size()));
  std::ranges::transform(hessian.emphasized_, other.emphasized_, hessian.emphasized_.begin(), add);
  hessian.samples_ += samples;
}

void Hessian::merge(const Hessian& other) {
  if (other.columns() != columns() || other.products_.size() != products_.size()) {
    fail(ErrorCode::ShapeMismatch,
         "Hessians must have one size and form to be merged, and these have {} and {} columns",
         columns(), other.columns());
  }
  std::ranges::transform(squares_, other.squares_, squares_.begin(), std::plus());
  std::ranges::transform(products_, other.products_, products_.begin(), std::plus());
  samples_ += other.samples_;
  skipped_ += other.skipped_;
}

TensorData Hessian::matrix() const {
  std::vector<float> values(columns() * columns());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = at(i / columns(), i % columns());
  return {std::move(values), {columns(), columns()}};
}

}  // namespace bitlathe
