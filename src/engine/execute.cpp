#include "engine/execute.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "codecs/blocks/trained_levels.h"
#include "codecs/floats.h"
#include "core/checksum.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "engine/overrides.h"
#include "engine/scaled_transcoder.h"
#include "engine/strips.h"

namespace bitlathe {
namespace {

// As floats, a piece and its decoded copy stay in the nearest caches from widening to measuring.
constexpr std::size_t kPieceValues = 4096;

Shape index_of(std::size_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

/// The weights for a piece that starts at value `first`, and how long that piece may be.
struct PieceImportance {
  std::span<const float> columns;
  std::size_t most_values;
};

PieceImportance importance_at(const PlannedTensor& tensor, std::size_t first) {
  if (tensor.importance.empty()) return {{}, kPieceValues};
  const std::size_t row = tensor.source->meta.row_length();
  const std::size_t matrix = tensor.source->meta.numel() / (tensor.importance.size() / row);
  const auto columns =
      std::span(tensor.importance).subspan(first / matrix * row, row).subspan(first % row);
  if (row > kPieceValues) return {columns, std::min(columns.size(), kPieceValues)};
  return {columns, std::min(kPieceValues / row * row, matrix - first % matrix)};
}

/// One strip on its way from the input to the output.
class Transcoder {
 public:
  /// `stored` is the strip as the source has it, and must outlive the result.
  void run(const PlannedTensor& tensor, const Strip& strip, std::span<std::byte> stored) {
    const Codec& from = codec_of(tensor.source->meta.dtype());
    const Codec& to = codec_of(tensor.dtype);
    result_ = tensor.copied() ? stored : grown(encoded_, to.row_bytes(strip.count));
    measures_ = {};
    if (from.decode == nullptr || tensor.unchecked) return;
    if (!tensor.encoded.empty()) InputFile(tensor.encoded).read(to.row_bytes(strip.first), result_);

    for (std::size_t done = 0; done < strip.count;) {
      const PieceImportance importance = importance_at(tensor, strip.first + done);
      const std::span<float> values =
          grown(values_, std::min(importance.most_values, strip.count - done));
      from.decode(&stored[from.row_bytes(done)], values);
      require_encodable(*tensor.source, strip.first + done, values,
                        tensor.copied() ? codec_of(DType::F32) : to);
      if (tensor.copied()) {
        measures_.add(values, values);
      } else {
        std::byte* out = &result_[to.row_bytes(done)];
        const std::span<float> restored = grown(restored_, values.size());
        if (tensor.encoded.empty()) to.encode({values, importance.columns}, out);
        if (tensor.on_levels) encode_trained_levels(*to.block_format, values, out);
        to.decode(out, restored);
        measures_.add(values, restored);
      }
      done += values.size();
    }
  }

  [[nodiscard]] std::span<const std::byte> result() const { return result_; }
  [[nodiscard]] const ErrorMeasures& measures() const { return measures_; }

 private:
  std::vector<std::byte> encoded_;
  std::vector<float> values_;
  std::vector<float> restored_;
  std::span<std::byte> result_;
  ErrorMeasures measures_;
};

/// One way to encode a source, and every place that gets the result.
struct Encoding {
  struct Place {
    OutputFile* file;
    std::size_t offset;
    ErrorMeasures* measures;
  };
  const PlannedTensor* tensor;
  std::vector<Place> places = {};
};

/// For each source, in the order of the first plan that has it.
std::vector<std::vector<Encoding>> encodings_of(std::span<const PlanAndFiles> outputs,
                                                std::span<std::vector<ErrorMeasures>> measures) {
  const auto method = [](const PlannedTensor* tensor) {
    return std::tie(tensor->dtype, tensor->encoded, tensor->on_levels);
  };
  std::vector<std::vector<Encoding>> all;
  std::map<const StoredTensor*, std::size_t> index_of;
  for (std::size_t output = 0; output < outputs.size(); ++output) {
    const auto& [plan, files] = outputs[output];
    measures[output].resize(plan->tensors.size());
    for (std::size_t i = 0, part = 0; i < plan->tensors.size(); ++i) {
      while (part + 1 < files.size() && plan->parts[part + 1].first_tensor <= i) ++part;
      const PlannedTensor& tensor = plan->tensors[i];
      const auto [entry, is_new] = index_of.try_emplace(tensor.source, all.size());
      std::vector<Encoding>& encodings = is_new ? all.emplace_back() : all[entry->second];
      auto same = std::ranges::find_if(
          encodings, [&](const Encoding& it) { return method(it.tensor) == method(&tensor); });
      if (same == encodings.end()) same = encodings.insert(same, Encoding{&tensor});
      same->places.push_back({files[part], tensor.offset, &measures[output][i]});
    }
  }
  return all;
}

/// What a strip holds while it is under way.
struct StripSlot {
  std::vector<std::byte> stored;
  /// One for each encoding.
  std::vector<Transcoder> transcoders;
  ScaledTranscoder scaled;
};

}  // namespace

void require_encodable(const StoredTensor& tensor, std::size_t first, std::span<const float> values,
                       const Codec& target) {
  const auto found = find_unencodable(values, target.largest);
  if (!found) return;
  const float value = values[*found];
  const Shape index = index_of(first + *found, tensor.meta.shape());
  if (!std::isfinite(value)) {
    fail(ErrorCode::NonFinite,
         "tensor \"{}\" has {} at index {}; weights must be finite, so the model is damaged or "
         "overflowed when it was saved",
         tensor.name, std::isnan(value) ? "NaN" : "infinity", index);
  }
  fail(
      ErrorCode::OutOfRange,
      "tensor \"{}\" has {:g} at index {}, and {} holds up to {:g}; --override '^{}$=f32' keeps it",
      tensor.name, value, index, target.name, target.largest, literal_expression(tensor.name));
}

std::uint64_t checksum_of_finite(std::span<const StoredTensor> tensors, const Context& context) {
  Strips strips;
  for (const StoredTensor& tensor : tensors) strips.add(tensor);
  std::vector<StripSlot> slots(pipeline_slots(context));
  std::vector<std::uint64_t> sums(slots.size());
  const auto read = [&](const Strip& strip, std::size_t slot) {
    const StoredTensor& tensor = tensors[strip.tensor];
    const std::span<std::byte> stored = read_strip(tensor, strip, slots[slot].stored);
    const DType dtype = tensor.meta.dtype();
    grown(slots[slot].transcoders, 1).front().run({&tensor, dtype, dtype, ""}, strip, stored);
    sums[slot] = checksum(stored);
  };
  std::uint64_t total = 0;
  stream_strips(strips, "checking", context, read,
                [&](const Strip&, std::size_t slot) { total = chained(total, sums[slot]); });
  return total;
}

std::vector<std::vector<ErrorMeasures>> execute(std::span<const PlanAndFiles> outputs,
                                                const Context& context) {
  std::vector<std::vector<ErrorMeasures>> measures(outputs.size());
  const std::vector<std::vector<Encoding>> sources = encodings_of(outputs, measures);
  Strips strips;
  std::vector<std::optional<ScaledTarget>> targets(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const PlannedTensor& tensor = *sources[i].front().tensor;
    if (tensor.scales) targets[i].emplace(tensor, *sources[i].front().places.front().file);
    strips.add(*tensor.source, targets[i] ? targets[i]->rows_together() : 1);
  }
  for (const auto& [plan, files] : outputs) {
    for (std::size_t part = 0; part < files.size(); ++part) {
      files[part]->reserve(plan->parts[part].size);
      files[part]->write(0, plan->parts[part].header);
    }
  }
  ScaledTarget::prepare(targets, context);

  std::vector<StripSlot> slots(pipeline_slots(context));
  const auto work = [&](const Strip& strip, std::size_t index) {
    StripSlot& slot = slots[index];
    if (const auto& target = targets[strip.tensor]) return slot.scaled.run(*target, strip);
    const std::vector<Encoding>& encodings = sources[strip.tensor];
    const auto stored = read_strip(*encodings.front().tensor->source, strip, slot.stored);
    const std::span<Transcoder> transcoders = grown(slot.transcoders, encodings.size());
    for (std::size_t i = 0; i < encodings.size(); ++i)
      transcoders[i].run(*encodings[i].tensor, strip, stored);
  };
  const auto finish = [&](const Strip& strip, std::size_t index) {
    const StripSlot& slot = slots[index];
    const std::vector<Encoding>& encodings = sources[strip.tensor];
    if (targets[strip.tensor])
      return encodings.front().places.front().measures->merge(slot.scaled.measures());
    for (std::size_t i = 0; i < encodings.size(); ++i) {
      const std::size_t start = codec_of(encodings[i].tensor->dtype).row_bytes(strip.first);
      for (const Encoding::Place& place : encodings[i].places) {
        place.file->write(place.offset + start, slot.transcoders[i].result());
        place.measures->merge(slot.transcoders[i].measures());
      }
    }
  };
  stream_strips(strips, "quantizing", context, work, finish);
  return measures;
}

}  // namespace bitlathe
