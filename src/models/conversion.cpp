#include "models/conversion.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "files/stored/decoded.h"

namespace bitlathe {

Scope Scope::in(std::string_view source, std::string_view target) const {
  Scope inner = *this;
  inner.source_ += source;
  inner.target_ += target;
  return inner;
}

Scope Scope::layer(std::size_t index, std::string_view source, std::string_view target) const {
  return in(fmt::format("{}{}.", source, index), fmt::format("{}{}.", target, index));
}

bool Scope::has(std::string_view source) const {
  return weights_->find(source_ + std::string(source)) != nullptr;
}

bool Scope::has_any(std::string_view start) const {
  return weights_->has_any(source_ + std::string(start));
}

bool Scope::has(std::string_view source, const Shape& shape) const {
  const StoredTensor* tensor = weights_->find(source_ + std::string(source));
  return tensor != nullptr && tensor->meta.shape() == shape;
}

StoredTensor Scope::take(std::string_view source, const Shape& shape) const {
  return weights_->take(source_ + std::string(source), shape);
}

void Scope::ignore(std::string_view start) const { weights_->ignore(source_ + std::string(start)); }

void Scope::add(std::string_view target, StoredTensor tensor) const {
  if (tensor.meta.shape().size() < 2) {
    add_f32(target, std::move(tensor));
    return;
  }
  if (model_->metadata.text("general.architecture") == "clip" &&
      tensor.meta.dtype() != DType::BF16) {
    tensor = rounded_to(std::move(tensor), DType::F16);
  }
  tensor.name = target_ + std::string(target);
  model_->tensors.push_back(std::move(tensor));
}

void Scope::add_f32(std::string_view target, StoredTensor tensor) const {
  tensor.name = target_ + std::string(target);
  model_->tensors.push_back(as_f32(std::move(tensor)));
}

void Scope::copy(std::string_view source, std::string_view target, const Shape& shape) const {
  add(target, take(source, shape));
}

void Scope::copy_with_bias(std::string_view source, std::string_view target,
                           const Shape& shape) const {
  in(source, target).copy(".weight", ".weight", shape);
  in(source, target).copy(".bias", ".bias", {shape.at(0)});
}

void Conversion::set_size(std::string_view key, std::size_t value) const {
  check_size(key, value);
  model_->metadata.set(full_key(key), static_cast<std::uint32_t>(value));
}

void Conversion::set_sizes(std::string_view key, std::span<const std::size_t> values) const {
  std::vector<std::int32_t> narrow;
  for (const std::size_t value : values) {
    check_size(key, value);
    narrow.push_back(static_cast<std::int32_t>(value));
  }
  model_->metadata.set_array(full_key(key), narrow);
}

void Conversion::set_number(std::string_view key, double value) const {
  model_->metadata.set(full_key(key), static_cast<float>(value));
}

void Conversion::set_text(std::string_view key, std::string_view value) const {
  model_->metadata.set(full_key(key), value);
}

void Conversion::set_flag(std::string_view key, bool value) const {
  model_->metadata.set_flag(full_key(key), value);
}

void Conversion::set_flags(std::string_view key, const std::vector<bool>& values) const {
  model_->metadata.set_flags(full_key(key), values);
}

void Conversion::warn(std::string warning) const {
  if (has_weights() && std::ranges::count(model_->warnings, warning) == 0) {
    model_->warnings.push_back(std::move(warning));
  }
}

std::string Conversion::full_key(std::string_view key) const {
  return fmt::format("{}.{}", model_->metadata.text("general.architecture").value_or(""), key);
}

void Conversion::check_size(std::string_view key, std::size_t value) const {
  if (value <= kLargestSize) return;
  fail(ErrorCode::LimitExceeded, "{}: config.json makes {} {}; the limit is {}",
       config.folder().string(), full_key(key), value, kLargestSize);
}

}  // namespace bitlathe
