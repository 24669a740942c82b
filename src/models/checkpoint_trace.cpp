#include "models/checkpoint_trace.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "codecs/codec.h"
#include "models/checkpoint.h"
#include "models/views.h"

namespace bitlathe {
namespace {

struct TracedRead {
  std::size_t tensor;
  std::size_t index;
  std::size_t values;
};

/// While it is set, this thread's reads are noted here, and give zeros.
thread_local std::vector<TracedRead>* traced_reads = nullptr;

std::size_t matrices_in(const TensorMeta& meta) {
  return meta.shape().size() > 2 ? meta.shape().front() : 1;
}

}  // namespace

CheckpointTrace::CheckpointTrace(const std::filesystem::path& folder,
                                 std::vector<StoredTensor> tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    metas_.push_back(tensors[i].meta);
    tensors[i].read = [i, size = block_bytes(metas_[i].dtype()), read = tensors[i].read](
                          std::size_t offset, std::span<std::byte> out) {
      if (traced_reads == nullptr) return read(offset, out);
      traced_reads->push_back({i, offset / size, out.size() / size});
      std::ranges::fill(out, std::byte());
    };
  }
  model_ = read_checkpoint(folder, {.tensors = std::move(tensors)}).text;
  for (const StoredTensor& view : model_.tensors) {
    if (view.meta.shape().size() < 2) continue;
    const auto columns = std::make_shared<const std::vector<std::size_t>>(columns_of(view));
    const std::size_t matrices = matrices_in(view.meta);
    for (std::size_t matrix = 0; matrix < matrices && !columns->empty(); ++matrix) {
      if (const auto first = origin(view, matrix * (view.meta.numel() / matrices)))
        places_.try_emplace(first->tensor, view.name, matrix, columns);
    }
  }
  // A matrix that is cut into several, as into attention heads, has no one set of inputs.
  for (const StoredTensor& view : model_.tensors) {
    if (matrices_in(view.meta) < 2) continue;
    const auto first = origin(view, 0);
    const auto last = origin(view, view.meta.numel() - 1);
    if (first && last && first->tensor == last->tensor) places_.erase(first->tensor);
  }
}

const MatrixPlace* CheckpointTrace::place(std::size_t tensor) const {
  const auto found = places_.find(tensor);
  return found != places_.end() ? &found->second : nullptr;
}

std::optional<CheckpointTrace::Origin> CheckpointTrace::origin(const StoredTensor& view,
                                                               std::size_t index) {
  const Codec& codec = codec_of(view.meta.dtype());
  if (codec.kind != CodecKind::Float || index >= view.meta.numel()) return std::nullopt;
  struct Tracing {
    Tracing() { traced_reads = &reads; }
    ~Tracing() { traced_reads = nullptr; }
    std::vector<TracedRead> reads;
  } tracing;
  double value = 0;
  view.read(index * codec.block_bytes,
            std::as_writable_bytes(std::span(&value, 1)).first(codec.block_bytes));
  if (tracing.reads.size() != 1 || tracing.reads.front().values != 1 ||
      std::bit_cast<std::uint64_t>(value) != 0)
    return std::nullopt;
  return Origin{tracing.reads.front().tensor, tracing.reads.front().index};
}

std::vector<std::size_t> CheckpointTrace::columns_of(const StoredTensor& view) const {
  const std::size_t length = view.meta.row_length();
  const auto first = origin(view, 0);
  if (!first || metas_[first->tensor].row_length() != length) return {};
  std::vector<std::size_t> columns;
  for (std::size_t column = 0; column < length; ++column) {
    const auto found = origin(view, column);
    if (!found || found->tensor != first->tensor || found->index / length != first->index / length)
      return {};
    columns.push_back(found->index % length);
  }
  return std::set(columns.begin(), columns.end()).size() == length ? columns
                                                                   : std::vector<std::size_t>();
}

bool CheckpointTrace::trace_fold(const Fold& fold, Channels& made, Channels& read) const {
  for (const std::size_t maker : fold.makers) {
    const StoredTensor& view = model_.tensors[maker];
    const std::size_t each = view.meta.numel() / fold.channels;
    for (std::size_t channel = 0; channel < fold.channels; ++channel) {
      const auto found = origin(view, channel * each);
      if (!found || metas_[found->tensor].numel() != metas_[found->tensor].shape().front() * each)
        return false;
      made[{found->tensor, 0}][found->index / each] = fold.first_channel + channel;
    }
  }
  for (const std::size_t reader : fold.readers) {
    const StoredTensor& view = model_.tensors[reader];
    const std::vector<std::size_t> columns = columns_of(view);
    const std::size_t matrices = matrices_in(view.meta);
    for (std::size_t matrix = 0; matrix < matrices; ++matrix) {
      const auto found = origin(view, matrix * (view.meta.numel() / matrices));
      if (!found || columns.empty()) return false;
      auto& channels = read[{found->tensor, metas_[found->tensor].shape().size() - 1}];
      for (std::size_t i = 0; i < columns.size(); ++i)
        channels[columns[i]] = fold.first_channel + fold.channel_of(i);
    }
  }
  return true;
}

void CheckpointTrace::limit_smoothing(SmoothingExponents& exponents) const {
  for (const Fold& fold : Folds(model_).all) {
    Channels made;
    Channels read;
    if (!trace_fold(fold, made, read))
      std::ranges::fill(std::span(exponents).subspan(fold.first_channel, fold.channels), 0);
  }
}

void CheckpointTrace::smooth(const SmoothingExponents& exponents,
                             std::span<StoredTensor> tensors) const {
  const auto scale = [&](const Channels& all, int sign) {
    for (const auto& [place, channels] : all) {
      const auto [index, axis] = place;
      std::vector<float> factors(metas_[index].shape()[axis], 1);
      for (const auto [at, channel] : channels)
        factors[at] = std::ldexp(1.0F, sign * exponents[channel]);
      tensors[index] =
          rounded_to(times_along(tensors[index], axis, std::move(factors)), metas_[index].dtype());
    }
  };
  for (const Fold& fold : Folds(model_).all) {
    Channels made;
    Channels read;
    if (!trace_fold(fold, made, read)) continue;
    scale(made, -1);
    scale(read, 1);
  }
}

}  // namespace bitlathe
