#include "models/open_model.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/fail.h"
#include "files/hub/hub.h"
#include "files/io/paths.h"
#include "files/safetensors/safetensors.h"
#include "models/checkpoint.h"
#include "models/sources/adapter_config.h"
#include "models/sources/source_format.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// All of a checkpoint but its weights.
constexpr std::string_view kDescriptionFiles[] = {
    "config.json",
    "generation_config.json",
    kAdapterConfigName,
    kModelOptConfigName,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.model",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "README.md",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    kSafetensorsIndexName,
    "additional_chat_templates/*.jinja",
};

/// What else a copy of a checkpoint should have.
constexpr std::string_view kCompanionFiles[] = {"*.json",
                                                "*.txt",
                                                "*.md",
                                                "*.py",
                                                "*.jinja",
                                                "*.model",
                                                "*.tiktoken",
                                                "LICENSE*",
                                                "NOTICE*",
                                                "USE_POLICY*",
                                                "[0-9]_*/*.safetensors"};

/// One folder of a repository on the Hub.
class HubFolder {
 public:
  HubFolder(const HubAddress& address, const Context& context)
      : address_(address), inside_(fs::path(address.file).parent_path()), context_(context) {}

  /// Where the folder lies in the cache, once something has been fetched.
  [[nodiscard]] const fs::path& path() const { return path_; }

  /// Everything but the weights.
  void fetch_description() {
    fetch({std::begin(kDescriptionFiles), std::end(kDescriptionFiles)});
    if (!is_present(path_ / "config.json") && !is_present(path_ / kAdapterConfigName)) {
      fail(ErrorCode::BadFile,
           "hf://{0} has no config.json, so it is not a checkpoint; to use one of its files, write "
           "hf://{0}/FILE",
           address_.repository);
    }
  }

  void fetch_companions() { fetch({std::begin(kCompanionFiles), std::end(kCompanionFiles)}); }

  /// After the description. A pickle comes only so that it can be refused by name.
  void fetch_adapter() {
    if (!is_present(path_ / kAdapterConfigName)) return;
    fetch_files({std::string(kAdapterWeightsName)});
    if (!is_present(path_ / kAdapterWeightsName)) fetch_files({std::string(kAdapterPickleName)});
  }

  void fetch_weights() {
    if (is_present(path_ / kSafetensorsIndexName)) {
      fetch_files(safetensors_shard_names(path_ / kSafetensorsIndexName));
      return;
    }
    fetch_files({std::string(kSafetensorsName)});
    // An adapter without its base has a message of its own.
    if (!is_present(path_ / kSafetensorsName) && !is_present(path_ / kAdapterWeightsName)) {
      fail(ErrorCode::Unsupported,
           "hf://{} has no {}; if its weights are a pickle (.bin), load them in transformers and "
           "call save_pretrained, which writes safetensors",
           address_.repository, kSafetensorsName);
    }
  }

  /// The file that the address names, and the files that it needs beside it.
  fs::path fetch_named_file() {
    const std::string name = fs::path(address_.file).filename().string();
    std::vector<std::string> names = gguf_part_names(name);
    if (names.empty()) names = {name};
    if (has_ending(name, ".onnx")) {
      // Its external data is usually NAME.onnx.data, or NAME.onnx_data, NAME.onnx_data_1 and so on.
      fetch({literal_pattern(name), literal_pattern(name) + "?data*"});
    } else {
      fetch_files(names);
    }
    if (!is_present(path_ / name)) {
      fail(ErrorCode::Io, "hf://{} has no file {}", address_.repository, address_.file);
    }
    if (has_ending(name, ".index.json")) fetch_files(safetensors_shard_names(path_ / name));
    return path_ / name;
  }

 private:
  void fetch(std::vector<std::string> patterns) {
    for (std::string& pattern : patterns) {
      pattern = (fs::path(literal_pattern(inside_.string())) / pattern).string();
    }
    path_ = hub_download(address_, patterns, context_);
    if (!inside_.empty()) path_ /= inside_;
  }

  /// A file appears in the cache only when it is whole, so those there need no second look.
  void fetch_files(const std::vector<std::string>& names) {
    std::vector<std::string> patterns;
    for (const std::string& name : names) {
      if (path_.empty() || !is_present(path_ / name)) patterns.push_back(literal_pattern(name));
    }
    if (!patterns.empty()) fetch(std::move(patterns));
  }

  const HubAddress& address_;
  fs::path inside_;
  const Context& context_;
  fs::path path_;
};

bool is_checkpoint_file(const fs::path& path) {
  return has_ending(path, ".safetensors") || has_ending(path, ".json");
}

/// A file stands for its checkpoint, so it must not be some other set of weights.
void check_among_weights(const fs::path& named, const GgufModel& model) {
  const auto is_named = [&](const fs::path& file) { return file.filename() == named.filename(); };
  if (has_ending(named, ".safetensors") && std::ranges::none_of(model.files, is_named)) {
    fail(ErrorCode::InvalidArgument,
         "{} is not among the weights of the checkpoint in its folder; to use it, put it in a "
         "folder of its own with the config and tokenizer",
         named.string());
  }
}

void check_suits_gguf(const ConversionOptions& options, std::string_view input) {
  if (!options.adapters.empty()) {
    fail(ErrorCode::InvalidArgument,
         "--lora merges into a checkpoint, and {} is not one; name the base model's folder or "
         "hf:// address as the input",
         input);
  }
  if (options.projector) {
    fail(ErrorCode::InvalidArgument,
         "--mmproj converts a checkpoint's vision tower, and {} is not a checkpoint; name the "
         "model's folder or hf:// address as the input, or use the mmproj file published with it",
         input);
  }
}

/// The folder of an adapter, fetched if it is on the Hub.
fs::path resolve_adapter(const std::string& adapter, const Context& context) {
  std::optional<HubAddress> address = HubAddress::parse(adapter);
  // A folder such as checkpoint-500 needs no slash.
  if (address && fs::path(address->file).has_filename() && !fs::path(address->file).has_extension())
    address->file += '/';
  fs::path named = address ? address->file : adapter;
  if (!address && is_folder(named)) return named;
  if (!address && !is_present(named)) fail(ErrorCode::Io, "there is no adapter at {}", adapter);
  const fs::path file = named.filename();
  if (!file.empty() && file != kAdapterConfigName && file != kAdapterWeightsName) {
    fail(ErrorCode::InvalidArgument,
         "--lora takes a PEFT adapter's folder, or the {} or {} in it, and {} is none of these",
         kAdapterConfigName, kAdapterWeightsName, adapter);
  }
  if (!address) return named.has_parent_path() ? named.parent_path() : ".";
  HubFolder folder(*address, context);
  folder.fetch_description();
  // A kind that cannot be merged is refused before its weights come.
  const AdapterConfig accepted(folder.path());
  folder.fetch_adapter();
  return folder.path();
}

LanguageModel open_checkpoint(const fs::path& folder, const ConversionOptions& options,
                              const Context& context,
                              const std::function<void()>& fetch_weights = {}) {
  CheckpointRequest request = {options.projector, fetch_weights};
  for (const std::string& adapter : options.adapters) {
    request.adapters.push_back(resolve_adapter(adapter, context));
  }
  return read_checkpoint(folder, request);
}

LanguageModel open_local(const fs::path& path, const ConversionOptions& options,
                         const Context& context) {
  if (!is_folder(path)) {
    // Opening it first gives the plain message for a file that is not there.
    const bool is_gguf = InputFile(path).head(kGgufMagic.size()) == kGgufMagic;
    if (is_gguf || !is_checkpoint_file(path)) {
      check_suits_gguf(options, path.string());
      return {read_gguf(path)};
    }
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    LanguageModel model = open_checkpoint(folder, options, context);
    check_among_weights(path, model.text);
    return model;
  }
  const std::vector<fs::path> files = files_ending_in(path, ".gguf");
  if (!files.empty() && !is_present(path / "config.json")) {
    fail(ErrorCode::InvalidArgument, "{} is a folder of GGUF files; name one, such as {}",
         path.string(), files[0].string());
  }
  return open_checkpoint(path, options, context);
}

}  // namespace

fs::path resolve_input(std::string_view input, const Context& context) {
  const std::optional<HubAddress> address = HubAddress::parse(input);
  if (!address) return input;
  HubFolder folder(*address, context);
  if (fs::path(address->file).has_filename()) return folder.fetch_named_file();
  folder.fetch_description();
  folder.fetch_weights();
  return folder.path();
}

void fetch_companion_files(std::string_view input, const Context& context) {
  if (const std::optional<HubAddress> address = HubAddress::parse(input))
    HubFolder(*address, context).fetch_companions();
}

LanguageModel open_language_model(std::string_view input, const ConversionOptions& options,
                                  const Context& context) {
  const std::optional<HubAddress> address = HubAddress::parse(input);
  if (!address) return open_local(input, options, context);
  HubFolder folder(*address, context);
  if (fs::path(address->file).has_filename() && !is_checkpoint_file(address->file)) {
    check_suits_gguf(options, input);
    return open_local(folder.fetch_named_file(), options, context);
  }
  folder.fetch_description();
  if (is_present(folder.path() / "config.json")) folder.fetch_adapter();
  LanguageModel model =
      open_checkpoint(folder.path(), options, context, [&] { folder.fetch_weights(); });
  check_among_weights(address->file, model.text);
  return model;
}

GgufModel open_language_model(std::string_view input, const Context& context) {
  return open_language_model(input, {}, context).text;
}

}  // namespace bitlathe
