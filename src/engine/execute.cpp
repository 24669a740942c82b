#include "engine/execute.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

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
  void run(const PlannedTensor& tensor, const Strip& strip) {
    const Codec& from = codec_of(tensor.source->meta.dtype());
    const Codec& to = codec_of(tensor.dtype);
    const std::span<std::byte> stored = read_strip(*tensor.source, strip, stored_);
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
        to.decode(out, restored);
        measures_.add(values, restored);
      }
      done += values.size();
    }
  }

  [[nodiscard]] std::span<const std::byte> result() const { return result_; }
  [[nodiscard]] const ErrorMeasures& measures() const { return measures_; }

 private:
  std::vector<std::byte> stored_;
  std::vector<std::byte> encoded_;
  std::vector<float> values_;
  std::vector<float> restored_;
  std::span<std::byte> result_;
  ErrorMeasures measures_;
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
  std::vector<Transcoder> readers(pipeline_slots(context));
  std::vector<std::uint64_t> sums(readers.size());
  const auto read = [&](const Strip& strip, std::size_t slot) {
    const DType dtype = tensors[strip.tensor].meta.dtype();
    readers[slot].run({&tensors[strip.tensor], dtype, dtype, ""}, strip);
    sums[slot] = checksum(readers[slot].result());
  };
  std::uint64_t total = 0;
  stream_strips(strips, "checking", context, read,
                [&](const Strip&, std::size_t slot) { total = chained(total, sums[slot]); });
  return total;
}

std::vector<ErrorMeasures> execute(const Plan& plan, OutputFile& output, const Context& context) {
  Strips strips;
  std::vector<std::optional<ScaledTarget>> targets(plan.tensors.size());
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (plan.tensors[i].scales) targets[i].emplace(plan.tensors[i]);
    strips.add(*plan.tensors[i].source, targets[i] ? targets[i]->rows_together() : 1);
  }
  output.reserve(plan.file_size);
  output.write(0, plan.header);
  ScaledTarget::prepare(targets, output, context);

  std::vector<ErrorMeasures> measures(plan.tensors.size());
  std::vector<Transcoder> transcoders(pipeline_slots(context));
  std::vector<ScaledTranscoder> scaled(pipeline_slots(context));
  const auto work = [&](const Strip& strip, std::size_t slot) {
    if (const auto& target = targets[strip.tensor]) {
      scaled[slot].run(*target, strip, output);
    } else {
      transcoders[slot].run(plan.tensors[strip.tensor], strip);
    }
  };
  const auto finish = [&](const Strip& strip, std::size_t slot) {
    const PlannedTensor& tensor = plan.tensors[strip.tensor];
    if (tensor.scales) {
      measures[strip.tensor].merge(scaled[slot].measures());
      return;
    }
    output.write(tensor.offset + codec_of(tensor.dtype).row_bytes(strip.first),
                 transcoders[slot].result());
    measures[strip.tensor].merge(transcoders[slot].measures());
  };
  stream_strips(strips, "quantizing", context, work, finish);
  return measures;
}

}  // namespace bitlathe
