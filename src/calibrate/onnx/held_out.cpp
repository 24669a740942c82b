#include "calibrate/onnx/held_out.h"

#include <algorithm>

#include "bitlathe/error.h"

namespace bitlathe::onnx {
namespace {

/// One sample in this many is held out, up to a number that bounds the guard's time and memory.
constexpr std::size_t kHeldOutEvery = 4;
constexpr std::size_t kMostHeldOut = 32;
constexpr std::size_t kMostValidation = 256;

/// `count` of [0, total), evenly spread.
std::vector<std::size_t> spread(std::size_t count, std::size_t total) {
  std::vector<std::size_t> indexes(count);
  for (std::size_t i = 0; i < count; ++i) indexes[i] = (i + 1) * total / count - 1;
  return indexes;
}

}  // namespace

HeldOut::HeldOut(const Model& model, const Session& original, const Samples* validation,
                 const Samples* calibration, const Context& context) {
  if (calibration != nullptr) rest_ = calibration->all();
  const auto keep = [&](const Sample& sample, std::size_t) {
    if (!errors_) errors_.emplace(model, sample, context);
    const std::vector<TensorData> views = original.run(sample, errors_->outputs());
    wanted_.push_back(views);
    samples_.push_back(sample);
  };
  if (validation != nullptr) {
    validation->for_each(spread(std::min(validation->size(), kMostValidation), validation->size()),
                         "measuring", context, keep);
  } else if (calibration != nullptr) {
    const std::size_t total = calibration->size();
    const auto taken =
        spread(std::clamp<std::size_t>(total / kHeldOutEvery, 1, kMostHeldOut), total);
    calibration->for_each(taken, "measuring", context, keep);
    if (total == 1) {
      warnings_.emplace_back(
          "one sample served both to calibrate and to measure, so the error looks lower than it "
          "is; give 32 or more");
    } else {
      std::erase_if(rest_, [&](std::size_t i) { return std::ranges::binary_search(taken, i); });
    }
  } else {
    try {
      if (const auto sample = made_up_sample(model.graph.inputs)) keep(*sample, 0);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::BadFile) throw;
      errors_.reset();
    }
    warnings_
        .emplace_back(errors_
                          ? "the error was measured on one made-up input"
                          : "nothing was measured, since the model does not run on made-up inputs")
        .append("; pass real inputs to --validation, and harmful nodes will be kept in float");
  }
  if (errors_ && errors_->outputs().empty()) {
    warnings_.emplace_back("nothing was measured, since no output is a tensor of numbers");
    errors_.reset();
  }
}

OutputErrors HeldOut::measure(const Session& session, std::size_t most) const {
  OutputErrors errors = *errors_;
  for (std::size_t i = 0; i < std::min(samples_.size(), most); ++i)
    errors.add(wanted_[i], session.run(samples_[i], errors.outputs()));
  return errors;
}

}  // namespace bitlathe::onnx
