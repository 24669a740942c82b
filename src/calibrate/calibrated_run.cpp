#include "calibrate/calibrated_run.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "bitlathe/version.h"
#include "calibrate/divergence.h"
#include "calibrate/probe.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "engine/strips.h"
#include "report/fields.h"
#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

constexpr std::size_t kHeldOutChunks = 4;
// Each tensor's effect is measured once, with this type. Other types
// are taken to differ from it as their errors in the tensor's products do.
constexpr DType kProbeType = DType::Q4_0;
// For the estimate of time alone: weights that one thread rounds in a second.
constexpr double kRoundingRate = 20e6;

/// Enough samples for the moments of the widest input, unless the user knows better.
std::size_t calibration_tokens(const QuantizeFileOptions& options, const GgufModel& model) {
  if (options.tokens != 0) return options.tokens;
  std::size_t tokens = kDefaultTokens;
  for (const StoredTensor& tensor : model.tensors) {
    if (tensor.meta.shape().size() > 1) tokens = std::max(tokens, 4 * tensor.meta.row_length());
  }
  return tokens;
}

std::optional<std::string> text_to_use(const QuantizeFileOptions& options, const GgufModel& model) {
  if (options.calibration.empty() || options.calibration == kOwnText) return std::nullopt;
  return read_text(
      options.calibration,
      std::min<std::size_t>(calibration_tokens(options, model), INT32_MAX) + kDefaultTokens);
}

/// Everything that a finished piece depends on, but for the tensor and type in its name.
std::string fingerprint(const GgufModel& model, const std::optional<std::string>& text,
                        std::size_t tokens) {
  std::string print = fmt::format("bitlathe {}\n{} tokens of text {:x}\n", version(), tokens,
                                  text ? std::hash<std::string>()(*text) : 0);
  for (const std::filesystem::path& file : model.files) {
    print += fmt::format("{} {} {}\n", std::filesystem::canonical(file).string(),
                         std::filesystem::file_size(file),
                         std::filesystem::last_write_time(file).time_since_epoch().count());
  }
  return print;
}

/// A dry run must leave the output's folder, and any work of an interrupted run there, alone.
std::filesystem::path work_place(const QuantizeFileOptions& options) {
  if (!options.dry_run) return options.output;
  return std::filesystem::temp_directory_path() / fmt::format("{:x}", std::random_device()());
}

bool is_rounded(const PlannedTensor& tensor) {
  return !tensor.copied() && codec_of(tensor.dtype).block_format != nullptr;
}

ActOrder order_for(std::span<const Codec* const> codecs) {
  std::vector<const BlockFormat*> formats;
  for (const Codec* codec : codecs) formats.push_back(codec->block_format);
  return act_order_for(formats);
}

}  // namespace

CalibratedRun::CalibratedRun(const QuantizeFileOptions& options, const GgufModel& model,
                             const Plan& plan, const SizeTarget* target, const Context& context)
    : options_(options),
      model_(model),
      context_(context),
      memory_limit_(memory_limit(options.max_memory)),
      text_(text_to_use(options, model)),
      work_(work_place(options), fingerprint(model, text_, calibration_tokens(options, model))),
      file_(model, work_.path(), context),
      pool_(file_.path(), context),
      sites_(find_input_sites(pool_[0])) {
  if (options.dry_run) work_.discard();
  for (InputSite& site : sites_) {
    for (const std::string& weight : site.weights) site_of_[weight] = &site;
  }
  calibration_chunks_ =
      divide_up(std::min<std::size_t>(calibration_tokens(options, model), INT32_MAX),
                pool_[0].chunk_tokens());
  if (text_) prepare_text();
  share_out_memory(target);
  announce(plan, target);
  if (!text_) prepare_text();
}

void CalibratedRun::share_out_memory(const SizeTarget* target) {
  std::size_t widest = 0;
  std::size_t largest_site = 0;
  std::size_t all_sites = 0;
  for (const InputSite& site : sites_) {
    widest = std::max(widest, site.columns);
    largest_site = std::max(largest_site, site.bytes());
    all_sites += site.bytes();
  }
  std::size_t largest_tensor = 0;
  for (const StoredTensor& tensor : model_.tensors)
    largest_tensor = std::max(largest_tensor, tensor.meta.byte_size());
  // A weight is resident while it is used. Measuring keeps a changed copy of it too, and logits.
  const std::size_t logits = pool_[0].chunk_tokens() * pool_[0].vocabulary_size() * sizeof(float);
  const std::size_t running = pool_.bytes_per_copy() + largest_tensor;
  const bool probes = target != nullptr || !options_.report.empty();
  const std::size_t each = running + TensorRounder::bytes_for(widest, context_.threads()) +
                           (probes ? largest_tensor + logits : 0);
  const std::size_t fixed = kProgramBytes + (probes ? logits : 0);

  // In the end the model and its quantized form run side by side.
  const std::size_t least = std::max(fixed + each + largest_site, kProgramBytes + 2 * running);
  if (least > memory_limit_) {
    fail(ErrorCode::LimitExceeded,
         "calibrating this model needs more than {} of memory; give --max-memory {} or more",
         megabytes(memory_limit_), megabytes(round_up(least + least / 50, 1'000'000)));
  }
  // More copies, unless they leave so little for the moments that the passes multiply.
  const std::size_t spare = memory_limit_ - fixed;
  pool_.resize(
      pool_.copies_within(spare - std::max(largest_site, std::min(spare / 2, all_sites)), each));
  moment_bytes_ = spare - pool_.size() * each;
}

std::vector<std::vector<InputSite*>> CalibratedRun::group(std::span<InputSite* const> sites) const {
  std::vector<std::vector<InputSite*>> groups;
  std::size_t room = 0;
  for (InputSite* site : sites) {
    if (groups.empty() || site->bytes() > room) {
      groups.emplace_back();
      room = moment_bytes_;
    }
    groups.back().push_back(site);
    room -= site->bytes();
  }
  return groups;
}

void CalibratedRun::announce(const Plan& plan, const SizeTarget* target) const {
  std::size_t all_sites = 0;
  for (const InputSite& site : sites_) all_sites += site.bytes();
  double weights = 0;
  for (const PlannedTensor& tensor : plan.tensors)
    weights += static_cast<double>(tensor.source->meta.numel());

  // On average a pass stops halfway through the model, but the last goes all the way.
  const std::size_t passes = divide_up(std::max<std::size_t>(all_sites, 1), moment_bytes_);
  const auto text = static_cast<double>(calibration_chunks_);
  double chunks =
      text * static_cast<double>(passes + 1) / 2 * (target != nullptr && passes > 1 ? 2 : 1) +
      2 * kHeldOutChunks;
  if (!text_) chunks += 3 * text;
  const int probes = (target != nullptr ? 1 : 0) + (options_.report.empty() ? 0 : 1);
  chunks += static_cast<double>(site_of_.size() * Probe::tokens_for(site_of_.size(), pool_[0])) /
            static_cast<double>(pool_[0].chunk_tokens()) * 1.5 * probes;
  const double seconds = chunks * pool_.seconds_per_chunk() +
                         weights * (target != nullptr ? 3 : 1) / kRoundingRate / context_.threads();
  const std::size_t output =
      target != nullptr ? std::min(target->bytes(), total_size(model_.files)) : plan.file_size;
  report_notice(
      context_,
      fmt::format("calibrating on {} tokens: about {} of memory, {} of disk and {}; if it is "
                  "interrupted, the same command goes on from where it was",
                  calibration_chunks_ * pool_[0].chunk_tokens(),
                  megabytes(memory_limit_ - moment_bytes_ + std::min(all_sites, moment_bytes_)),
                  megabytes(2 * output + (file_.is_temporary() ? total_size(model_.files) : 0)),
                  seconds < 120 ? fmt::format("{:.0f} s", std::ceil(seconds))
                                : fmt::format("{:.0f} minutes", seconds / 60)));
}

void CalibratedRun::prepare_text() {
  const std::size_t wanted = calibration_chunks_ + kHeldOutChunks;
  if (text_) {
    calibration_ = cut_text(pool_[0], *text_, options_.calibration, 2, wanted);
  } else if (work_.has("text")) {
    calibration_ = cut_tokens(pool_[0], work_.load<Token>("text"));
  } else {
    calibration_ = sample_text(pool_, wanted, moment_bytes_, context_);
    std::vector<Token> tokens;
    for (const std::vector<Token>& chunk : calibration_)
      tokens.insert(tokens.end(), chunk.begin(), chunk.end());
    work_.save("text", tokens);
  }
  // A short text gives up an eighth, and at least one chunk.
  const std::size_t count = calibration_.size();
  calibration_chunks_ =
      std::min(calibration_chunks_, count - std::clamp<std::size_t>(count / 8, 1, kHeldOutChunks));
  held_out_.assign(calibration_.begin() + static_cast<std::ptrdiff_t>(calibration_chunks_),
                   calibration_.end());
  calibration_.resize(calibration_chunks_);

  const std::size_t tokens = calibration_chunks_ * pool_[0].chunk_tokens();
  const auto widest = std::ranges::max_element(sites_, {}, &InputSite::columns);
  if (widest != sites_.end() && tokens < 2 * widest->columns) {
    warnings_.push_back(
        fmt::format("{} tokens are few for inputs of {} columns; {} would lose less", tokens,
                    widest->columns, 4 * widest->columns));
  }
}

void CalibratedRun::note(const InputSite& site, const TensorRounder& rounder) {
  using enum FeedbackFactor::Quality;
  if (rounder.quality() == Full) return;
  std::string warning =
      fmt::format("the inputs of \"{}\" are nearly dependent, so {}", site.weights.front(),
                  rounder.quality() == Damped ? "its error feedback is damped more than usual"
                                              : "it is rounded without error feedback");
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(std::move(warning));
}

void CalibratedRun::with_moments(std::string_view stage, const std::vector<std::size_t>& tensors,
                                 const Job& job) {
  std::map<InputSite*, std::vector<std::size_t>> tensors_of;
  for (const std::size_t tensor : tensors) {
    const auto site = site_of_.find(model_.tensors[tensor].name);
    tensors_of[site == site_of_.end() ? nullptr : site->second].push_back(tensor);
  }
  const auto work_on = [&](const std::vector<InputSite*>& sites) {
    for_each_on_workers(context_, stage, sites.size(), pool_.size(),
                        [&](std::size_t i, std::size_t copy) {
                          TensorRounder rounder(sites[i], context_);
                          for (const std::size_t tensor : tensors_of.at(sites[i]))
                            job(tensor, rounder, pool_[copy]);
                          if (sites[i] != nullptr) note(*sites[i], rounder);
                        });
  };

  std::vector<InputSite*> at_hand;
  std::vector<InputSite*> missing;
  for (const auto& [site, unused] : tensors_of)
    (site == nullptr || !site->moments.empty() ? at_hand : missing).push_back(site);
  work_on(at_hand);
  const std::vector<std::vector<InputSite*>> groups = group(missing);
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (InputSite& site : sites_) site.moments.clear();
    release_freed_memory();
    const std::string name = groups.size() == 1
                                 ? "calibrating"
                                 : fmt::format("calibrating, pass {} of {}", i + 1, groups.size());
    gather_moments(pool_, calibration_, groups[i], Hessian::Keep::AllProducts, name, context_);
    ++passes_;
    for (const InputSite* site : groups[i]) coverage_.add(*site);
    work_on(groups[i]);
  }
}

std::vector<std::vector<double>> CalibratedRun::measure_costs(const SizeTarget& target) {
  const auto piece = [](std::size_t tensor) { return fmt::format("{}.costs", tensor); };
  std::vector<std::size_t> unmeasured;
  for (std::size_t i = 0; i < model_.tensors.size(); ++i) {
    if (!target.block_options(i).empty() && !work_.has(piece(i))) unmeasured.push_back(i);
  }
  const Probe prober(pool_[0], calibration_, site_of_.size());

  with_moments(
      "measuring", unmeasured, [&](std::size_t index, TensorRounder& rounder, LlamaModel& copy) {
        const PlannedTensor& tensor = target.smallest().tensors[index];
        const Codec& stored = codec_of(tensor.source->meta.dtype());
        const Codec& probe = codec_of(kProbeType);
        std::vector<const Codec*> codecs = target.block_options(index);
        codecs.push_back(&probe);
        const ActOrder order = order_for(codecs);
        std::vector<double> costs = rounder.sample_losses(tensor, codecs, order);

        std::vector<std::byte> changed(tensor.source->meta.byte_size());
        rounder.round(
            tensor, probe, order, [&](std::size_t first, std::span<const std::byte> encoded) {
              std::vector<float> restored(encoded.size() / probe.block_bytes * probe.block_values);
              probe.decode(encoded.data(), restored);
              stored.encode({restored}, &changed[stored.row_bytes(first)]);
            });
        // What the probe did not reach, such as a rare expert, still counts for a little.
        const double divergence = 1e-7 + prober.divergence(copy, tensor.source->name, changed);
        const double per_loss =
            (std::isfinite(divergence) ? divergence : 1e3) / std::max(costs.back(), 1e-30);
        costs.pop_back();
        for (double& cost : costs) cost *= per_loss;
        work_.save(piece(index), costs);
      });

  std::vector<std::vector<double>> costs(model_.tensors.size());
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (!target.block_options(i).empty()) costs[i] = work_.load<double>(piece(i));
  }
  return costs;
}

void CalibratedRun::round(Plan& plan) {
  std::vector<std::size_t> unrounded;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    PlannedTensor& tensor = plan.tensors[i];
    if (!is_rounded(tensor)) continue;
    const std::string piece = fmt::format("{}.{}", i, dtype_name(tensor.dtype));
    tensor.encoded = work_.path() / piece;
    work_.has(piece) ? void(++resumed_) : unrounded.push_back(i);
  }
  if (resumed_ != 0)
    report_notice(context_, fmt::format("resuming: {} of {} tensors are done", resumed_,
                                        resumed_ + unrounded.size()));

  with_moments("rounding", unrounded, [&](std::size_t index, TensorRounder& rounder, LlamaModel&) {
    const PlannedTensor& tensor = plan.tensors[index];
    const Codec* codec = &codec_of(tensor.dtype);
    OutputFile piece(tensor.encoded);
    rounder.round(tensor, *codec, order_for({&codec, 1}),
                  [&](std::size_t first, std::span<const std::byte> encoded) {
                    piece.write(codec->row_bytes(first), encoded);
                  });
    piece.commit();
  });
  for (InputSite& site : sites_) site.moments.clear();
  release_freed_memory();
  coverage_.warn(warnings_);
  std::ranges::sort(warnings_);
  plan.warnings.insert(plan.warnings.end(), warnings_.begin(), warnings_.end());
}

Record CalibratedRun::evaluate(const std::filesystem::path& quantized,
                               std::span<Outcome> outcomes) {
  if (!outcomes.empty()) measure_divergences(pool_, held_out_, outcomes, context_);
  const std::size_t pairs =
      pool_.copies_within(memory_limit_ - kProgramBytes, 3 * pool_.bytes_per_copy());
  pool_.resize(std::min(pairs, pool_.size()));
  ModelPool other(quantized, context_, pool_.size());
  Record record = {
      text_field("calibration", "calibrated on", text_ ? options_.calibration : kOwnText),
      count_field("calibration_tokens", "calibration tokens",
                  calibration_chunks_ * pool_[0].chunk_tokens()),
      count_field("calibration_passes", "", passes_), count_field("resumed_tensors", "", resumed_)};
  append(record, coverage_.fields());
  append(record, compare_predictions(pool_, other, held_out_, context_));
  return record;
}

}  // namespace bitlathe
