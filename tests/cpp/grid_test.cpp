// The codebooks against libggml, and their vector search against a search of every point.
#include "codecs/blocks/grid.h"

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "codecs/blocks/block_format.h"
#include "support.h"

namespace bitlathe::testing {
namespace {

using GridPoint = std::vector<int>;

class Codebooks : public ::testing::TestWithParam<std::pair<DType, std::size_t>> {
 protected:
  /// Without its signs, or without its shift of 1 or -1.
  [[nodiscard]] GridPoint point_at(const std::int8_t* levels) const {
    GridPoint point(levels, levels + grid.dimensions);
    for (int& level : point)
      level = grid.signs == Grid::Signs::Shift ? (level + 12) / 8 * 8 - 8 : std::abs(level);
    return point;
  }

  /// Those that random bytes reach. Each is checked, and so is the way back to its index.
  [[nodiscard]] std::set<GridPoint> checked_points() const {
    std::mt19937 random(1);
    std::set<GridPoint> points;
    std::vector<std::byte> bytes(codec.row_bytes(BlockTile::kValues));
    std::vector<std::byte> again(bytes.size());
    constexpr std::size_t kBlocks = BlockTile::kValues / Grid::kBlockValues;
    for (int round = 0; round < 120; ++round) {
      for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
      BlockTile tile;
      format.unpack(bytes.data(), kBlocks, tile);
      format.pack(tile, kBlocks, again.data());
      EXPECT_TRUE(again == bytes);
      tile.scale.fill(narrow_scale(format, 1));
      format.pack(tile, kBlocks, bytes.data());
      Floats ours(BlockTile::kValues);
      Floats theirs(ours.size());
      codec.decode(bytes.data(), ours);
      ggml_get_type_traits(static_cast<ggml_type>(*codec.gguf_type))
          ->to_float(bytes.data(), theirs.data(), BlockTile::kValues);
      EXPECT_TRUE(ours == theirs);
      for (std::size_t i = 0; i < ours.size(); i += grid.dimensions)
        points.insert(point_at(&tile.codes[i]));
    }
    return points;
  }

  const Codec& codec = codec_of(GetParam().first);
  const BlockFormat& format = *codec.block_format;
  const Grid& grid = format.grid();
};

TEST_P(Codebooks, EveryPointIsGgmls) { EXPECT_EQ(checked_points().size(), GetParam().second); }

TEST_P(Codebooks, NoOtherPointsWouldLoseMuchLess) {
  const std::set<GridPoint> points = checked_points();
  const Floats values = weight_like(BlockTile::kValues, 3);
  on_every_target([&] {
    BlockTile tile;
    search_grid(format, values, {}, GridGoal::Everything, tile);
    resolve_scales(format, values.size() / format.block_values, tile);
    double found = 0;
    double least = 0;
    for (std::size_t first = 0; first < values.size(); first += grid.dimensions) {
      const std::size_t group = first / format.group_values;
      double mean = 0;
      for (const float value :
           std::span(values).subspan(group * format.group_values, format.group_values))
        mean += std::abs(value) / static_cast<double>(format.group_values);
      const GridPoint chosen = point_at(&tile.codes[first]);
      // With the signs, or the shift, that the search chose.
      const auto error = [&](const GridPoint& point) {
        double sum = 0;
        for (std::size_t i = 0; i < point.size(); ++i) {
          const int code = tile.codes[first + i];  // NOLINT(bugprone-signed-char-misuse)
          const int level = grid.signs == Grid::Signs::Shift ? point[i] + code - chosen[i]
                                                             : point[i] * code / chosen[i];
          const double value = values[first + i];
          sum += (std::abs(value) + kMagnitudeFloor * mean) *
                 std::pow(value - double{tile.step[group]} * level, 2);
        }
        return sum;
      };
      found += error(chosen);
      least += error(std::ranges::min(points, {}, error));
    }
    EXPECT_LT(found, 1.06 * least);
  });
}

constexpr std::pair<DType, std::size_t> kPointCounts[] = {
    {DType::IQ1_S, 2048}, {DType::IQ1_M, 2048},  {DType::IQ2_XXS, 256}, {DType::IQ2_XS, 512},
    {DType::IQ2_S, 1024}, {DType::IQ3_XXS, 256}, {DType::IQ3_S, 512}};
INSTANTIATE_TEST_SUITE_P(, Codebooks, ::testing::ValuesIn(kPointCounts));

}  // namespace
}  // namespace bitlathe::testing
