#include "commands/command_line.h"

#include <fmt/format.h>

#include "commands/options.h"

namespace bitlathe {
namespace {

void add_flag(CommandLine& line, const char* flag, const std::string& value) {
  if (!value.empty()) line.push_back({flag, value});
}

void add_flag(CommandLine& line, const char* flag, const std::vector<std::string>& values) {
  for (const std::string& value : values) add_flag(line, flag, value);
}

template <class Options>
void add_text_flags(CommandLine& line, const Options& options) {
  if (options.tokens != 0) add_flag(line, "--tokens", std::to_string(options.tokens));
  if (options.context_tokens != 0)
    add_flag(line, "--context", std::to_string(options.context_tokens));
}

}  // namespace

CommandLine command_line(const QuantizeFileOptions& options) {
  CommandLine line = {{"quantize", options.input, "-o", options.output.string()}};
  add_flag(line, "--scheme", all_values(options.scheme, options.schemes));
  add_flag(line, "--size", all_values(options.size, options.sizes));
  add_flag(line, "--granularity", options.granularity);
  add_flag(line, "--override", options.overrides);
  add_flag(line, "--lora", options.lora);
  add_flag(line, "--mmproj", options.mmproj.string());
  add_flag(line, "--imatrix", options.imatrix.string());
  add_flag(line, "--calibration", all_values(options.calibration, options.calibrations));
  add_text_flags(line, options);
  if (options.smooth) line.push_back({"--smooth"});
  add_flag(line, "--effort", options.effort);
  add_flag(line, "--kv-cache", options.kv_cache);
  add_flag(line, "--split-size", options.split_size);
  add_flag(line, "--validation", options.validation.string());
  if (options.max_error) add_flag(line, "--max-error", fmt::to_string(*options.max_error));
  add_flag(line, "--range", options.range);
  return line;
}

CommandLine command_line(const CompareFilesOptions& options) {
  CommandLine line = {{"compare", options.original}, {options.quantized}};
  for (const std::string& other : options.others) line.push_back({other});
  add_flag(line, "--data", options.data);
  add_text_flags(line, options);
  return line;
}

}  // namespace bitlathe
