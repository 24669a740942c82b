#include "rounding/error_feedback.h"

#include <algorithm>
#include <array>
#include <vector>

#include "codecs/blocks/panel_search.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

constexpr std::size_t kRows = GroupPanel::kRows;
// Errors reach the columns beyond this many in one large product. A multiple of every block.
constexpr std::size_t kWindow = 256;

/// Rounds kRows rows together. Its arrays are [position][row], where a column's position is its
/// place in the factor's order.
class PanelRounder {
 public:
  PanelRounder(const BlockFormat& format, const FeedbackFactor& factor)
      : format_(format),
        factor_(factor),
        columns_(factor.size()),
        rows_per_tile_(BlockTile::kValues / format.block_values),
        values_(columns_ * kRows),
        errors_(kWindow * kRows),
        block_(kRows * format.block_values),
        tiles_(kRows / rows_per_tile_) {}

  double round(std::span<const float> rows, std::byte* out) {
    rows_ = rows.size() / columns_;
    for (std::size_t position = 0; position < columns_; ++position) {
      const float* column = &rows[factor_.column(position)];
      for (std::size_t row = 0; row < kRows; ++row)
        values_[position * kRows + row] = row < rows_ ? column[row * columns_] : 0;
    }
    double loss = 0;
    for (std::size_t window = 0; window < columns_; window += kWindow) {
      const std::size_t end = std::min(window + kWindow, columns_);
      for (std::size_t first = window; first < end; first += format_.block_values)
        round_block(first, end, out);
      feed_back(window, end, columns_);
      for (std::size_t position = 0; position < end - window; ++position) {
        for (const float error : std::span(errors_).subspan(position * kRows, rows_))
          loss += error * error;
      }
    }
    return loss;
  }

 private:
  /// Takes the errors of positions [first, end) from the values of [end, limit).
  void feed_back(std::size_t first, std::size_t end, std::size_t limit) {
    if (end == limit) return;
    blas::subtract_product(limit - end, kRows, end - first, {factor_.at(first, end), columns_},
                           {&errors_[first % kWindow * kRows], kRows},
                           {&values_[end * kRows], kRows});
  }

  /// Fixes each row's block scale and offset, from the block's values as they now stand.
  void choose_block_scales(std::size_t first) {
    const std::size_t size = format_.block_values;
    std::array<float, kWindow> importance;
    for (std::size_t position = first; position < first + size; ++position) {
      const std::size_t place = factor_.column(position) % size;
      const float pivot = *factor_.at(position, position);
      importance[place] = 1 / (pivot * pivot);
      for (std::size_t row = 0; row < kRows; ++row)
        block_[row * size + place] = values_[position * kRows + row];
    }
    for (std::size_t tile = 0; tile < tiles_.size(); ++tile) {
      choose_scales(format_,
                    std::span(block_).subspan(tile * BlockTile::kValues, BlockTile::kValues),
                    {std::span(importance).first(size)}, tiles_[tile]);
    }
    for (std::size_t row = 0; row < kRows; ++row) {
      const Spacings spacings =
          spacings_of(format_, tiles_[row / rows_per_tile_], row % rows_per_tile_);
      step_spacings_[row] = spacings.step;
      base_spacings_[row] = spacings.base;
    }
  }

  void round_group(std::size_t first) {
    std::array<float, kRows> steps;
    std::array<float, kRows> bases;
    std::array<float, 32 * kRows> codes;
    search_panel(format_, thorough_trials(format_),
                 {.values = &values_[first * kRows],
                  .feedback = factor_.at(first, first),
                  .feedback_stride = columns_,
                  .step_spacings = step_spacings_.data(),
                  .base_spacings = base_spacings_.data(),
                  .steps = steps.data(),
                  .bases = bases.data(),
                  .codes = codes.data(),
                  .errors = &errors_[first % kWindow * kRows]});

    const std::size_t size = format_.group_values;
    std::array<std::size_t, 32> places;
    for (std::size_t j = 0; j < size; ++j)
      places[j] = factor_.column(first + j) % format_.block_values;
    for (std::size_t row = 0; row < rows_; ++row) {
      BlockTile& tile = tiles_[row / rows_per_tile_];
      const std::size_t start = row % rows_per_tile_ * format_.block_values;
      store_group(format_, steps[row], bases[row], (start + places[0]) / size, tile);
      for (std::size_t j = 0; j < size; ++j)
        tile.codes[start + places[j]] = static_cast<std::int8_t>(codes[j * kRows + row]);
    }
  }

  void round_block(std::size_t first, std::size_t window_end, std::byte* out) {
    if (format_.groups_per_block() > 1) choose_block_scales(first);
    for (std::size_t group = first; group < first + format_.block_values;
         group += format_.group_values) {
      round_group(group);
      feed_back(group, group + format_.group_values, window_end);
    }
    const std::size_t bytes = format_.block_bytes;
    const std::size_t blocks_per_row = columns_ / format_.block_values;
    const std::size_t block = factor_.column(first) / format_.block_values;
    std::array<std::byte, 2 * BlockTile::kValues> packed;
    for (std::size_t row = 0; row < rows_; ++row) {
      const std::size_t in_tile = row % rows_per_tile_;
      if (in_tile == 0)
        format_.pack(tiles_[row / rows_per_tile_], std::min(rows_per_tile_, rows_ - row),
                     packed.data());
      std::copy_n(&packed[in_tile * bytes], bytes, out + (row * blocks_per_row + block) * bytes);
    }
  }

  const BlockFormat& format_;
  const FeedbackFactor& factor_;
  std::size_t columns_;
  std::size_t rows_per_tile_;
  std::size_t rows_ = 0;
  std::vector<float> values_;
  /// Weighted, for the current window.
  std::vector<float> errors_;
  /// The current block of each row, in the order of the columns, and taken apart.
  std::vector<float> block_;
  std::vector<BlockTile> tiles_;
  std::array<float, kRows> step_spacings_ = {};
  std::array<float, kRows> base_spacings_ = {};
};

}  // namespace

ActOrder act_order_for(std::span<const BlockFormat* const> formats) {
  std::vector<std::size_t> runs;
  bool has_grid = false;
  for (const BlockFormat* format : formats) {
    runs.insert(runs.end(), {format->block_values, format->group_values});
    has_grid = has_grid || format->levels == Levels::Grid;
  }
  runs.push_back(has_grid ? 8 : 1);
  std::ranges::sort(runs, std::greater());
  runs.erase(std::ranges::unique(runs).begin(), runs.end());
  return {runs};
}

double round_with_feedback(const BlockFormat& format, const FeedbackFactor& factor,
                           std::span<const float> rows, std::byte* out) {
  PanelRounder rounder(format, factor);
  const std::size_t panel = kRows * factor.size();
  double loss = 0;
  for (std::size_t first = 0; first < rows.size(); first += panel) {
    loss += rounder.round(rows.subspan(first, std::min(panel, rows.size() - first)),
                          out + first / format.block_values * format.block_bytes);
  }
  return loss;
}

}  // namespace bitlathe
