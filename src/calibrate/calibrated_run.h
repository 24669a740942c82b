// Quantizing a language model with error feedback: from text, through passes over the model, to
// rounded tensors in a work folder.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/commands.h"
#include "calibrate/input_sites.h"
#include "calibrate/tensor_rounder.h"
#include "calibrate/work_folder.h"
#include "diagnosis/outcomes.h"
#include "outputs/gguf/size_plan.h"

namespace bitlathe {

class CalibratedRun {
 public:
  /// Loads the model, and says what the run will need. `target` is null unless a size is asked for.
  CalibratedRun(const QuantizeFileOptions& options, const GgufModel& model, const Plan& plan,
                const SizeTarget* target, const Context& context);

  /// For each tensor, the KL divergence that each of its options would add.
  std::vector<std::vector<double>> measure_costs(const SizeTarget& target);
  /// Rounds the plan's tensors of block types, and tells it where their bytes are.
  void round(Plan& plan);
  /// Compares the finished file with the model, on text that calibration did not see. Any
  /// `outcomes` get their divergences.
  Record evaluate(const std::filesystem::path& quantized, std::span<Outcome> outcomes);
  /// The output is in place, and the pieces are no longer needed.
  void finish() { work_.discard(); }

 private:
  using Job = std::function<void(std::size_t tensor, TensorRounder& rounder, LlamaModel& copy)>;

  void share_out_memory(const SizeTarget* target);
  void announce(const Plan& plan, const SizeTarget* target) const;
  void prepare_text();
  [[nodiscard]] std::vector<std::vector<InputSite*>> group(std::span<InputSite* const> sites) const;
  /// Calls `job` on each of `tensors`, with the moments of its input at hand.
  void with_moments(std::string_view stage, const std::vector<std::size_t>& tensors,
                    const Job& job);
  void note(const InputSite& site, const TensorRounder& rounder);

  const QuantizeFileOptions& options_;
  const GgufModel& model_;
  const Context& context_;
  std::size_t memory_limit_;
  /// Empty if the model writes the text.
  std::optional<std::string> text_;
  WorkFolder work_;
  RunnableFile file_;
  ModelPool pool_;
  std::vector<InputSite> sites_;
  std::map<std::string, InputSite*> site_of_;

  /// What is left for the moments of one pass.
  std::size_t moment_bytes_ = 0;
  std::size_t calibration_chunks_ = 0;
  TextChunks calibration_;
  TextChunks held_out_;

  std::mutex mutex_;
  Coverage coverage_;
  std::vector<std::string> warnings_;
  std::size_t resumed_ = 0;
  std::size_t passes_ = 0;
};

}  // namespace bitlathe
