// Banded Hessians, and the steps of Hessian::update for callers that have the products summed
// elsewhere.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bitlathe/hessian.h"
#include "rounding/blas.h"

namespace bitlathe {

/// In values. Every type's block divides it, so none lies in two bands.
inline constexpr std::size_t kLongestBlock = 256;

/// Neighbouring columns.
struct Band {
  std::size_t first;
  std::size_t size;
};

/// The width of the fewest equal bands of at most `widest` columns, in whole blocks of any type.
/// The last band may be narrower.
std::size_t band_width(std::size_t columns, std::size_t widest);

struct HessianAccess {
  /// A cheaper, block-diagonal form: columns of different bands count as uncorrelated, so errors
  /// are fed back within their band.
  static Hessian banded(std::size_t columns, std::size_t width);
  static std::vector<Band> bands(const Hessian& hessian);

  /// Counts a batch of inputs, and appends to `kept` the rows whose products are still to be added.
  static void admit(Hessian& hessian, std::span<const float> inputs, std::vector<float>& kept);
  /// Likewise appends an input that is to count `weight` times more. It stands for inputs that
  /// every text has, so it is damped far less than the others, which are a mere sample.
  static void emphasize(Hessian& hessian, std::span<const float> input, float weight,
                        std::vector<float>& kept);
  /// What such inputs add to a diagonal entry.
  static double emphasized(const Hessian& hessian, std::size_t column) {
    return hessian.emphasized_.empty() ? 0 : hessian.emphasized_[column];
  }
  static void add_products(Hessian& hessian, std::span<const float> kept, const Context& context);
  /// The band's square, of which the lower triangle is in use.
  static blas::View<float> products(Hessian& hessian, Band band) {
    return {&hessian.products_[band.first * hessian.band_], hessian.band_};
  }

  /// As if each column of the inputs had been multiplied by its factor. None may be emphasized.
  static void scale(Hessian& hessian, std::span<const float> factors);

  /// Adds all that `other` has seen, weighted to count as that many samples.
  static void blend(Hessian& hessian, const Hessian& other, std::size_t samples);
};

}  // namespace bitlathe
