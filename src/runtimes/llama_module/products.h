// Products of a weight and rows of floats: which rows meet which matrix, and computing them by
// BLAS.
#pragma once

#include <ggml.h>

#include <cstddef>
#include <span>

#include "runtimes/llama_model.h"

namespace bitlathe {

/// Widens one or more whole rows of any type.
void rows_to_float(ggml_type type, const void* rows, std::span<float> out);

/// What a product's matrices met. `experts` is null, or [tokens][experts used]; the input is then
/// [tokens][1 or experts used][columns]. Both may be on any device.
SiteRows read_site_rows(const ggml_tensor* input, const ggml_tensor* experts, std::size_t matrices);

/// Whether BLAS would compute this product sooner than ggml.
bool suits_blas(const ggml_tensor& product, ggml_type weight_type);
/// A node that does so on the CPU, in place of `product`. `sources` are its own.
ggml_tensor* blas_product(ggml_context* context, const ggml_tensor& product,
                          std::span<ggml_tensor*> sources);

}  // namespace bitlathe
