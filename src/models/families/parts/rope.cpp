#include "models/families/parts/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace bitlathe::families {
namespace {

Json rope_type_of(const Json& parameters) {
  return parameters["rope_type"] ? parameters["rope_type"] : parameters["type"];
}

std::size_t original_positions(const Settings& config, const Rope& rope) {
  constexpr std::string_view kName = "original_max_position_embeddings";
  const Json original = config[kName] ? config[kName] : rope.parameters[kName];
  return original ? original.count(1, kLargestSize) : config.size("max_position_embeddings");
}

float stretch_of(const Settings& config, const Rope& rope) {
  if (rope.parameters["factor"]) return positive(rope.parameters["factor"]);
  return static_cast<float>(config.size("max_position_embeddings")) /
         static_cast<float>(original_positions(config, rope));
}

void describe_yarn(const Conversion& c, const Rope& rope, const RopeSupport& support) {
  const Json& yarn = rope.parameters;
  const float factor = stretch_of(c.config, rope);
  if (factor < 1) refuse_setting(yarn["factor"], "a factor of 1 or more");
  if (!yarn["truncate"].flag_or(true) && !support.untruncated_yarn) {
    refuse_setting(yarn["truncate"], "true");
  }
  c.set_text("rope.scaling.type", "yarn");
  c.set_number("rope.scaling.factor", factor);
  c.set_size("rope.scaling.original_context_length", original_positions(c.config, rope));
  for (const auto& [name, usual] : {std::pair("beta_fast", 32.0), std::pair("beta_slow", 1.0)}) {
    if (yarn[name].number_or(usual) == usual) continue;
    if (!support.yarn_betas) refuse_setting(yarn[name], fmt::to_string(usual));
    c.set_number(fmt::format("rope.scaling.yarn_{}", name), positive(yarn[name]));
  }

  // llama.cpp always applies the usual gain, so the file holds what is wanted beyond that.
  const double beyond = yarn_magnitude(c.config, rope) / yarn_gain(c.config, rope, 1);
  if (beyond != 1) c.set_number("rope.scaling.attn_factor", beyond);
}

/// What each frequency is divided by: 1 for short waves, `factor` for long, and a blend between.
std::vector<float> llama3_divisors(const Settings& config, const Rope& rope) {
  const double factor = positive(rope.parameters["factor"]);
  const double low = positive(rope.parameters["low_freq_factor"]);
  const double high = positive(rope.parameters["high_freq_factor"]);
  const auto original = static_cast<double>(original_positions(config, rope));
  std::vector<float> divisors(rope.dimensions / 2);
  for (std::size_t pair = 0; pair < divisors.size(); ++pair) {
    const double exponent = static_cast<double>(pair) / static_cast<double>(divisors.size());
    const double turns = original / (2 * std::numbers::pi * std::pow(double{rope.base}, exponent));
    const double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    divisors[pair] = static_cast<float>(1 / ((1 - kept) / factor + kept));
  }
  return divisors;
}

/// The first pairs of a whole head turn, and a huge divisor holds the others still.
std::vector<float> proportional_divisors(const Rope& rope) {
  const Json factor = rope.parameters["factor"];
  std::vector<float> divisors(rope.head_size / 2, 1e30F);
  const double turning = rope.share.number_or(1) * static_cast<double>(divisors.size());
  std::fill_n(divisors.begin(), static_cast<std::size_t>(turning), factor ? positive(factor) : 1);
  return divisors;
}

void describe_longrope(const Conversion& c, const Rope& rope) {
  const std::size_t original = original_positions(c.config, rope);
  const double factor = stretch_of(c.config, rope);
  const Json given = rope.parameters["attention_factor"];
  const double usual =
      factor <= 1 || original == 1
          ? 1
          : std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(original)));
  c.set_size("rope.scaling.original_context_length", original);
  c.set_number("rope.scaling.attn_factor", given ? positive(given) : usual);
  for (const std::string_view length : {"long", "short"}) {
    const Json listed = rope.parameters[fmt::format("{}_factor", length)];
    std::vector<float> divisors;
    for (const Json& item : listed.items()) divisors.push_back(positive(item));
    if (divisors.size() != rope.dimensions / 2) {
      listed.refuse(ErrorCode::BadFile, fmt::format("{} numbers are needed", rope.dimensions / 2));
    }
    c.add(fmt::format("rope_factors_{}.weight", length), constant(std::move(divisors)));
  }
}

}  // namespace

Rope read_rope(const Settings& config, std::size_t head_size, const RopeLayers& layers) {
  const Json scaling = config["rope_scaling"];
  Json parameters = scaling.members().empty() ? config["rope_parameters"] : scaling;
  if (parameters["full_attention"] || parameters["sliding_attention"]) {
    if (layers.type.empty()) refuse_setting(parameters, "one rotation for all layers");
    parameters = parameters[layers.type];
  } else if (!layers.scaled) {
    parameters = config["rope_parameters"][layers.type];
  }

  const Json base = parameters["rope_theta"] ? parameters["rope_theta"] : config[layers.base_key];
  constexpr std::string_view kShare = "partial_rotary_factor";
  Rope rope = {.parameters = parameters,
               .kind = rope_type_of(parameters).text_or("default"),
               .base = base ? positive(base) : 10000.0F,
               .share = parameters[kShare] ? parameters[kShare] : config[kShare],
               .head_size = head_size,
               .dimensions = head_size};
  const double share = rope.share.number_or(1);
  if (!(share > 0 && share <= 1)) {
    rope.share.refuse(ErrorCode::BadFile, "a share above 0, and up to 1, is needed");
  }
  if (rope.kind != "proportional") {
    rope.dimensions = static_cast<std::size_t>(static_cast<double>(head_size) * share);
  }
  if (rope.dimensions == 0 || rope.dimensions % 2 != 0) {
    refuse_setting(rope.share, "an even number of rotated values");
  }
  return rope;
}

double yarn_gain(const Settings& config, const Rope& rope, double slope) {
  return 1 + 0.1 * slope * std::log(double{stretch_of(config, rope)});
}

double yarn_magnitude(const Settings& config, const Rope& rope) {
  const Json& yarn = rope.parameters;
  if (yarn["attention_factor"]) return positive(yarn["attention_factor"]);
  if (yarn["mscale"].number_or(0) == 0 || yarn["mscale_all_dim"].number_or(0) == 0) {
    return yarn_gain(config, rope, 1);
  }
  return yarn_gain(config, rope, positive(yarn["mscale"])) /
         yarn_gain(config, rope, positive(yarn["mscale_all_dim"]));
}

void describe_rope(const Conversion& c, const Rope& rope, const RopeSupport& support) {
  if (rope.dimensions != rope.head_size && !support.partial) {
    refuse_setting(rope.share, "whole heads rotated");
  }
  c.set_size("rope.dimension_count", rope.dimensions);
  c.set_number("rope.freq_base", rope.base);
  if (rope.kind == "linear") {
    c.set_text("rope.scaling.type", rope.kind);
    c.set_number("rope.scaling.factor", positive(rope.parameters["factor"]));
  } else if (rope.kind == "yarn") {
    describe_yarn(c, rope, support);
  } else if (rope.kind == "llama3" && support.frequency_factors) {
    c.add("rope_freqs.weight", constant(llama3_divisors(c.config, rope)));
  } else if (rope.kind == "proportional" && support.frequency_factors) {
    c.add("rope_freqs.weight", constant(proportional_divisors(rope)));
  } else if (rope.kind == "longrope" && support.longrope) {
    describe_longrope(c, rope);
  } else if (rope.kind == "dynamic") {
    c.warn(
        fmt::format("llama.cpp has no dynamic rope scaling, so its results differ past {} tokens",
                    c.config.size("max_position_embeddings")));
  } else if (rope.kind != "default") {
    refuse_setting(rope_type_of(rope.parameters),
                   fmt::format("default, linear{}{} or yarn rope",
                               support.frequency_factors ? ", llama3, proportional" : "",
                               support.longrope ? ", longrope" : ""));
  }
}

void describe_rope(const Conversion& c, const Decoder& d, const RopeSupport& support) {
  describe_rope(c, read_rope(c.config, d.head_size), support);
}

}  // namespace bitlathe::families
