#include "models/families/parts/delta_net.h"

#include <fmt/format.h>

#include <utility>

#include "files/io/limits.h"

namespace bitlathe::families {

DeltaNet read_delta_net(const Settings& config, const Decoder& d) {
  const DeltaNet net = {.width = d.width,
                        .key_heads = config.size("linear_num_key_heads", limits::kWidth),
                        .value_heads = config.size("linear_num_value_heads", limits::kWidth),
                        .head_size = config.size("linear_key_head_dim", limits::kWidth),
                        .kernel = config.size("linear_conv_kernel_dim", limits::kWidth)};
  if (net.value_heads % net.key_heads != 0) {
    config["linear_num_value_heads"].refuse(
        ErrorCode::BadFile, fmt::format("a multiple of the {} key heads is needed", net.key_heads));
  }
  if (config.size("linear_value_head_dim") != net.head_size) {
    refuse_setting(config["linear_value_head_dim"],
                   fmt::format("values as wide as the keys ({})", net.head_size));
  }
  if (net.kernel == 1) refuse_setting(config["linear_conv_kernel_dim"], "2 or more");
  config.require_text("output_gate_type", {"silu", "swish"});
  return net;
}

void describe_delta_net(const Conversion& c, const Decoder& d, const DeltaNet& net) {
  c.set_size("ssm.conv_kernel", net.kernel);
  c.set_size("ssm.state_size", net.head_size);
  c.set_size("ssm.group_count", net.key_heads);
  c.set_size("ssm.time_step_rank", net.value_heads);
  c.set_size("ssm.inner_size", net.value_heads * net.head_size);
  if (d.epsilon != 1e-6F) {
    c.warn(
        "llama.cpp normalizes the keys of linear attention with rms_norm_eps, and transformers "
        "with 1e-6, so their results differ slightly");
  }
}

void add_delta_net(const Scope& mixer, const DeltaNet& net) {
  const std::size_t heads = net.value_heads;
  const std::size_t values = heads * net.head_size;
  const std::size_t queries_and_keys = 2 * net.key_heads * net.head_size;
  const std::size_t channels = queries_and_keys + values;

  // In transformers, the value heads that share a key head are neighbours. In llama.cpp, value
  // head i has key head i % key_heads. A head has `run` indices of the axis.
  const auto by_head = [&](StoredTensor tensor, std::size_t run, std::size_t axis = 0) {
    return interleaved(std::move(tensor), axis, {net.key_heads, heads / net.key_heads, run});
  };
  const auto by_channel = [&](const StoredTensor& tensor) {
    return concatenated({sliced(tensor, 0, 0, queries_and_keys),
                         by_head(sliced(tensor, 0, queries_and_keys, values), net.head_size)},
                        0);
  };

  mixer.add("attn_qkv.weight", by_channel(mixer.take("in_proj_qkv.weight", {channels, net.width})));
  mixer.add("attn_gate.weight",
            by_head(mixer.take("in_proj_z.weight", {values, net.width}), net.head_size));
  mixer.add("ssm_beta.weight", by_head(mixer.take("in_proj_b.weight", {heads, net.width}), 1));
  mixer.add("ssm_alpha.weight", by_head(mixer.take("in_proj_a.weight", {heads, net.width}), 1));
  const StoredTensor kernels = mixer.take("conv1d.weight", {channels, 1, net.kernel});
  mixer.add_f32("ssm_conv1d.weight", by_channel(reshaped(kernels, {channels, net.kernel})));
  mixer.add("ssm_dt.bias", by_head(mixer.take("dt_bias", {heads}), 1));
  mixer.add("ssm_a", negated_exp(by_head(mixer.take("A_log", {heads}), 1)));
  // Unlike the model's other norms, this one adds nothing to its weight.
  mixer.copy("norm.weight", "ssm_norm.weight", {net.head_size});
  mixer.add("ssm_out.weight",
            by_head(mixer.take("out_proj.weight", {net.width, values}), net.head_size, 1));
}

}  // namespace bitlathe::families
