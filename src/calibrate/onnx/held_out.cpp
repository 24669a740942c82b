#include "calibrate/onnx/held_out.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "bitlathe/error.h"
#include "calibrate/onnx/sessions.h"

namespace bitlathe::onnx {
namespace {

/// One sample in this many is final, up to a number that bounds the time and memory of trials.
constexpr std::size_t kFinalEvery = 4;
constexpr std::size_t kMostHeldOut = 32;
constexpr std::size_t kMostValidation = 256;
/// Fewer give a figure that may be far off.
constexpr std::size_t kEnoughFinal = 8;

/// `count` of [0, total), evenly spread.
std::vector<std::size_t> spread(std::size_t count, std::size_t total) {
  std::vector<std::size_t> indexes(count);
  for (std::size_t i = 0; i < count; ++i) indexes[i] = (i + 1) * total / count - 1;
  return indexes;
}

}  // namespace

HeldOut::HeldOut(const Model& model, const Session& original, const Samples* validation,
                 const Samples* calibration, const Context& context)
    : is_made_up_(validation == nullptr && calibration == nullptr) {
  const auto keeper = [&](Reference& reference) {
    return [&, &to = reference, session = seeded_session(model, original, context)](
               const Sample& sample, std::size_t index) {
      if (!errors_) errors_.emplace(model, sample, context);
      const std::vector<TensorData> views = session.run(sample, errors_->outputs());
      to.wanted.push_back(views);
      to.samples.push_back(sample);
      to.indexes.push_back(index);
    };
  };
  if (validation != nullptr) {
    validation->for_each(spread(std::min(validation->size(), kMostValidation), validation->size()),
                         "measuring", context, keeper(final_));
  }
  if (calibration != nullptr) {
    rest_ = calibration->all();
    if (validation == nullptr) {
      // Neighbouring samples are often alike, as frames of a film are, so these stay together.
      const std::size_t count =
          std::clamp<std::size_t>(rest_.size() / kFinalEvery, 1, kMostHeldOut);
      calibration->for_each(std::span(rest_).last(count), "measuring", context, keeper(final_));
      final_calibrates_ = rest_.size() == 1;
      if (!final_calibrates_) rest_.resize(rest_.size() - count);
    }
    calibration->for_each(spread(std::min(rest_.size(), kMostHeldOut), rest_.size()), "measuring",
                          context, keeper(choosing_));
  }
  try {
    if (const auto sample = is_made_up_ ? made_up_sample(model.graph.inputs) : std::nullopt)
      keeper(final_)(*sample, 0);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::BadFile) throw;
    errors_.reset();
  }
  lacks_numbers_ = errors_ && errors_->outputs().empty();
  if (lacks_numbers_) errors_.reset();
  if (!errors_) return;
  // The float model beside itself shows whether there is anything to compare.
  OutputErrors trial = *errors_;
  for (const std::vector<TensorData>& wanted : final_.wanted) trial.add(0, wanted, wanted);
  if (!is_made_up_) trial.require_numbers();
  if (trial.measures_nothing()) errors_.reset();
}

std::vector<std::string> HeldOut::warnings() const {
  if (lacks_numbers_) return {"nothing was measured, since no output is a tensor of numbers"};
  if (is_made_up_) {
    return {fmt::format(
        "{}; pass real inputs to --validation, and harmful nodes will be kept in float",
        errors_ ? "the error was measured on one made-up input, and may say nothing of real ones"
                : "nothing was measured, since the model does not run on made-up inputs")};
  }
  if (final_calibrates_) {
    return {
        "one sample served both to calibrate and to measure, so the error looks lower than it "
        "is; give 32 or more"};
  }
  if (final_.samples.size() >= kEnoughFinal) return {};
  return {fmt::format("the error comes from few samples ({}), and may be far off; give more",
                      final_.samples.size())};
}

OutputErrors HeldOut::measure(const Reference& reference, const Session& session,
                              std::size_t most) const {
  OutputErrors errors = *errors_;
  for (std::size_t i = 0; i < std::min(reference.samples.size(), most); ++i) {
    errors.add(reference.indexes[i], reference.wanted[i],
               session.run(reference.samples[i], errors.outputs()));
  }
  return errors;
}

bool HeldOut::share_final_samples(const Model& model, const Session& original,
                                  const Context& context) {
  if (final_.samples.size() < 2) return false;
  const Reference all = std::exchange(final_, {});
  for (std::size_t i = 0; i < all.samples.size(); ++i) {
    // In front, where ranking the nodes sees them.
    Reference& to = i % 2 == 0 ? choosing_ : final_;
    to.samples.insert(to.samples.begin() + std::ptrdiff_t(i / 2), all.samples[i]);
    to.indexes.insert(to.indexes.begin() + std::ptrdiff_t(i / 2), all.indexes[i]);
  }
  // Random numbers depend on the order of the samples.
  for (Reference* reference : {&choosing_, &final_}) {
    const Session session = seeded_session(model, original, context);
    reference->wanted.clear();
    for (const Sample& sample : reference->samples) {
      const std::vector<TensorData> views = session.run(sample, errors_->outputs());
      reference->wanted.push_back(views);
    }
  }
  return true;
}

}  // namespace bitlathe::onnx
