// The Hessian of what each weight multiplies, gathered by running the model.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <set>
#include "bitlathe/hessian.h"
#include "bitlathe/report.h"
#include "calibrate/model_pool.h"
#include "calibrate/text_source.h"

namespace bitlathe {

/// An input, and the weights that multiply it.
struct InputSite {
  std::vector<std::string> weights;
  std::size_t columns;
  std::size_t matrices;
  /// One for each stacked matrix, once gathered.
  std::vector<Hessian> hessians = {};

  [[nodiscard]] std::size_t bytes() const { return matrices * columns * columns * sizeof(float); }
};

/// In the order of computation.
std::vector<InputSite> find_input_sites(const LlamaModel& model);

/// One pass over the text, as far into the model as these sites lie. The sums do not depend on the
/// number of copies.
void gather_hessians(const ModelPool& pool, const TextChunks& text,
                     std::span<InputSite* const> sites, Hessian::Form form, std::string_view stage,
                     const Context& context);

/// What calibration did and did not see.
class Coverage {
 public:
  /// A site that is added again counts once.
  void add(const InputSite& site);
  void warn(std::vector<std::string>& warnings) const;

  [[nodiscard]] Record fields() const;

 private:
  std::set<std::string> added_;
  std::size_t experts_ = 0;
  std::size_t experts_reached_ = 0;
  std::size_t skipped_ = 0;
};

}  // namespace bitlathe
