#include "runtimes/llama_module/products.h"

#include <ggml-backend.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "codecs/floats.h"
#include "core/sizes.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

// With fewer inputs, widening the weights takes longer than BLAS saves.
constexpr std::int64_t kLeastInputs = 32;
// Rows of a weight are widened and multiplied this many at a time, whatever the thread count.
constexpr std::size_t kStripRows = 1024;

/// Where row `row` of a tensor starts, counting rows through its three outer axes.
std::size_t row_offset(const ggml_tensor* tensor, std::size_t row) {
  const auto inner = static_cast<std::size_t>(tensor->ne[1]);
  const auto middle = static_cast<std::size_t>(tensor->ne[2]);
  return row % inner * tensor->nb[1] + row / inner % middle * tensor->nb[2] +
         row / inner / middle * tensor->nb[3];
}

struct Meeting {
  std::uint32_t input_row;
  std::uint32_t output_row;
};

/// For each matrix. `chosen` holds the bytes of `experts`.
std::vector<std::vector<Meeting>> meetings_of(const ggml_tensor* input, const ggml_tensor* experts,
                                              const std::byte* chosen, std::size_t matrices) {
  std::vector<std::vector<Meeting>> meetings(matrices);
  const auto inner = static_cast<std::uint32_t>(input->ne[1]);
  const auto middle = static_cast<std::uint32_t>(input->ne[2]);
  if (experts == nullptr) {
    // Each matrix takes an equal run of the third axis.
    for (std::uint32_t row = 0; row < ggml_nrows(input); ++row)
      meetings[row / inner % middle * matrices / middle].push_back({row, row});
    return meetings;
  }
  const auto used = static_cast<std::uint32_t>(experts->ne[0]);
  for (std::uint32_t token = 0; token < middle; ++token) {
    for (std::uint32_t slot = 0; slot < used; ++slot) {
      std::uint32_t matrix = 0;
      std::memcpy(&matrix, chosen + token * experts->nb[1] + slot * experts->nb[0], sizeof matrix);
      if (matrix < matrices)
        meetings[matrix].push_back({token * inner + slot % inner, token * used + slot});
    }
  }
  return meetings;
}

template <class T>
std::vector<T> download(const ggml_tensor* tensor) {
  std::vector<T> values(ggml_nbytes(tensor) / sizeof(T));
  ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
  return values;
}

/// Each of ggml's threads takes a share of the strips.
void multiply_by_blas(ggml_tensor* out, int thread, int threads, void*) {
  const ggml_tensor* weight = out->src[0];
  const ggml_tensor* input = out->src[1];
  const ggml_tensor* experts = out->src[2];
  const auto columns = static_cast<std::size_t>(weight->ne[0]);
  const auto rows = static_cast<std::size_t>(weight->ne[1]);
  const auto meetings = meetings_of(
      input, experts, experts != nullptr ? static_cast<std::byte*>(experts->data) : nullptr,
      static_cast<std::size_t>(weight->ne[2]));
  const bool in_place = meetings.size() == 1 && experts == nullptr && ggml_is_contiguous(input);
  auto* const results = static_cast<float*>(out->data);

  // Kept, as fresh pages would cost more than the widening.
  thread_local std::vector<float> strip;
  std::vector<float> gathered;
  std::vector<float> products;
  std::size_t gathered_matrix = SIZE_MAX;
  const std::size_t strips = divide_up(rows, kStripRows);
  for (auto task = static_cast<std::size_t>(thread); task < meetings.size() * strips;
       task += static_cast<std::size_t>(threads)) {
    const std::size_t matrix = task / strips;
    const std::size_t first = task % strips * kStripRows;
    const std::size_t count = std::min(kStripRows, rows - first);
    const std::vector<Meeting>& met = meetings[matrix];
    if (met.empty()) continue;
    strip.resize(std::max(strip.size(), count * columns));
    rows_to_float(weight->type,
                  static_cast<char*>(weight->data) + row_offset(weight, matrix * rows + first),
                  std::span(strip).first(count * columns));
    if (in_place) {
      blas::multiply_rows(met.size(), count, columns, {static_cast<float*>(input->data), columns},
                          {strip.data(), columns}, {results + first, rows});
      continue;
    }
    if (std::exchange(gathered_matrix, matrix) != matrix) {
      gathered.resize(met.size() * columns);
      for (std::size_t i = 0; i < met.size(); ++i) {
        std::memcpy(&gathered[i * columns],
                    static_cast<char*>(input->data) + row_offset(input, met[i].input_row),
                    columns * sizeof(float));
      }
    }
    products.resize(met.size() * count);
    blas::multiply_rows(met.size(), count, columns, {gathered.data(), columns},
                        {strip.data(), columns}, {products.data(), count});
    for (std::size_t i = 0; i < met.size(); ++i)
      std::copy_n(&products[i * count], count, results + met[i].output_row * rows + first);
  }
}

}  // namespace

void rows_to_float(ggml_type type, const void* rows, std::span<float> out) {
  const auto count = static_cast<std::int64_t>(out.size());
  if (type == GGML_TYPE_F32) {
    std::memcpy(out.data(), rows, out.size_bytes());
  } else if (type == GGML_TYPE_F16) {
    // Unlike the type's own function, this one uses the CPU's instructions.
    decode_f16(static_cast<const std::byte*>(rows), out);
  } else {
    ggml_get_type_traits(type)->to_float(rows, out.data(), count);
  }
}

SiteRows read_site_rows(const ggml_tensor* input, const ggml_tensor* experts,
                        std::size_t matrices) {
  SiteRows seen = {download<float>(input), {}};
  if (!ggml_is_contiguous(input)) {
    const std::vector<float> spread = std::exchange(seen.values, {});
    for (std::size_t row = 0; row < static_cast<std::size_t>(ggml_nrows(input)); ++row) {
      const float* first = &spread[row_offset(input, row) / sizeof(float)];
      seen.values.insert(seen.values.end(), first, first + input->ne[0]);
    }
  }
  const auto chosen = experts != nullptr ? download<std::byte>(experts) : std::vector<std::byte>();
  for (const std::vector<Meeting>& met : meetings_of(input, experts, chosen.data(), matrices)) {
    std::vector<std::uint32_t>& rows = seen.rows_of.emplace_back(met.size());
    std::ranges::transform(met, rows.begin(), &Meeting::input_row);
  }
  return seen;
}

bool suits_blas(const ggml_tensor& product, ggml_type weight_type) {
  const std::size_t sources = product.op == GGML_OP_MUL_MAT_ID ? 3 : 2;
  return blas::is_available() && !ggml_is_quantized(weight_type) &&
         ggml_nrows(&product) >= kLeastInputs && product.src[sources] == nullptr &&
         product.type == GGML_TYPE_F32;
}

ggml_tensor* blas_product(ggml_context* context, const ggml_tensor& product,
                          std::span<ggml_tensor*> sources) {
  return ggml_custom_4d(context, GGML_TYPE_F32, product.ne[0], product.ne[1], product.ne[2],
                        product.ne[3], sources.data(), 3, multiply_by_blas, GGML_N_TASKS_MAX,
                        nullptr);
}

}  // namespace bitlathe
