#include "runtimes/llama_module/traced_graph.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "core/sizes.h"

namespace bitlathe {
namespace {

using Kind = TracedTensor::Kind;
constexpr std::size_t kNone = TracedTensor::kNone;

/// For each tensor that holds a result, the last one that touches its memory. 0 for the others.
std::vector<std::size_t> last_uses(std::span<const TracedTensor> tensors, std::size_t logits) {
  std::vector<std::size_t> last(tensors.size());
  const auto touch = [&](std::size_t used, std::size_t by) {
    const std::size_t owner = tensors[used].owner;
    const Kind kind = tensors[owner].kind;
    if (kind == Kind::Computed || kind == Kind::Lookup || kind == Kind::Blank) last[owner] = by;
  };
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    touch(i, i);
    for (const std::size_t source : tensors[i].sources) {
      if (source != kNone) touch(source, i);
    }
  }
  touch(logits, tensors.size());
  return last;
}

/// The bytes that a cut before each tensor would have to carry.
std::vector<std::size_t> live_bytes(std::span<const TracedTensor> tensors,
                                    std::span<const std::size_t> last) {
  std::vector<std::size_t> live(tensors.size() + 2);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (last[i] <= i) continue;
    live[i + 1] += ggml_nbytes(&tensors[i].tensor);
    live[last[i] + 1] -= ggml_nbytes(&tensors[i].tensor);
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

/// Between the last use of one layer's weights and the first of the next's, the cut is made where
/// least is carried. Weights of no layer start and end the model, or are shared by the layers.
std::vector<Cut> find_cuts(std::span<const TracedTensor> tensors, std::span<const std::size_t> live,
                           int (*layer_of)(std::string_view)) {
  std::vector<std::pair<std::size_t, int>> uses;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (const std::size_t source : tensors[i].sources) {
      if (source != kNone && tensors[source].kind == Kind::Weight)
        uses.emplace_back(i, layer_of(tensors[source].tensor.name));
    }
  }
  const auto in_layer = [](const auto& use) { return use.second >= 0; };
  const auto first = std::ranges::find_if(uses, in_layer);
  const auto end = std::find_if(uses.rbegin(), uses.rend(), in_layer).base();
  if (first < end) uses.erase(std::remove_if(first, end, std::not_fn(in_layer)), end);

  std::vector<Cut> cuts = {{0, tensors.size()}};
  for (std::size_t i = 1; i < uses.size(); ++i) {
    if (uses[i].second == uses[i - 1].second || uses[i].first == uses[i - 1].first) continue;
    const std::size_t from = uses[i - 1].first + 1;
    const auto between = live.subspan(from, uses[i].first + 1 - from);
    cuts.back().end =
        from + static_cast<std::size_t>(std::ranges::min_element(between) - between.begin());
    cuts.push_back({cuts.back().end, tensors.size()});
  }
  return cuts;
}

void add_once(std::vector<std::string>& names, std::string_view name) {
  if (std::ranges::find(names, name) == names.end()) names.emplace_back(name);
}

}  // namespace

TracedGraph::TracedGraph(std::vector<TracedTensor> tensors, std::vector<RunInputs> runs,
                         std::size_t logits, int (*layer_of)(std::string_view),
                         ggml_backend_dev_t device)
    : tensors_(std::move(tensors)), runs_(std::move(runs)), device_(device) {
  const std::vector<std::size_t> last = last_uses(tensors_, logits);
  const std::vector<std::size_t> live = live_bytes(tensors_, last);
  std::size_t input_bytes = 0;
  for (const auto& [index, bytes] : runs_.front()) input_bytes += bytes->size();

  cuts_ = find_cuts(tensors_, live, layer_of);
  std::set<std::size_t> carried;
  for (Cut& cut : cuts_) {
    Stage& stage = stages_.emplace_back();
    for (std::size_t i = cut.begin; i < cut.end; ++i) carried.insert(i);
    std::erase_if(carried, [&](std::size_t i) { return last[i] < cut.end; });
    for (const std::size_t i : carried) {
      const ggml_tensor& tensor = tensors_[i].tensor;
      cut.carried[i] = stage.state_bytes;
      if (tensor.type == GGML_TYPE_F32 && !ggml_is_empty(&tensor)) {
        stage.floats.push_back({stage.state_bytes / sizeof(float),
                                static_cast<std::size_t>(ggml_nrows(&tensor)),
                                static_cast<std::size_t>(tensor.ne[0])});
      }
      stage.state_bytes += round_up(ggml_nbytes(&tensor), sizeof(float));
    }
    // The state is held both as it comes and as it goes, outside of ggml.
    stage.work_bytes =
        std::ranges::max(std::span(live).subspan(cut.begin, cut.end + 1 - cut.begin));
    stage.work_bytes += input_bytes + 2 * live[cut.begin] + stage.state_bytes;
    describe_weights(cut, stage);
  }
}

bool TracedGraph::is_product(std::size_t index) const {
  const TracedTensor& node = tensors_[index];
  if (node.tensor.op != GGML_OP_MUL_MAT && node.tensor.op != GGML_OP_MUL_MAT_ID) return false;
  const TracedTensor& weight = tensors_[node.sources[0]];
  const ggml_tensor& input = tensors_[node.sources[1]].tensor;
  return weight.kind == Kind::Weight && weight.tensor.ne[3] == 1 && input.type == GGML_TYPE_F32 &&
         input.nb[0] == sizeof(float);
}

void TracedGraph::describe_weights(Cut& cut, Stage& stage) {
  // The input, its columns, the choice of experts, and their number.
  using SiteKey = std::tuple<std::size_t, std::int64_t, std::size_t, std::int64_t>;
  std::map<SiteKey, std::size_t> site_of;
  for (std::size_t i = cut.begin; i < cut.end; ++i) {
    const TracedTensor& node = tensors_[i];
    for (const std::size_t source : node.sources) {
      if (source == kNone) continue;
      const std::size_t owner = tensors_[source].owner;
      if (tensors_[owner].kind != Kind::Weight) continue;
      const char* name = tensors_[owner].tensor.name;
      weights_[name] = owner;
      add_once(node.kind == Kind::Lookup ? stage.tables : stage.weights, name);
    }
    if (!is_product(i)) continue;
    const ggml_tensor& weight = tensors_[node.sources[0]].tensor;
    if (!first_products_.try_emplace(weight.name, i).second) continue;

    const ggml_tensor& input = tensors_[node.sources[1]].tensor;
    std::size_t values = node.sources[1];
    while (tensors_[values].tensor.op == GGML_OP_RESHAPE) values = tensors_[values].sources[0];
    const bool has_experts = node.tensor.op == GGML_OP_MUL_MAT_ID;
    const SiteKey key = {values, weight.ne[0], has_experts ? node.sources[2] : kNone, weight.ne[2]};
    const auto [site, is_new] = site_of.try_emplace(key, stage.sites.size());
    if (is_new) {
      cut.products.push_back(i);
      stage.sites.push_back({.weights = {},
                             .columns = static_cast<std::size_t>(weight.ne[0]),
                             .matrices = static_cast<std::size_t>(weight.ne[2]),
                             .rows = static_cast<std::size_t>(ggml_nrows(&input)),
                             .meetings = static_cast<std::size_t>(ggml_nrows(&node.tensor)),
                             .shares_rows = has_experts && input.ne[1] < node.tensor.ne[1]});
    }
    stage.sites[site->second].weights.emplace_back(weight.name);
  }
}

std::shared_ptr<const LlamaWeight> TracedGraph::load(
    const std::string& weight, int gguf_type,
    const std::function<void(std::span<std::byte>)>& fill) const {
  // The shape is the graph's, as llama.cpp may see a weight in another than the file's.
  const auto loaded = std::make_shared<LoadedWeight>(device_, tensors_[weights_.at(weight)].tensor,
                                                     static_cast<ggml_type>(gguf_type));
  ggml_backend_buffer_set_usage(loaded->buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  const std::size_t size = ggml_nbytes(loaded->tensor);
  if (ggml_backend_buffer_is_host(loaded->buffer.get())) {
    fill({static_cast<std::byte*>(loaded->tensor->data), size});
  } else {
    std::vector<std::byte> bytes(size);
    fill(bytes);
    ggml_backend_tensor_set(loaded->tensor, bytes.data(), 0, size);
  }
  return loaded;
}

}  // namespace bitlathe
