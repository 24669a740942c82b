#include "runtimes/llama_module/worker.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "core/fail.h"
#include "core/parallel.h"
#include "runtimes/llama_module/products.h"
#include "runtimes/llama_module/traced_graph.h"

namespace bitlathe {
namespace {

/// A graph for ggml to compute, and what goes into its leaves.
struct Computation {
  explicit Computation(std::size_t most_tensors)
      : size(most_tensors),
        context(make_ggml_context(size, ggml_graph_overhead_custom(size, false))),
        graph(ggml_new_graph_custom(context.get(), size, false)) {}

  /// Null `bytes` are zeros.
  ggml_tensor* feed(ggml_tensor* leaf, const void* bytes) {
    ggml_set_input(leaf);
    ggml_build_forward_expand(graph, leaf);
    return feeds.emplace_back(leaf, bytes).first;
  }

  std::size_t size;
  ggml_context_ptr context;
  ggml_cgraph* graph;
  std::vector<std::pair<ggml_tensor*, const void*>> feeds;
};

/// Keeps ggml from using the tensor's memory for something else.
ggml_tensor* keep(ggml_tensor* tensor) {
  ggml_set_output(tensor->view_src != nullptr ? tensor->view_src : tensor);
  return tensor;
}

void round_rows(ggml_tensor* out, const ggml_tensor* rows, int, int, void* rounder) {
  std::memmove(out->data, rows->data, ggml_nbytes(out));
  (*static_cast<const StageHooks::Rounder*>(rounder))(
      {static_cast<float*>(out->data), ggml_nbytes(out) / sizeof(float)},
      static_cast<std::size_t>(out->ne[0]));
}

/// Makes one stage of a traced graph anew.
class StageBuilder {
 public:
  StageBuilder(const StageJob& job, std::size_t run, const State& state, bool uses_blas)
      : job_(job),
        graph_(dynamic_cast<const TracedGraph&>(job.graph)),
        inputs_(graph_.inputs(run)),
        state_(state),
        uses_blas_(uses_blas),
        cut_(graph_.cut(job.stage)),
        // What comes from earlier stages is seldom more than a few tensors.
        computation_((cut_.end - cut_.begin + cut_.carried.size() + 16) * 4) {}

  Computation& build() {
    std::size_t end = job_.wants_state ? cut_.end : cut_.begin;
    for (const std::size_t site : job_.watched) end = std::max(end, cut_.products[site]);
    for (std::size_t i = cut_.begin; i < end; ++i) {
      if (graph_[i].kind == TracedTensor::Kind::Computed) add_node(i);
    }
    for (const std::size_t site : job_.watched) {
      const TracedTensor& product = graph_[cut_.products[site]];
      const bool has_experts = product.tensor.op == GGML_OP_MUL_MAT_ID;
      watched_.emplace_back(keep(tensor(product.sources[1])),
                            has_experts ? keep(tensor(product.sources[2])) : nullptr);
    }
    if (job_.wants_state) {
      for (const auto& [index, offset] : cut_.carried) keep(tensor(index));
    }
    return computation_;
  }

  /// Once it has been computed.
  [[nodiscard]] StageResult result() const {
    const Stage& stage = graph_.stages()[job_.stage];
    StageResult result = {State(job_.wants_state ? stage.state_bytes : 0), {}};
    if (job_.wants_state) {
      for (const auto& [index, offset] : cut_.carried) {
        const ggml_tensor* carried = made_.at(index);
        ggml_backend_tensor_get(carried, result.state.data() + offset, 0, ggml_nbytes(carried));
      }
    }
    for (std::size_t i = 0; i < watched_.size(); ++i) {
      result.seen.push_back(read_site_rows(watched_[i].first, watched_[i].second,
                                           stage.sites[job_.watched[i]].matrices));
    }
    for (const auto& [cache, values] : cached_)
      job_.hooks->see_cached(cache, read_site_rows(values, nullptr, 1).values);
    return result;
  }

 private:
  void apply_hooks(std::size_t index, std::span<ggml_tensor*> sources) {
    const StageHooks& hooks = *job_.hooks;
    const TracedTensor& traced = graph_[index];
    if (hooks.see_cached && traced.tensor.op == GGML_OP_SET_ROWS &&
        sources[0]->type == GGML_TYPE_F32)
      cached_.emplace_back(graph_[traced.owner].tensor.name, keep(sources[0]));
    if (!graph_.is_product(index)) return;
    const auto rounder = hooks.input_rounders.find(graph_[traced.sources[0]].tensor.name);
    if (rounder == hooks.input_rounders.end()) return;
    ggml_context* context = computation_.context.get();
    sources[1] = ggml_map_custom1(context, ggml_cont(context, sources[1]), round_rows, 1,
                                  const_cast<StageHooks::Rounder*>(&rounder->second));
  }

  ggml_tensor* shaped_like(const ggml_tensor& model) {
    ggml_tensor* made =
        ggml_new_tensor(computation_.context.get(), model.type, GGML_MAX_DIMS, model.ne);
    std::ranges::copy(model.nb, made->nb);
    return ggml_set_name(made, model.name);
  }

  // NOLINTBEGIN(misc-no-recursion): from a view to its owner, which is no view.
  ggml_tensor* tensor(std::size_t index) {
    if (index == TracedTensor::kNone) return nullptr;
    if (const auto found = made_.find(index); found != made_.end()) return found->second;
    ggml_tensor* made = graph_[index].owner != index ? view(index) : leaf(index);
    return made_[index] = made;
  }

  /// An earlier stage's view, or its operation in place, is a plain view here.
  ggml_tensor* view(std::size_t index) {
    ggml_tensor* made = shaped_like(graph_[index].tensor);
    made->op = GGML_OP_VIEW;
    made->view_src = made->src[0] = tensor(graph_[index].owner);
    made->view_offs = graph_[index].tensor.view_offs;
    ggml_build_forward_expand(computation_.graph, made);
    return made;
  }
  // NOLINTEND(misc-no-recursion)

  ggml_tensor* leaf(std::size_t index) {
    using enum TracedTensor::Kind;
    const TracedTensor& traced = graph_[index];
    if (traced.kind == Kept) return traced.kept;
    if (traced.kind == Weight)
      return dynamic_cast<const LoadedWeight&>(*job_.weights.loaded.at(traced.tensor.name)).tensor;
    const void* bytes = nullptr;
    if (traced.kind == Input) {
      bytes = inputs_.at(index)->data();
    } else if (index < cut_.begin) {
      bytes = state_.data() + graph_.cut(job_.stage - 1).carried.at(index);
    } else if (traced.kind == Lookup) {
      bytes = look_up(traced);
    }
    return computation_.feed(shaped_like(traced.tensor), bytes);
  }

  const float* look_up(const TracedTensor& lookup) {
    const ggml_tensor& table = graph_[lookup.sources[0]].tensor;
    const std::vector<std::byte>& rows = *inputs_.at(lookup.sources[1]);
    const auto columns = static_cast<std::size_t>(table.ne[0]);
    std::vector<float>& values = looked_up_.emplace_back(ggml_nelements(&lookup.tensor));
    std::vector<std::byte> stored(table.nb[1]);
    for (std::size_t i = 0; i * columns < values.size(); ++i) {
      std::uint32_t row = 0;
      std::memcpy(&row, &rows[i * sizeof row], sizeof row);
      if (row >= table.ne[1]) fail_to_run(fmt::format("\"{}\" has no row {}", table.name, row));
      job_.weights.tables.at(table.name)->read(row * stored.size(), stored);
      rows_to_float(table.type, stored.data(), std::span(values).subspan(i * columns, columns));
    }
    return values.data();
  }

  void add_node(std::size_t index) {
    const TracedTensor& traced = graph_[index];
    std::array<ggml_tensor*, GGML_MAX_SRC> sources = {};
    std::ranges::transform(traced.sources, sources.begin(),
                           [&](std::size_t source) { return tensor(source); });
    if (job_.hooks != nullptr) apply_hooks(index, sources);
    ggml_tensor* made = nullptr;
    if (uses_blas_ && graph_.is_product(index) && suits_blas(traced.tensor, sources[0]->type)) {
      made = blas_product(computation_.context.get(), traced.tensor, sources);
    } else {
      made = shaped_like(traced.tensor);
      made->op = traced.tensor.op;
      std::ranges::copy(traced.tensor.op_params, made->op_params);
      std::ranges::copy(sources, made->src);
      // A cast is its own destination.
      if (made->op == GGML_OP_CPY && made->src[1] == nullptr) made->src[1] = made;
      if (traced.owner != index) made->view_src = tensor(traced.owner);
      made->view_offs = traced.tensor.view_offs;
    }
    ggml_build_forward_expand(computation_.graph, made_[index] = made);
  }

  const StageJob& job_;
  const TracedGraph& graph_;
  const RunInputs& inputs_;
  const State& state_;
  bool uses_blas_;
  const Cut& cut_;
  Computation computation_;
  std::unordered_map<std::size_t, ggml_tensor*> made_;
  std::deque<std::vector<float>> looked_up_;
  /// The input of each watched site, and its choice of experts.
  std::vector<std::pair<ggml_tensor*, ggml_tensor*>> watched_;
  std::vector<std::pair<std::string_view, ggml_tensor*>> cached_;
};

class DeviceWorker final : public LlamaWorker {
 public:
  DeviceWorker(ggml_backend_dev_t device, int threads, const Context& context)
      : device_(device), context_(context) {
    if (device != cpu_device()) backends_.emplace_back(ggml_backend_dev_init(device, nullptr));
    backends_.emplace_back(ggml_backend_dev_init(cpu_device(), nullptr));
    if (!backends_.front()) fail_to_allocate(device, "its own start");
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(cpu_device());
    backend_function<ggml_backend_set_n_threads_t>(cpu, "ggml_backend_set_n_threads")(
        backends_.back().get(), threads);
    backend_function<ggml_backend_set_abort_callback_t>(cpu, "ggml_backend_set_abort_callback")(
        backends_.back().get(),
        [](void* self) { return static_cast<DeviceWorker*>(self)->context_.cancelled(); }, this);
  }

  StageResult run(const StageJob& job, std::size_t run, const State& state) override {
    StageBuilder builder(job, run, state, job.kernels == Kernels::Fast && backends_.size() == 1);
    compute(builder.build());
    return builder.result();
  }

  void add_products(blas::View<const float> rows, std::size_t count, std::size_t columns,
                    blas::View<float> sums) override {
    // Some devices multiply in f16, so each column is scaled to at most 1.
    std::vector<float> scales(columns, 1e-20F);
    for (std::size_t row = 0; row < count; ++row) {
      for (std::size_t i = 0; i < columns; ++i)
        scales[i] = std::max(scales[i], std::abs(rows.data[row * rows.stride + i]));
    }
    std::vector<float> values(count * columns);
    for (std::size_t row = 0; row < count; ++row) {
      for (std::size_t i = 0; i < columns; ++i)
        values[row * columns + i] = rows.data[row * rows.stride + i] / scales[i];
    }

    Computation computation(16);
    ggml_context* context = computation.context.get();
    ggml_tensor* input = computation.feed(
        ggml_new_tensor_2d(context, GGML_TYPE_F32, static_cast<std::int64_t>(columns),
                           static_cast<std::int64_t>(count)),
        values.data());
    ggml_tensor* by_column = ggml_cont(context, ggml_transpose(context, input));
    ggml_tensor* products = keep(ggml_mul_mat(context, by_column, by_column));
    ggml_prec_set_acc(products, GGML_PREC_F32);
    ggml_build_forward_expand(computation.graph, products);
    compute(computation);

    // They come back a piece at a time, through `values`.
    for (std::size_t first = 0; first < columns; first += count) {
      const std::size_t end = std::min(first + count, columns);
      ggml_backend_tensor_get(products, values.data(), first * products->nb[1],
                              (end - first) * products->nb[1]);
      for (std::size_t i = first; i < end; ++i) {
        for (std::size_t j = 0; j <= i; ++j)
          sums.data[i * sums.stride + j] +=
              values[(i - first) * columns + j] * scales[i] * scales[j];
      }
    }
  }

 private:
  void compute(const Computation& computation) {
    if (computation.size > scheduled_size_) {
      std::vector<ggml_backend_t> backends(backends_.size());
      std::ranges::transform(backends_, backends.begin(), &ggml_backend_ptr::get);
      scheduled_size_ = computation.size;
      scheduler_.reset(ggml_backend_sched_new(backends.data(), nullptr,
                                              static_cast<int>(backends.size()), scheduled_size_,
                                              /*parallel=*/false, /*op_offload=*/false));
    }
    ggml_backend_sched_reset(scheduler_.get());
    for (const auto& [leaf, bytes] : computation.feeds)
      ggml_backend_sched_set_tensor_backend(scheduler_.get(), leaf, backends_.front().get());
    if (!ggml_backend_sched_alloc_graph(scheduler_.get(), computation.graph))
      fail_to_allocate(device_, "one layer's work");
    for (const auto& [leaf, bytes] : computation.feeds) {
      const std::vector<std::byte> zeros(bytes == nullptr ? ggml_nbytes(leaf) : 0);
      ggml_backend_tensor_set(leaf, bytes == nullptr ? zeros.data() : bytes, 0, ggml_nbytes(leaf));
    }
    // An embedding may be a lookup alone, and some back ends refuse an empty graph.
    if (ggml_graph_n_nodes(computation.graph) == 0) return;
    const ggml_status status =
        ggml_backend_sched_graph_compute(scheduler_.get(), computation.graph);
    throw_if_cancelled(context_);
    if (status != GGML_STATUS_SUCCESS) fail_to_run(ggml_status_to_string(status));
  }

  ggml_backend_dev_t device_;
  const Context& context_;
  /// The CPU's is last.
  std::vector<ggml_backend_ptr> backends_;
  ggml_backend_sched_ptr scheduler_;
  std::size_t scheduled_size_ = 0;
};

}  // namespace

std::unique_ptr<LlamaWorker> make_device_worker(ggml_backend_dev_t device, int threads,
                                                const Context& context) {
  return std::make_unique<DeviceWorker>(device, threads, context);
}

}  // namespace bitlathe
