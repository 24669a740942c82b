#include "rounding/error_feedback.h"

#include <algorithm>
#include <vector>

namespace bitlathe {

double round_panel(const FeedbackFactor& factor, blas::View<const float> rows, std::size_t count,
                   const PanelQuantizer& quantizer) {
  // An error reaches the rest of its step at once, the rest of its window after the step, and all
  // else of its band after the window. So nearly all the work is in a few large products.
  constexpr std::size_t kWindow = 256;
  const std::size_t group = quantizer.group_values;
  const std::size_t step = std::max<std::size_t>(group, 16);
  const std::size_t columns = factor.size();

  std::vector<float> values(columns * kPanelRows);
  for (std::size_t position = 0; position < columns; ++position) {
    const float* column = rows.data + factor.column(position);
    for (std::size_t row = 0; row < count; ++row)
      values[position * kPanelRows + row] = column[row * rows.stride];
  }
  std::vector<float> errors(std::min(kWindow, columns) * kPanelRows);
  const auto errors_at = [&](std::size_t at) { return &errors[at % kWindow * kPanelRows]; };
  // Takes the errors of positions [first, end) from the values of [end, limit).
  const auto feed_back = [&](std::size_t first, std::size_t end, std::size_t limit) {
    if (end == limit) return;
    blas::add_product(-1, limit - end, kPanelRows, end - first,
                      {factor.at(first, end), factor.band(first).size},
                      {errors_at(first), kPanelRows}, {&values[end * kPanelRows], kPanelRows});
  };

  double loss = 0;
  for (std::size_t window = 0; window < columns; window += kWindow) {
    const std::size_t window_end = std::min(window + kWindow, columns);
    for (std::size_t first = window; first < window_end; first += step) {
      const std::size_t step_end = std::min(first + step, window_end);
      for (std::size_t position = first; position < step_end; position += group) {
        quantizer.round_group(position, &values[position * kPanelRows], errors_at(position));
        feed_back(position, position + group, step_end);
      }
      feed_back(first, step_end, window_end);
    }
    const Band band = factor.band(window);
    feed_back(window, window_end, band.first + band.size);
    for (std::size_t position = window; position < window_end; ++position) {
      for (const float error : std::span(errors_at(position), count)) loss += error * error;
    }
  }
  return loss;
}

}  // namespace bitlathe
