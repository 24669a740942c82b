#include "models/metadata/model_card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "core/text.h"
#include "files/io/input_file.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/io/utf8.h"

namespace bitlathe {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;
/// The rest of a longer card, or of a longer list, is passed over.
constexpr std::size_t kCardBytes = 4 * limits::kMiB;
constexpr std::size_t kCardValues = 1000;

std::string_view without_blanks(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == kNowhere) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

std::string_view without_comment(std::string_view line) {
  char quote = 0;
  for (std::size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    const char before = at == 0 ? ' ' : line[at - 1];
    if (quote != 0) {
      if (c == quote && before != '\\') quote = 0;
    } else if ((c == '"' || c == '\'') && contains(" [,'", std::string_view(&before, 1))) {
      quote = c;
    } else if (c == '#' && (before == ' ' || before == '\t')) {
      return line.substr(0, at);
    }
  }
  return line;
}

/// Empty for null, and for any YAML but a plain or quoted text.
std::string read_scalar(std::string_view text) {
  text = without_blanks(text);
  if (text.empty() || text.size() > limits::kNameBytes || !is_utf8_text(text)) return {};
  if (text.size() > 1 && text.front() == text.back() && contains("\"'", text.substr(0, 1))) {
    const std::string_view inside = text.substr(1, text.size() - 2);
    return text[0] == '"' ? replaced(inside, "\\\"", "\"") : replaced(inside, "''", "'");
  }
  const bool is_other = contains("[{&*!|>\"'", text.substr(0, 1)) || contains(text, ": ") ||
                        text.ends_with(':') || text == "null" || text == "~";
  return is_other ? "" : std::string(text);
}

/// `lines` are what follows a key, up to the next key.
std::vector<std::string> read_value(const std::vector<std::string_view>& lines) {
  std::vector<std::string_view> parts;
  const std::string joined = fmt::to_string(fmt::join(lines, " "));
  const std::string_view whole = joined;
  if (whole.starts_with('[') && whole.ends_with(']')) {
    parts = split(whole.substr(1, whole.size() - 2), ',');
  } else if (whole.starts_with("- ")) {
    for (const std::string_view line : lines) {
      if (line.starts_with("- ")) parts.push_back(line.substr(2));
    }
  } else if (whole.starts_with('>') || whole.starts_with('|')) {
    // A long text, which starts on the next line.
    parts = {whole.substr(lines[0].size())};
  } else {
    parts = {whole};
  }
  std::vector<std::string> values;
  for (const std::string_view part : parts) {
    std::string value = read_scalar(part);
    if (!value.empty() && values.size() < kCardValues) values.push_back(std::move(value));
  }
  return values;
}

std::map<std::string, std::vector<std::string>> read_front_matter(std::string_view card) {
  if (card.starts_with(kByteOrderMark)) card.remove_prefix(kByteOrderMark.size());
  const std::vector<std::string_view> lines = split(without_blanks(card), '\n');
  const auto is_fence = [](std::string_view line) {
    return line.starts_with("---") && without_blanks(line) == "---";
  };
  const auto end = std::find_if(lines.begin() + 1, lines.end(), is_fence);
  if (!is_fence(lines[0]) || end == lines.end()) return {};

  std::map<std::string, std::vector<std::string_view>> raw;
  std::vector<std::string_view>* current = nullptr;
  for (std::string_view line : std::span(lines.begin() + 1, end)) {
    line = without_comment(line);
    const std::size_t colon = line.find(':');
    if (colon != kNowhere && line.find_first_not_of(" \t-") == 0) {
      current = &(raw[read_scalar(line.substr(0, colon))] = {});
      line.remove_prefix(colon + 1);
    }
    line = without_blanks(line);
    if (current != nullptr && !line.empty()) current->push_back(line);
  }
  std::map<std::string, std::vector<std::string>> fields;
  for (const auto& [key, value] : raw) fields[key] = read_value(value);
  return fields;
}

/// `kind` is "base_model" or "dataset". Each source is ORG/NAME on the Hub, a URL, or a mere name.
void describe_sources(std::string_view kind, const std::vector<std::string_view>& sources,
                      GgufMetadata& metadata) {
  constexpr std::string_view kHub = "https://huggingface.co/";
  if (sources.empty()) return;
  metadata.set(fmt::format("general.{}.count", kind), static_cast<std::uint32_t>(sources.size()));
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto set = [&](std::string_view key, std::string_view value) {
      metadata.set(fmt::format("general.{}.{}.{}", kind, i, key), value);
    };
    const std::string_view source = sources[i];
    const std::vector<std::string_view> parts =
        split(source.substr(source.starts_with(kHub) ? kHub.size() : 0), '/');
    if (parts.size() == 2 && !parts[0].empty() && !parts[0].starts_with('.')) {
      set("name", parts[1]);
      set("organization", parts[0]);
      set("repo_url",
          fmt::format("{}{}{}/{}", kHub, kind == "dataset" ? "datasets/" : "", parts[0], parts[1]));
    } else if (contains(source, "://")) {
      set("repo_url", source);
    } else {
      // Trainers write the folder that they loaded, which is no business of the file's readers.
      set("name", parts.back());
    }
  }
}

}  // namespace

ModelCard::ModelCard(const std::filesystem::path& folder) : path_(folder / "README.md") {
  try {
    if (!is_present(path_)) return;
    text_ = InputFile(path_).head(kCardBytes);
  } catch (const Error&) {
    return;
  }
  fields_ = read_front_matter(text_);
}

std::vector<std::string_view> ModelCard::values(const std::string& key) const {
  const auto found = fields_.find(key);
  if (found == fields_.end()) return {};
  return {found->second.begin(), found->second.end()};
}

void ModelCard::describe_in(GgufModel& model) const {
  if (fields_.empty()) return;
  model.files.push_back(path_);
  GgufMetadata& metadata = model.metadata;
  for (const char* field : {"license", "license_name", "license_link"}) {
    const std::string value = fmt::to_string(fmt::join(values(field), ","));
    if (!value.empty()) metadata.set("general." + replaced(field, "_", "."), value);
  }
  describe_sources("base_model", values("base_model"), metadata);
  describe_sources("dataset", values("datasets"), metadata);
  std::vector<std::string_view> tags = values("tags");
  for (const std::string_view task : values("pipeline_tag")) {
    if (std::ranges::count(tags, task) == 0) tags.push_back(task);
  }
  if (!tags.empty()) metadata.set_array("general.tags", tags);
  const std::vector<std::string_view> languages = values("language");
  if (!languages.empty()) metadata.set_array("general.languages", languages);
}

}  // namespace bitlathe
