#include "diagnosis/wider_types.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "bitlathe/quantize.h"
#include "codecs/codec.h"
#include "codecs/floats.h"
#include "codecs/scaled.h"
#include "core/parallel.h"
#include "engine/overrides.h"
#include "engine/strips.h"
#include "files/stored/decoded.h"
#include "models/roles.h"

namespace bitlathe {
namespace {

/// A smaller step removes too little to be worth suggesting.
constexpr double kLeastExtraBits = 0.75;

struct Widening {
  /// As an override has it. Empty if the tensor cannot gain.
  std::string scheme = {};
  std::size_t extra_bytes = 0;
  double loss_removed = 0;
};

/// Of two with as many bits, the one with longer blocks loses less.
DType wider_block_type(const Codec& present, std::size_t row_length) {
  const Codec* best = &codec_of(DType::F16);
  for (const Codec& codec : all_codecs()) {
    if (codec.block_format == nullptr || row_length % codec.block_values != 0 ||
        codec.bits_per_value() < present.bits_per_value() + kLeastExtraBits)
      continue;
    if (std::pair(codec.bits_per_value(), best->block_values) <
        std::pair(best->bits_per_value(), codec.block_values))
      best = &codec;
  }
  return best->dtype;
}

/// On a piece from the middle of the tensor. Infinity if the scheme cannot hold that.
double sampled_error(const StoredTensor& tensor, const Scheme& scheme, const Context& context) {
  const StoredTensor values = as_f32(tensor);
  Strips strips;
  strips.add(values);
  std::vector<float> piece;
  read_strip(values, strips[strips.size() / 2], piece);
  const Codec& codec = codec_of(scheme.dtype);
  if (find_unencodable(piece, codec_of(codec.scaled ? DType::F32 : codec.dtype).largest))
    return INFINITY;
  const std::size_t row = std::min(values.meta.row_length(), piece.size());
  const Shape shape = {piece.size() / row, row};
  const TensorData sample(std::move(piece), shape);
  return measure_error(sample, quantize(sample, scheme, context), context).relative_rmse();
}

Widening widen(const Outcome& outcome, const Context& context) {
  const Codec& present = codec_of(outcome.dtype);
  const TensorMeta& meta = outcome.original.meta;
  if (!outcome.is_lossy() || present.kind == CodecKind::Float) return {};
  std::optional<Scheme> scheme;
  std::size_t bytes = meta.byte_size();
  if (present.kind == CodecKind::Block) {
    scheme = {.dtype = wider_block_type(present, meta.row_length())};
    bytes = TensorMeta::from_shape(meta.shape(), scheme->dtype).byte_size();
  } else if (present.scaled != nullptr && present.scaled->bits < 8 && meta.shape().size() > 1) {
    scheme = {.dtype = DType::QInt8, .granularity = Granularity::per_channel()};
    bytes = meta.numel() + sizeof(float) * meta.shape()[0];
  }
  const double error = scheme ? sampled_error(outcome.original, *scheme, context) : 0;
  const double share_left = std::pow(error / outcome.error.relative_rmse(), 2);
  if (!(share_left < 1)) return {};
  return {scheme ? scheme->name() : "keep", bytes - std::min(bytes, outcome.bytes),
          outcome.loss() * (1 - share_left)};
}

}  // namespace

std::vector<Suggestion> suggest_wider_types(std::span<const Outcome> outcomes,
                                            const Context& context) {
  std::vector<Widening> widenings(outcomes.size());
  parallel_for(context, outcomes.size(), 1,
               [&](std::size_t i, std::size_t) { widenings[i] = widen(outcomes[i], context); });
  double loss = 0;
  // The head and tail of a LayeredName.
  using Stem = std::pair<std::string_view, std::string_view>;
  std::map<Stem, std::size_t> role_sizes;
  std::map<std::pair<Stem, std::string_view>, std::vector<std::size_t>> alike;
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    loss += outcomes[i].loss();
    const LayeredName name(outcomes[i].original.name);
    ++role_sizes[{name.head, name.tail}];
    if (!widenings[i].scheme.empty())
      alike[{{name.head, name.tail}, widenings[i].scheme}].push_back(i);
  }

  std::vector<Suggestion> suggestions;
  const auto suggest = [&](const std::string& expression, std::vector<std::size_t> members) {
    Suggestion it = {fmt::format("^{}$={}", expression, widenings[members[0]].scheme), {}, 0, 0};
    for (const std::size_t i : members) {
      it.extra_bytes += widenings[i].extra_bytes;
      it.share_removed += widenings[i].loss_removed / loss;
    }
    it.members = std::move(members);
    suggestions.push_back(std::move(it));
  };
  for (const auto& [key, members] : alike) {
    std::vector<std::string_view> numbers;
    for (const std::size_t i : members) {
      suggest(literal_expression(outcomes[i].original.name), {i});
      numbers.push_back(LayeredName(outcomes[i].original.name).number);
    }
    if (members.size() == 1) continue;
    // A preset gives some layers a wider type already, and those must keep it.
    const Stem& role = key.first;
    const std::string layers = members.size() == role_sizes.at(role)
                                   ? "\\d+"
                                   : fmt::format("({})", fmt::join(numbers, "|"));
    suggest(literal_expression(role.first) + layers + literal_expression(role.second), members);
  }
  return suggestions;
}

}  // namespace bitlathe
