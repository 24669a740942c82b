#include "arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "bitlathe/commands.h"
#include "bitlathe/error.h"
#include "bitlathe/version.h"
#include "completion.h"
#include "llama_quantize.h"

namespace bitlathe::cli {
namespace {

constexpr const char* kLlamaQuantize = "llama-quantize";
constexpr const char* kInputHelp =
    "A GGUF, ONNX, .safetensors, .npz or .npy file, a Hugging Face checkpoint's folder, or "
    "hf://ORG/NAME";

/// For the Python package, which runs this program and answers with its caller's metric.
double ask_for_metric(const std::filesystem::path& model) {
  std::cout << "score " << model.string() << '\n' << std::flush;
  if (double score = 0; std::cin >> score) return score;
  throw Error(ErrorCode::InvalidArgument, "the metric gave no finite number");
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", [] {
      return fmt::format("bitlathe {}\nSIMD target: {}\nRuntimes: {}", version(), simd_target(),
                         runtimes().empty() ? "none" : runtimes());
    });
    app_.require_subcommand(0, 1);
    app_.get_formatter()->enable_footer_formatting(false);
    app_.footer(
        "Example:\n  bitlathe quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2.gguf");
    app_.failure_message([](const CLI::App*, const CLI::Error& error) {
      return fmt::format("error: {}; see --help\n", printable(error.what()));
    });
    add_common_flags(app_);
    add_quantize();
    add_dequantize();
    add_calibrate();
    add_compare();
    add_inspect();
    add_llama_quantize();
    add_command("schemes", "List the schemes and tensor types", "  bitlathe schemes --json",
                [](const Context&) { return list_schemes(); });
    CLI::App& completion =
        *app_.add_subcommand("completion", "Print a script for a shell's Tab key");
    completion.footer(
        "Examples:\n  source <(bitlathe completion bash)\n"
        "  bitlathe completion fish > ~/.config/fish/completions/bitlathe.fish");
    completion.add_option("SHELL", shell_)
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}))
        ->type_name("");
  }

  std::variant<Invocation, int> parse(int argc, char** argv) {
    try {
      // Through a link of that name, the program stands in for llama-quantize.
      std::vector<const char*> words(argv, argv + argc);
      if (argc > 0 && std::filesystem::path(argv[0]).filename() == kLlamaQuantize)
        words.insert(words.begin() + 1, kLlamaQuantize);
      app_.parse(static_cast<int>(words.size()), words.data());
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kUsageError;
    }
    if (invocation_.command) return invocation_;
    if (!shell_.empty())
      return std::fputs(completion_script(app_, shell_).c_str(), stdout) < 0 ? kFailure : 0;
    std::fputs(app_.help().c_str(), stderr);
    return kUsageError;
  }

 private:
  void add_common_flags(CLI::App& command) {
    command.add_option("--threads", invocation_.threads, "Threads to use (default: every core)")
        ->check(CLI::Range(1, 1 << 16).description(""))
        ->type_name("N");
    command.add_flag("--json", invocation_.json, "Print the report as JSON");
    command.add_flag("-q,--quiet", invocation_.quiet, "Print only errors, warnings and any JSON");
  }

  CLI::App& add_command(const std::string& name, const std::string& description,
                        const std::string& examples, std::function<Report(const Context&)> run) {
    CLI::App& command = *app_.add_subcommand(name, description);
    command.footer("Examples:\n" + examples);
    command.callback([this, run = std::move(run)] { invocation_.command = run; });
    add_common_flags(command);
    return command;
  }

  /// How a language model is run on text.
  template <class Options>
  static void add_text_options(CLI::App& command, Options& options) {
    command.add_option("--tokens", options.tokens, "How much of the text to use (default: 16384)")
        ->check(CLI::Range(1, 1 << 26).description(""))
        ->type_name("N");
    command
        .add_option("--context", options.context_tokens,
                    "Tokens in each chunk of the text (default: 512)")
        ->check(CLI::Range(0, INT32_MAX).description(""))
        ->type_name("N");
    command.add_option("--device", options.device, "Where to run the model (default: auto)")
        ->type_name("auto|cpu|NAME");
    command
        .add_option("--max-memory", options.max_memory,
                    "Memory for running the model (default: half of the machine's)")
        ->type_name("8GB");
  }

  static void add_report(CLI::App& command, std::filesystem::path& page) {
    command
        .add_option("--report", page,
                    "Write a page on where the loss is and what to change, or a model card's table")
        ->type_name("FILE.html|FILE.md");
  }

  void add_quantize() {
    const auto options = std::make_shared<QuantizeFileOptions>();
    CLI::App& command = add_command(
        "quantize", "Make a model smaller, and report what it lost",
        "  bitlathe quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2.gguf\n"
        "  bitlathe quantize hf://Qwen/Qwen3.5-9B -o q.gguf --mmproj mmproj.gguf\n"
        "  bitlathe quantize base/ --lora my-finetune/ -o q.gguf\n"
        "  bitlathe quantize model-f16.gguf -o model.gguf --scheme iq4_xs --imatrix imatrix.gguf\n"
        "  bitlathe quantize model-f16.gguf -o model.gguf --size 90MB --calibration auto\n"
        "  bitlathe quantize checkpoint/ -o 'NAME-{scheme}.gguf' --scheme iq2_m --scheme q4_k_m "
        "--size 3bpw --report card.md\n"
        "  bitlathe quantize checkpoint/ -o q.gguf --calibration chats.jsonl --calibration auto\n"
        "  bitlathe quantize model-f16.gguf -o model.gguf --report loss.html\n"
        "  bitlathe quantize model.onnx -o model.int8.onnx --calibration samples.npz\n"
        "  bitlathe quantize checkpoint/ -o model.gguf --override 'ffn_down=q6_k' --dry-run\n"
        "  bitlathe quantize checkpoint/ -o NAME-w4a16/ --scheme w4a16 --calibration chats.jsonl\n"
        "  bitlathe quantize model.safetensors -o int4.safetensors --scheme int4 --granularity "
        "group:32",
        [options](const Context& context) { return quantize_file(*options, context); });
    command.add_option("INPUT", options->input, kInputHelp)->required()->type_name("");
    command
        .add_option("-o,--output", options->output, "Where to write; the ending picks the format")
        ->required()
        ->type_name("PATH");
    command
        .add_option("--scheme", options->schemes,
                    "One of `bitlathe schemes` (default: q4_k_m for GGUF, otherwise int8); may be "
                    "repeated, with {scheme} in the output's name")
        ->allow_extra_args(false)
        ->type_name("NAME");
    command
        .add_option(
            "--granularity", options->granularity,
            "What shares a scale, outside GGUF: tensor, channel[:AXIS], row or group:N[:AXIS]")
        ->type_name("KIND");
    command
        .add_option(
            "--override", options->overrides,
            "Another type, or keep, for tensors whose names match; the first that matches wins")
        ->allow_extra_args(false)
        ->type_name("REGEX=SCHEME");
    command.add_option("--lora", options->lora, "A PEFT adapter to merge first; may be repeated")
        ->allow_extra_args(false)
        ->type_name("PATH");
    command.add_option("--mmproj", options->mmproj, "Also write the model's vision projector")
        ->type_name("FILE.gguf");
    command.add_option("--imatrix", options->imatrix, "Importance weights from llama-imatrix")
        ->type_name("FILE");
    command.add_flag("--smooth", options->smooth,
                     "Rescale channels so that activations round better; LoRA adapters for the "
                     "input will not fit the output");
    command
        .add_option("--effort", options->effort,
                    "high also calibrates on text that the model writes: slower, and loses less")
        ->type_name("default|high");
    command
        .add_option("--calibration", options->calibrations,
                    "Text or JSONL to calibrate on, or auto to have the model write it; may be "
                    "repeated. For ONNX, samples")
        ->allow_extra_args(false)
        ->type_name("PATH|auto");
    add_text_options(command, *options);
    command
        .add_option("--size", options->sizes,
                    "Choose the types that lose least within this size; may be repeated")
        ->allow_extra_args(false)
        ->type_name("90MB|4.2bpw");
    command.add_option("--split-size", options->split_size, "Write parts of at most this size")
        ->type_name("48GB");
    command
        .add_option("--kv-cache", options->kv_cache,
                    "Folders: add scales for a key-value cache of this type")
        ->type_name("fp8");
    command.add_flag("--force", options->force, "Replace an output folder that is not empty");
    command
        .add_option("--validation", options->validation,
                    "ONNX: samples to measure on (default: some of --calibration)")
        ->type_name("PATH");
    command
        .add_option("--max-error", options->max_error,
                    "ONNX: keep nodes in float until every output is this close (default: 0.1)")
        ->type_name("SHARE");
    command
        .add_option("--range", options->range,
                    "ONNX: minmax, percentile[:P], stddev[:K], entropy or mse (default: the best)")
        ->type_name("METHOD");
    command.add_flag_callback("--ask-for-metric", [options] { options->metric = ask_for_metric; })
        ->group("");
    add_report(command, options->report);
    command.add_flag("--dry-run", options->dry_run,
                     "Print the plan and the exact size; write nothing");
  }

  void add_dequantize() {
    const auto input = std::make_shared<std::string>();
    const auto output = std::make_shared<std::filesystem::path>();
    CLI::App& command =
        add_command("dequantize", "Turn quantized tensors back into f32",
                    "  bitlathe dequantize int4.safetensors -o restored.safetensors\n"
                    "  bitlathe dequantize model.gguf -o weights.npz\n"
                    "  bitlathe dequantize NAME-w4a16/ -o restored/",
                    [input, output](const Context& context) {
                      return dequantize_file(*input, *output, context);
                    });
    command.add_option("INPUT", *input, "A GGUF, .safetensors, .npz or .npy file, or a folder")
        ->required()
        ->type_name("");
    command.add_option("-o,--output", *output, "Where to write; the ending picks the format")
        ->required()
        ->type_name("PATH");
  }

  void add_calibrate() {
    const auto options = std::make_shared<CalibrateFileOptions>();
    CLI::App& command = add_command(
        "calibrate", "Gather statistics, and show the range that each method would keep",
        "  bitlathe calibrate activations.npz --scheme uint8\n"
        "  bitlathe calibrate model-f16.gguf --data text.txt -o imatrix.gguf\n"
        "  bitlathe calibrate batch-*.npy -o statistics.safetensors",
        [options](const Context& context) { return calibrate_file(*options, context); });
    command
        .add_option("INPUT", options->inputs,
                    "Tensor files or saved statistics, merged by name; or a model")
        ->required()
        ->type_name("");
    command.add_option("-o,--output", options->output, "Where to save the statistics")
        ->type_name("PATH");
    command
        .add_option("--scheme", options->scheme, "The codes to choose ranges for (default: int8)")
        ->type_name("NAME");
    command.add_option("--bins", options->bins, "Bins in each histogram (default: 2048)")
        ->check(CLI::Range(1, 1 << 20).description(""))
        ->type_name("N");
    command.add_flag("--skip-non-finite", options->skip_non_finite,
                     "Count NaN and infinity and go on, instead of failing");
    command
        .add_option("--data", options->data,
                    "What to run INPUT on, if it is a model; a language model gives an imatrix")
        ->type_name("PATH|auto");
    add_text_options(command, *options);
  }

  void add_compare() {
    const auto options = std::make_shared<CompareFilesOptions>();
    CLI::App& command = add_command(
        "compare", "Measure how far a model's tensors and outputs are from the original's",
        "  bitlathe compare model.safetensors int4.safetensors\n"
        "  bitlathe compare model-f16.gguf model.gguf --data text.txt --report loss.html\n"
        "  bitlathe compare model-f16.gguf ours.gguf theirs.gguf --data text.txt --report table.md",
        [options](const Context& context) { return compare_files(*options, context); });
    command.add_option("ORIGINAL", options->original, kInputHelp)->required()->type_name("");
    command.add_option("QUANTIZED", options->quantized, "The same tensors, in any of those forms")
        ->required()
        ->type_name("");
    command.add_option("OTHERS", options->others, "Further files to compare with the original")
        ->type_name("");
    command.add_option("--data", options->data, "What to run the models on")
        ->type_name("PATH|auto");
    add_text_options(command, *options);
    add_report(command, options->report);
  }

  void add_inspect() {
    const auto input = std::make_shared<std::string>();
    add_command("inspect", "Show a model's metadata and tensors", "  bitlathe inspect model.gguf",
                [input](const Context& context) { return inspect_file(*input, context); })
        .add_option("INPUT", *input, kInputHelp)
        ->required()
        ->type_name("");
  }

  void add_llama_quantize() {
    const auto options = std::make_shared<LlamaQuantizeOptions>();
    CLI::App& command = add_command(
        kLlamaQuantize, "Take llama-quantize's command line, as a link of that name also does",
        "  bitlathe llama-quantize --imatrix imatrix.gguf model-f16.gguf model.gguf Q4_K_M 8",
        [options](const Context& context) { return llama_quantize(*options, context); });
    add_llama_quantize_arguments(command, *options, invocation_.threads);
  }

  CLI::App app_{"Quantizes tensors and trained models.", "bitlathe"};
  Invocation invocation_;
  std::string shell_;
};

}  // namespace

std::variant<Invocation, int> parse_arguments(int argc, char** argv) {
  return Parser().parse(argc, argv);
}

}  // namespace bitlathe::cli
