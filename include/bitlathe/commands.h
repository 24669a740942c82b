// What the `bitlathe` command does, as functions. Its --help describes the options, and
// docs/command.md the reports.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/cluster.h"
#include "bitlathe/context.h"
#include "bitlathe/report.h"

namespace bitlathe {

/// Each member is the command's flag of that name. One that does not apply to the output's format
/// must be left as it is.
struct QuantizeFileOptions {
  /// A file, a checkpoint's folder, or hf://ORG/NAME.
  std::string input;
  /// Its ending picks the container; a folder is a compressed-tensors checkpoint.
  std::filesystem::path output;
  /// Empty for the container's default.
  std::string scheme = {};
  /// As Granularity::parse takes it. Empty picks one to suit each tensor. Not for GGUF.
  std::string granularity = {};
  /// Each is "REGEX=SCHEME". The first whose expression is found in a tensor's name decides.
  std::vector<std::string> overrides = {};
  /// For GGUF or a folder, a file of text, or "auto" for text that the model writes itself. For
  /// ONNX, samples of the inputs.
  std::string calibration = {};

  /// For GGUF: an importance matrix from llama-imatrix.
  std::filesystem::path imatrix = {};
  /// For GGUF or a folder: how much text to calibrate on; 0 for 16,384.
  std::size_t tokens = 0;
  /// For GGUF or a folder: in place of a scheme, the most that the output may take, as "90MB" or
  /// "4.2bpw".
  std::string size = {};
  /// For GGUF or a folder: what calibration may take, such as "8GB"; empty for half of the
  /// machine's memory.
  std::string max_memory = {};

  /// For ONNX: the samples to measure on. Empty holds out some of `calibration`.
  std::filesystem::path validation = {};
  /// For ONNX: the most relative error in any output, 0.1 if empty. Nodes stay in float to meet it.
  std::optional<double> max_error = {};
  /// For ONNX, as RangeMethod::parse takes it. Empty picks the one that measures best.
  std::string range = {};

  /// An HTML page to write, which says where the loss is and what to change. If it ends in .md,
  /// Markdown for a model card.
  std::filesystem::path report = {};
  /// Replace an output folder that is not empty.
  bool force = false;
  /// Report the plan and write nothing.
  bool dry_run = false;

  /// For GGUF: PEFT adapters to merge into the checkpoint, in order.
  std::vector<std::string> lora = {};
  /// For GGUF: where to write the checkpoint's vision tower, which is otherwise left out.
  std::filesystem::path mmproj = {};

  /// For GGUF or a folder: every source of text, where there are several. `calibration` may be
  /// empty, or the first.
  std::vector<std::string> calibrations = {};
  /// For GGUF or a folder: --context, the tokens in a chunk of text; 0 for 512, or fewer if the
  /// model needs.
  std::size_t context_tokens = 0;
  /// For GGUF or a folder: where the model runs: "auto" (or empty), "cpu", or the name of a ggml
  /// device.
  std::string device = {};
  /// For GGUF: machines that share the calibration. The command has no flag for it.
  Cluster cluster = {};

  /// For GGUF or a folder, with `calibration` or `imatrix`: rescale channels so that activations
  /// round better. Adapters and imatrices that were made for the input do not fit the output.
  bool smooth = false;
  /// For GGUF or a folder, with `calibration` or `size`: "default" (or empty), or "high", which
  /// loses less and takes two to three times as long.
  std::string effort = {};

  /// For GGUF: every scheme and every size, where there are several. `scheme` and `size` may be
  /// empty, or the first. Each gives a file, whose name has it in place of "{scheme}" in `output`.
  std::vector<std::string> schemes = {};
  std::vector<std::string> sizes = {};
  /// For GGUF or a folder: a model that is larger than this, such as "48GB", is written in parts.
  std::string split_size = {};
  /// For a folder, with `calibration`: "fp8" adds scales for a key-value cache of that type.
  std::string kv_cache = {};
  /// For ONNX: scores the model in a file, and higher is better. `max_error` is then the most that
  /// the score may fall. The command has no flag for it.
  std::function<double(const std::filesystem::path& model)> metric = {};
};

Report quantize_file(const QuantizeFileOptions& options,
                     const Context& context = Context::shared());

/// Does a part that quantize_file has handed to its cluster. `options` are that call's, but for
/// `cluster`; `device` and `max_memory` may suit this machine.
void quantize_part(const QuantizeFileOptions& options, const std::string& part,
                   const Context& context = Context::shared());

/// llama-quantize's command line. Each member is its argument or flag of that name.
struct LlamaQuantizeOptions {
  std::string input;
  /// Empty for ggml-model-TYPE.gguf beside the input.
  std::filesystem::path output;
  /// A preset's name or number, or COPY.
  std::string type;

  std::filesystem::path imatrix = {};
  std::vector<std::string> include_weights = {};
  std::vector<std::string> exclude_weights = {};
  /// Each is "REGEX=TYPE", or "@FILE" for --tensor-type-file.
  std::vector<std::string> tensor_types = {};
  std::string token_embedding_type = {};
  std::string output_tensor_type = {};
  /// Each is "KEY=TYPE:VALUE".
  std::vector<std::string> override_kv = {};
  /// Each is a list of layers, such as "2,3".
  std::vector<std::string> prune_layers = {};
  bool pure = false;
  bool leave_output_tensor = false;
  bool allow_requantize = false;
  bool keep_split = false;
  bool dry_run = false;
};

/// Gives llama-quantize's tensor types and metadata, and the report of quantize_file.
Report llama_quantize(const LlamaQuantizeOptions& options,
                      const Context& context = Context::shared());

/// Whether LlamaQuantizeOptions::type may be this.
bool is_llama_quantize_type(const std::string& word);

/// Writes every quantized tensor of `input` as f32. A checkpoint may become a folder again.
Report dequantize_file(const std::string& input, const std::filesystem::path& output,
                       const Context& context = Context::shared());

struct CompareFilesOptions {
  std::string original;
  std::string quantized;
  /// If it is given, both models are run on it: a file of text, or "auto".
  /// For ONNX, samples of the inputs.
  std::string data = {};
  /// How much of that text to use; 0 for 16,384.
  std::size_t tokens = 0;
  /// A page to write, as for quantize_file.
  std::filesystem::path report = {};
  /// For a language model and `data`, these three are as for quantize_file.
  std::size_t context_tokens = 0;
  std::string device = {};
  std::string max_memory = {};
  /// Further quantized forms of the original. The report then has a row for each file.
  std::vector<std::string> others = {};
};

/// How far each tensor is from the one of the same name and, given data, how the outputs differ.
Report compare_files(const CompareFilesOptions& options,
                     const Context& context = Context::shared());

struct CalibrateFileOptions {
  /// Files of tensors, or of saved statistics. What has the same name in several is merged.
  std::vector<std::string> inputs;
  /// Where to save the statistics, if anywhere.
  std::filesystem::path output = {};
  /// The codes that ranges are chosen for. Empty for int8.
  std::string scheme = {};
  /// 0 for as many as saved statistics among the inputs have, or else 2048.
  std::size_t bins = 0;
  /// Count NaN and infinity and go on, instead of failing.
  bool skip_non_finite = false;
  /// If it is given, the one input is a model, which is run on it: a file of text, or "auto".
  /// For ONNX, samples of the inputs.
  std::string data = {};
  /// How much of that text to use; 0 for 16,384.
  std::size_t tokens = 0;
  /// For a language model and `data`, these three are as for quantize_file.
  std::size_t context_tokens = 0;
  std::string device = {};
  std::string max_memory = {};
};

/// Each tensor's statistics, and the range that each method would keep. For a language model
/// and data, an imatrix.
Report calibrate_file(const CalibrateFileOptions& options,
                      const Context& context = Context::shared());

/// What a model file holds, from its header alone.
Report inspect_file(const std::string& input, const Context& context = Context::shared());

/// Every name that `scheme` takes.
Report list_schemes();

}  // namespace bitlathe
