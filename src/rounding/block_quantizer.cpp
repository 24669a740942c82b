// GGUF blocks under error feedback. A block's own scale is fixed when the loop reaches it, and then
// each group's scale and codes are searched for together, on the values as they stand by then.
#include <algorithm>
#include <array>
#include <vector>

#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

constexpr std::size_t kRows = kPanelRows;

class BlockQuantizer {
 public:
  BlockQuantizer(const BlockFormat& format, const FeedbackFactor& factor, std::size_t rows,
                 std::byte* out)
      : format_(format),
        factor_(factor),
        rows_(rows),
        out_(out),
        rows_per_tile_(BlockTile::kValues / format.block_values),
        block_(kRows * format.block_values),
        tiles_(kRows / rows_per_tile_) {}

  void operator()(std::size_t position, const float* values, float* errors) {
    const std::size_t within = position % format_.block_values;
    if (within == 0 && format_.groups_per_block() > 1) choose_block_scales(position, values);
    round_group(position, values, errors);
    if (within + format_.group_values == format_.block_values) pack_block(position);
  }

 private:
  /// Fixes each row's block scale and offset, from the block's values as they now stand.
  void choose_block_scales(std::size_t first, const float* values) {
    const std::size_t size = format_.block_values;
    std::array<float, kLongestBlock> importance;
    for (std::size_t position = first; position < first + size; ++position) {
      const std::size_t place = factor_.column(position) % size;
      const float pivot = *factor_.at(position, position);
      importance[place] = 1 / (pivot * pivot);
      for (std::size_t row = 0; row < kRows; ++row)
        block_[row * size + place] = values[(position - first) * kRows + row];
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

  void round_group(std::size_t first, const float* values, float* errors) {
    std::array<float, kRows> steps;
    std::array<float, kRows> bases;
    std::array<float, 32 * kRows> codes;
    search_panel(format_, thorough_trials(format_),
                 {.values = values,
                  .feedback = factor_.at(first, first),
                  .feedback_stride = factor_.band(first).size,
                  .step_spacings = step_spacings_.data(),
                  .base_spacings = base_spacings_.data(),
                  .steps = steps.data(),
                  .bases = bases.data(),
                  .codes = codes.data(),
                  .errors = errors});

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

  void pack_block(std::size_t position) {
    const std::size_t bytes = format_.block_bytes;
    const std::size_t blocks_per_row = factor_.size() / format_.block_values;
    const std::size_t block = factor_.column(position) / format_.block_values;
    std::array<std::byte, 2 * BlockTile::kValues> packed;
    for (std::size_t row = 0; row < rows_; ++row) {
      const std::size_t in_tile = row % rows_per_tile_;
      if (in_tile == 0)
        format_.pack(tiles_[row / rows_per_tile_], std::min(rows_per_tile_, rows_ - row),
                     packed.data());
      std::copy_n(&packed[in_tile * bytes], bytes, out_ + (row * blocks_per_row + block) * bytes);
    }
  }

  const BlockFormat& format_;
  const FeedbackFactor& factor_;
  std::size_t rows_;
  std::byte* out_;
  std::size_t rows_per_tile_;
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

double round_to_blocks(const BlockFormat& format, const FeedbackFactor& factor,
                       std::span<const float> rows, std::byte* out) {
  const std::size_t columns = factor.size();
  double loss = 0;
  for (std::size_t first = 0; first < rows.size(); first += kRows * columns) {
    const std::size_t count = std::min(kRows, (rows.size() - first) / columns);
    BlockQuantizer blocks(format, factor, count,
                          out + first / format.block_values * format.block_bytes);
    loss += round_panel(factor, {&rows[first], columns}, count,
                        {format.group_values, std::ref(blocks)});
  }
  return loss;
}

}  // namespace bitlathe
