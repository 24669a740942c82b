// The arguments of `bitlathe llama-quantize`, which are llama-quantize's own.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "bitlathe/commands.h"

namespace bitlathe::cli {

/// INPUT [OUTPUT] TYPE [THREADS]. Only its spelling tells a type from an output.
inline void read_positionals(std::vector<std::string> words, LlamaQuantizeOptions& options,
                             int& threads) {
  if (is_llama_quantize_type(words[1])) words.insert(words.begin() + 1, "");
  if (words.size() < 3 || words.size() > 4 || words[2].empty() ||
      (words.size() == 4 && !CLI::detail::lexical_cast(words[3], threads))) {
    throw CLI::ValidationError(
        "the arguments should be INPUT [OUTPUT] TYPE [THREADS], with a TYPE such as Q4_K_M");
  }
  options.input = words[0];
  options.output = words[1];
  options.type = words[2];
  threads = std::max(threads, 0);
}

inline void add_llama_quantize_arguments(CLI::App& command, LlamaQuantizeOptions& options,
                                         int& threads) {
  const auto add_one = [&](const char* flag, auto& value, const char* type, const char* help) {
    command.add_option(flag, value, help)->take_last()->type_name(type);
  };
  // Each use is taken as it comes, because the order of rules matters.
  const auto add_each = [&](const char* flag, std::vector<std::string>& values, const char* type,
                            const char* help, const std::string& mark = "") {
    const auto add = [&values, mark](const std::string& value) { values.push_back(mark + value); };
    command.add_option_function<std::string>(flag, add, help)->trigger_on_parse()->type_name(type);
  };
  command
      .add_option_function<std::vector<std::string>>(
          "ARGUMENTS", [&](const auto& words) { read_positionals(words, options, threads); },
          "INPUT [OUTPUT] TYPE [THREADS]; TYPE is one of `bitlathe schemes`, its number, or COPY")
      ->required()
      ->expected(2, 4)
      ->type_name("");
  add_one("--imatrix", options.imatrix, "FILE", "Importance weights from llama-imatrix");
  add_each("--include-weights", options.include_weights, "TEXT",
           "Use the imatrix only for tensors whose names hold this");
  add_each("--exclude-weights", options.exclude_weights, "TEXT",
           "Do not use it for tensors whose names hold this");
  add_each("--tensor-type", options.tensor_types, "REGEX=TYPE",
           "Another type for tensors whose names match");
  add_each("--tensor-type-file", options.tensor_types, "FILE", "Such rules, from a file", "@");
  add_one("--token-embedding-type", options.token_embedding_type, "TYPE", "For the embeddings");
  add_one("--output-tensor-type", options.output_tensor_type, "TYPE", "For the output layer");
  add_each("--override-kv", options.override_kv, "KEY=TYPE:VALUE",
           "Set metadata; TYPE is int, float, bool or str");
  add_each("--prune-layers", options.prune_layers, "L0,L1", "Leave these layers out");
  command.add_flag("--pure", options.pure, "Give every tensor the preset's main type");
  command.add_flag("--leave-output-tensor", options.leave_output_tensor, "Copy output.weight");
  command.add_flag("--allow-requantize", options.allow_requantize, "Take quantized tensors too");
  command.add_flag("--keep-split", options.keep_split, "Write the same parts as the input has");
  command.add_option("--max-buffer-size", "Has no effect: tensors are streamed in small pieces")
      ->check(CLI::Range(1, INT32_MAX).description(""))
      ->take_last()
      ->type_name("MIB");
  command.add_flag("--dry-run", options.dry_run,
                   "Print the plan and the exact size; write nothing");
}

}  // namespace bitlathe::cli
