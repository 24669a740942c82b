// Values to codes and back, once a tile's scales are known.
#include "codecs/blocks/block_format.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/codes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

using DSignedCode = hn::Rebind<std::int8_t, DF>;

template <std::size_t kGroupValues, class Rounding>
void round_groups(const BlockFormat& format, std::span<const float> values, BlockTile& tile) {
  const DF d;
  const Rounding levels(format);
  const std::size_t groups = values.size() / kGroupValues;
  HWY_ALIGN float inverse[BlockTile::kGroups];
  for (std::size_t group = 0; group < groups; group += kLanes) {
    hn::Store(inverse_step(hn::LoadN(d, &tile.step[group], groups - group)), d, &inverse[group]);
  }
  for (std::size_t group = 0; group < groups; ++group) {
    const VF base = hn::Set(d, tile.base[group]);
    const VF scale = hn::Set(d, inverse[group]);
    const auto codes_at = [&](std::size_t i) HWY_ATTR {
      const VF x = hn::LoadU(d, &values[group * kGroupValues + i]);
      return levels.nearest_code(hn::Mul(hn::Sub(x, base), scale));
    };
    std::int8_t* out = &tile.codes[group * kGroupValues];
    // Narrowing several vectors together takes fewer shuffles.
    if constexpr (kGroupValues >= 4 * kLanes) {
      const hn::Repartition<std::int8_t, DS> bytes;
      for (std::size_t i = 0; i < kGroupValues; i += 4 * kLanes) {
        const VS low = hn::OrderedDemote2To(DS(), codes_at(i), codes_at(i + kLanes));
        const VS high =
            hn::OrderedDemote2To(DS(), codes_at(i + 2 * kLanes), codes_at(i + 3 * kLanes));
        hn::StoreU(hn::OrderedDemote2To(bytes, low, high), bytes, out + i);
      }
    } else if constexpr (kGroupValues >= 2 * kLanes) {
      const hn::Rebind<std::int8_t, DS> bytes;
      for (std::size_t i = 0; i < kGroupValues; i += 2 * kLanes) {
        const VS pair = hn::OrderedDemote2To(DS(), codes_at(i), codes_at(i + kLanes));
        hn::StoreU(hn::DemoteTo(bytes, pair), bytes, out + i);
      }
    } else {
      hn::StoreU(hn::DemoteTo(DSignedCode(), codes_at(0)), DSignedCode(), out);
    }
  }
}

template <std::size_t kGroupValues, class Rounding>
void expand_groups(const BlockTile& tile, std::span<float> values) {
  const DF d;
  for (std::size_t group = 0; group < values.size() / kGroupValues; ++group) {
    const VF step = hn::Set(d, tile.step[group]);
    const VF base = hn::Set(d, tile.base[group]);
    for (std::size_t i = 0; i < kGroupValues; i += kLanes) {
      const std::size_t at = group * kGroupValues + i;
      const VF level =
          Rounding::level_of(hn::PromoteTo(DI(), hn::LoadU(DSignedCode(), &tile.codes[at])));
      hn::StoreU(hn::Add(hn::Mul(step, level), base), d, &values[at]);
    }
  }
}

void round_tile(const BlockFormat& format, std::span<const float> values, BlockTile& tile) {
  const auto round = format.levels == Levels::Table  ? round_groups<32, TableLevels>
                     : format.levels == Levels::Sign ? round_groups<32, SignLevels>
                     : format.levels == Levels::Fp4  ? round_groups<32, Fp4Levels>
                     : format.group_values == 32     ? round_groups<32, UniformLevels>
                                                     : round_groups<16, UniformLevels>;
  round(format, values, tile);
}

void expand_tile(const BlockFormat& format, const BlockTile& tile, std::span<float> values) {
  const auto expand = format.levels == Levels::Table ? expand_groups<32, TableLevels>
                      : format.group_values == 32    ? expand_groups<32, UniformLevels>
                                                     : expand_groups<16, UniformLevels>;
  expand(tile, values);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(round_tile);
HWY_EXPORT(expand_tile);

void choose_codes(const BlockFormat& format, std::span<const float> values, BlockTile& tile) {
  HWY_DYNAMIC_DISPATCH(round_tile)(format, values, tile);
}

void expand_codes(const BlockFormat& format, const BlockTile& tile, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(expand_tile)(format, tile, values);
}

}  // namespace bitlathe
#endif
