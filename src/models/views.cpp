#include "models/views.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "codecs/codec.h"
#include "codecs/floats.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/stored/decoded.h"
#include "tensor/elements.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

void require_view(bool fits, std::string_view view, const StoredTensor& source) {
  if (fits) return;
  fail(ErrorCode::ShapeMismatch, "\"{}\", which is {} {}, cannot be {} as its family needs",
       source.name, dtype_name(source.meta.dtype()), source.meta.shape(), view);
}

/// Copies share the reader, and all that it holds.
template <class Read>
StoredTensor::Reader shared_reader(Read read) {
  return [shared = std::make_shared<const Read>(std::move(read))](
             std::size_t offset, std::span<std::byte> out) { (*shared)(offset, out); };
}

/// An axis is stored in steps: a block of the last axis, or one index of any other.
struct AxisStep {
  AxisStep(const TensorMeta& meta, std::size_t axis) {
    const Codec& codec = codec_of(meta.dtype());
    const Shape& shape = meta.shape();
    const bool is_last = axis + 1 == shape.size();
    indices = is_last ? codec.block_values : 1;
    bytes = is_last ? codec.block_bytes : codec.row_bytes(shape.back());
    for (std::size_t inner = axis + 1; inner + 1 < shape.size(); ++inner) bytes *= shape[inner];
  }

  [[nodiscard]] std::size_t bytes_of(std::size_t count) const { return count / indices * bytes; }

  std::size_t indices;
  std::size_t bytes;
};

/// Fills a range from scattered pieces of a source. Pieces that lie close together take one read.
class PieceReader {
 public:
  PieceReader(const StoredTensor& source, std::span<std::byte> out)
      : source_(source),
        out_(out),
        read_cost_(source.rows_per_read == 1
                       ? kReadCost
                       : source.rows_per_read *
                             codec_of(source.meta.dtype()).row_bytes(source.meta.row_length())) {}

  void add(std::size_t start, std::size_t size) {
    const std::size_t cover = std::max(end_, start + size) - std::min(begin_, start);
    const bool joins = cover <= std::max(kLargestCover, 2 * read_cost_) &&
                       cover <= wanted_ + size + pieces_.size() * read_cost_;
    if (!pieces_.empty() && !joins) flush();
    begin_ = pieces_.empty() ? start : std::min(begin_, start);
    end_ = pieces_.empty() ? start + size : std::max(end_, start + size);
    wanted_ += size;
    if (!pieces_.empty() && pieces_.back().first + pieces_.back().count == start) {
      pieces_.back().count += size;
    } else {
      pieces_.push_back({start, size});
    }
  }

  void flush() {
    if (pieces_.size() == 1) {
      source_.read(begin_, out_.first(wanted_));
    } else if (!pieces_.empty()) {
      const std::span<std::byte> cover = scratch_.take(end_ - begin_);
      source_.read(begin_, cover);
      std::byte* to = out_.data();
      for (const IndexRun piece : pieces_) {
        to = std::copy_n(&cover[piece.first - begin_], piece.count, to);
      }
    }
    out_ = out_.subspan(std::exchange(wanted_, 0));
    pieces_.clear();
  }

 private:
  /// Copying this many unwanted bytes costs about as much as one more read of a file.
  static constexpr std::size_t kReadCost = 4096;
  static constexpr std::size_t kLargestCover = std::size_t{1} << 18;

  const StoredTensor& source_;
  std::span<std::byte> out_;
  std::size_t read_cost_;
  /// The pieces not yet read, the source's bytes that cover them, and their sizes together.
  std::vector<IndexRun> pieces_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t wanted_ = 0;
  Scratch<std::byte> scratch_;
};

StoredTensor with_shape(const StoredTensor& source, Shape shape, StoredTensor::Reader read) {
  return {source.name,     TensorMeta::from_shape(std::move(shape), source.meta.dtype()),
          std::move(read), source.rows_per_read,
          nullptr,         source.packed};
}

std::span<float> read_floats(const StoredTensor& source, std::size_t first, std::size_t count,
                             Scratch<float>& scratch) {
  const std::span<float> values = scratch.take(count);
  source.read(first * sizeof(float), std::as_writable_bytes(values));
  return values;
}

/// `change` is also told the index of the first value.
StoredTensor mapped_by_place(StoredTensor source,
                             std::function<void(std::size_t, std::span<float>)> change) {
  StoredTensor view = as_f32(std::move(source));
  view.read = shared_reader(
      [from = view, apply = std::move(change)](std::size_t offset, std::span<std::byte> out) {
        Scratch<float> scratch;
        const std::span<float> values =
            read_floats(from, offset / sizeof(float), out.size() / sizeof(float), scratch);
        apply(offset / sizeof(float), values);
        std::ranges::copy(std::as_bytes(values), out.begin());
      });
  return view;
}

}  // namespace

StoredTensor gathered(StoredTensor source, std::size_t axis, std::size_t length,
                      std::function<IndexRun(std::size_t)> source_of) {
  Shape shape = source.meta.shape();
  require_view(axis < shape.size(), "rearranged", source);
  const AxisStep step(source.meta, axis);
  require_view(length % step.indices == 0, "rearranged", source);
  const std::size_t source_length = std::exchange(shape[axis], length);
  StoredTensor view = with_shape(source, std::move(shape), {});
  view.read = shared_reader([=, from = std::move(source), run_at = std::move(source_of)](
                                std::size_t offset, std::span<std::byte> out) {
    // A slab is the whole axis, at one index of those before it.
    const std::size_t slab_bytes = step.bytes_of(length);
    PieceReader pieces(from, out);
    for (const std::size_t end = offset + out.size(); offset < end;) {
      const std::size_t index = offset % slab_bytes / step.bytes * step.indices;
      const std::size_t skip = offset % step.bytes;
      IndexRun run = run_at(index);
      run.count = std::min(run.count, length - index);
      require_view(run.count != 0 && run.first + run.count <= source_length &&
                       run.first % step.indices == 0 && run.count % step.indices == 0,
                   "rearranged", from);
      const std::size_t size = std::min(step.bytes_of(run.count) - skip, end - offset);
      pieces.add(step.bytes_of(offset / slab_bytes * source_length + run.first) + skip, size);
      offset += size;
    }
    pieces.flush();
  });
  return view;
}

StoredTensor sliced(StoredTensor source, std::size_t axis, std::size_t first, std::size_t count) {
  const Shape& shape = source.meta.shape();
  require_view(axis < shape.size() && first + count <= shape[axis], "sliced", source);
  return gathered(std::move(source), axis, count,
                  [=](std::size_t index) { return IndexRun{first + index, count - index}; });
}

StoredTensor selected(StoredTensor source, std::size_t axis, std::size_t index) {
  StoredTensor slice = sliced(std::move(source), axis, index, 1);
  Shape shape = slice.meta.shape();
  shape.erase(shape.begin() + static_cast<std::ptrdiff_t>(axis));
  return reshaped(std::move(slice), std::move(shape));
}

StoredTensor interleaved(StoredTensor source, std::size_t axis, RunTable table) {
  const Shape shape = source.meta.shape();
  const std::size_t size = saturating_product(Shape{table.rows, table.columns, table.run});
  require_view(axis < shape.size() && size != 0 && shape[axis] % size == 0, "interleaved", source);
  if (table.rows == 1 || table.columns == 1) return source;
  return gathered(std::move(source), axis, shape[axis], [=](std::size_t index) {
    const std::size_t place = index % size / table.run;
    const std::size_t source_place = place % table.rows * table.columns + place / table.rows;
    const std::size_t skip = index % table.run;
    return IndexRun{index / size * size + source_place * table.run + skip, table.run - skip};
  });
}

StoredTensor concatenated(std::vector<StoredTensor> parts, std::size_t axis) {
  const DType dtype = parts.at(0).meta.dtype();
  if (std::ranges::any_of(parts, [&](const auto& part) { return part.meta.dtype() != dtype; })) {
    for (StoredTensor& part : parts) part = as_f32(std::move(part));
  }
  Shape shape = parts[0].meta.shape();
  require_view(axis < shape.size(), "joined", parts[0]);
  const AxisStep step(parts[0].meta, axis);

  // Where each part starts within a slab: the whole axis, at one index of those before it.
  std::vector<std::size_t> starts = {0};
  std::vector<StoredTensor::Reader> readers;
  std::size_t length = 0;
  std::size_t rows_per_read = 1;
  for (StoredTensor& part : parts) {
    if (axis < part.meta.shape().size()) shape[axis] = part.meta.shape()[axis];
    require_view(part.meta.shape() == shape && shape[axis] % step.indices == 0, "joined", part);
    length += shape[axis];
    starts.push_back(step.bytes_of(length));
    readers.push_back(std::move(part.read));
    rows_per_read = std::max(rows_per_read, part.rows_per_read);
  }
  shape[axis] = length;
  StoredTensor view = with_shape(parts[0], std::move(shape), {});
  view.rows_per_read = rows_per_read;
  view.read = shared_reader([starts = std::move(starts), readers = std::move(readers)](
                                std::size_t offset, std::span<std::byte> out) {
    while (!out.empty()) {
      const std::size_t within = offset % starts.back();
      const auto next = std::ranges::upper_bound(starts, within);
      const std::size_t start = *(next - 1);
      const std::size_t size = std::min(out.size(), *next - within);
      readers[static_cast<std::size_t>(next - starts.begin()) - 1](
          offset / starts.back() * (*next - start) + within - start, out.first(size));
      offset += size;
      out = out.subspan(size);
    }
  });
  return view;
}

StoredTensor stacked(std::vector<StoredTensor> parts) {
  for (StoredTensor& part : parts) {
    Shape shape = part.meta.shape();
    shape.insert(shape.begin(), 1);
    part = reshaped(std::move(part), std::move(shape));
  }
  return concatenated(std::move(parts), 0);
}

StoredTensor reshaped(StoredTensor source, Shape shape) {
  const TensorMeta meta = TensorMeta::from_shape(std::move(shape), source.meta.dtype());
  require_view(meta.numel() == source.meta.numel() && meta.byte_size() == source.meta.byte_size(),
               "reshaped", source);
  if (source.rows_per_read > 1 && meta.numel() != 0) {
    source.rows_per_read =
        divide_up(source.rows_per_read * source.meta.row_length(), meta.row_length());
  }
  source.meta = meta;
  return source;
}

StoredTensor mapped(StoredTensor source, std::function<void(std::span<float>)> change) {
  return mapped_by_place(
      std::move(source),
      [apply = std::move(change)](std::size_t, std::span<float> values) { apply(values); });
}

StoredTensor times_along(StoredTensor source, std::size_t axis, std::vector<float> factors) {
  const Shape& shape = source.meta.shape();
  require_view(axis < shape.size() && shape[axis] == factors.size(), "scaled", source);
  std::size_t stride = 1;
  for (std::size_t inner = axis + 1; inner < shape.size(); ++inner) stride *= shape[inner];
  return mapped_by_place(std::move(source), [stride, held = std::move(factors)](
                                                std::size_t first, std::span<float> values) {
    // In runs that share a factor, or along the last axis in runs of factors.
    while (!values.empty()) {
      const std::size_t index = first / stride % held.size();
      const std::size_t count =
          std::min(values.size(), stride == 1 ? held.size() - index : stride - first % stride);
      const float* factor = &held[index];
      if (stride == 1) {
        for (std::size_t i = 0; i < count; ++i) values[i] *= factor[i];
      } else {
        for (float& value : values.first(count)) value *= *factor;
      }
      values = values.subspan(count);
      first += count;
    }
  });
}

StoredTensor plus(StoredTensor source, float addend) {
  return mapped(std::move(source), [=](std::span<float> values) {
    for (float& value : values) value += addend;
  });
}

StoredTensor times(StoredTensor source, float factor) {
  return mapped(std::move(source), [=](std::span<float> values) {
    for (float& value : values) value *= factor;
  });
}

StoredTensor negated_exp(StoredTensor source) {
  return mapped(std::move(source), [](std::span<float> values) {
    // Through double, so that the bytes do not depend on the C library's last bit.
    for (float& value : values) value = static_cast<float>(-std::exp(double{value}));
  });
}

StoredTensor rounded_to(StoredTensor source, DType dtype) {
  if (source.meta.dtype() == dtype) return source;
  StoredTensor view = as_f32(std::move(source));
  view.read = shared_reader([from = view, dtype](std::size_t offset, std::span<std::byte> out) {
    const std::size_t bytes = block_bytes(dtype);
    Scratch<float> scratch;
    const std::span<float> values = read_floats(from, offset / bytes, out.size() / bytes, scratch);
    const Codec& codec = codec_of(dtype);
    // NaN and infinity are for the reader to judge.
    const auto unfit = find_unencodable(values, codec.largest);
    if (unfit && std::isfinite(values[*unfit])) {
      fail(ErrorCode::OutOfRange, "\"{}\" has {:g}, which {} cannot hold", from.name,
           values[*unfit], codec.name);
    }
    codec.encode({values}, out.data());
  });
  view.meta = TensorMeta::from_shape(view.meta.shape(), dtype);
  return view;
}

StoredTensor constant(std::vector<float> values) {
  StoredTensor view = {"", TensorMeta::from_shape({values.size()}, DType::F32), {}};
  view.read =
      shared_reader([held = std::move(values)](std::size_t offset, std::span<std::byte> out) {
        std::ranges::copy(std::as_bytes(std::span(held)).subspan(offset, out.size()), out.begin());
      });
  return view;
}

StoredTensor filled(Shape shape, float value) {
  return {"", TensorMeta::from_shape(std::move(shape), DType::F32),
          [value](std::size_t /*offset*/, std::span<std::byte> out) {
            for (std::size_t at = 0; at < out.size(); at += sizeof value) {
              std::memcpy(&out[at], &value, sizeof value);
            }
          }};
}

}  // namespace bitlathe
