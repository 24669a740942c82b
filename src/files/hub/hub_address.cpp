// Addresses on the Hub, read as its own client reads them.
#include <algorithm>
#include <charconv>
#include <cstdint>

#include "core/fail.h"
#include "core/text.h"
#include "files/hub/hub.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

constexpr std::string_view kHubHosts[] = {"huggingface.co", "www.huggingface.co", "hf.co"};
/// What may follow ORG/NAME in the URL of a file or folder, before the revision.
constexpr std::string_view kViewerRoutes[] = {"blame", "blob", "raw", "resolve", "tree"};
constexpr std::string_view kModelFileEndings[] = {".gguf", ".safetensors", ".json", ".onnx",
                                                  ".npz",  ".npy",         ".bin",  ".pt"};

/// Removes and gives what comes before the next slash.
std::string_view take_segment(std::string_view& path) {
  const std::string_view segment = path.substr(0, path.find('/'));
  path.remove_prefix(std::min(segment.size() + 1, path.size()));
  return segment;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

/// A slash in a revision is written %2F, except in refs/pr/NUMBER and refs/convert/NAME.
std::string take_revision(std::string_view& path) {
  std::string revision(take_segment(path));
  if (revision == "refs" && (path.starts_with("pr/") || path.starts_with("convert/"))) {
    for (int i = 0; i < 2; ++i) revision.append("/").append(take_segment(path));
  }
  return percent_decoded(revision);
}

/// Starts an address with the kind of repository, if the path names one.
HubAddress take_repository_type(std::string_view& path) {
  for (const std::string_view type : {"model", "dataset", "space"}) {
    if (!path.starts_with(std::string(type) + "s/")) continue;
    take_segment(path);
    return {.type = std::string(type)};
  }
  return {};
}

bool is_repository_name(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '/');
  return parts.size() == 2 && !parts[0].empty() && !parts[1].empty() &&
         name.find_first_of("-.") != 0 &&
         lower_case(name).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-./") ==
             std::string::npos;
}

/// [TYPE/]ORG/NAME[@REVISION][/FILE]
std::optional<HubAddress> read_hub_path(std::string_view path) {
  HubAddress address = take_repository_type(path);
  const std::size_t end = std::min(path.find_first_of("/@", path.find('/') + 1), path.size());
  address.repository = path.substr(0, end);
  const bool has_revision = path.substr(end).starts_with('@');
  path.remove_prefix(std::min(end + 1, path.size()));
  if (has_revision) address.revision = take_revision(path);
  address.file = path;
  return has_revision && address.revision.empty() ? std::nullopt : std::optional(address);
}

/// [TYPE/]ORG/NAME[/ROUTE/REVISION[/FILE]], after the host.
std::optional<HubAddress> read_url_path(std::string_view path) {
  HubAddress address = take_repository_type(path);
  address.repository = take_segment(path);
  address.repository.append("/").append(take_segment(path));
  if (path.empty()) return address;
  const std::string_view route = take_segment(path);
  if (std::ranges::count(kViewerRoutes, route) == 0) return std::nullopt;
  address.revision = take_revision(path);
  address.file = percent_decoded(path);
  if (route == "tree" && !path.empty() && !path.ends_with('/')) address.file += '/';
  return address;
}

/// Other tools take a bare ORG/NAME, so it is a likely slip.
void refuse_bare_name(std::string_view input) {
  const std::string_view name = input.substr(0, input.find('@'));
  const auto ends_in = [&](std::string_view ending) { return has_ending(input, ending); };
  if (!is_repository_name(name) || std::ranges::any_of(kModelFileEndings, ends_in)) return;
  fail(ErrorCode::Io,
       "cannot read {0}: No such file or directory; for the model of that name on the Hugging "
       "Face Hub, write hf://{0}",
       input);
}

}  // namespace

std::optional<HubAddress> HubAddress::parse(std::string_view input) {
  const std::size_t mark = input.find("://");
  const std::string scheme =
      mark == std::string_view::npos ? "" : lower_case(input.substr(0, mark));
  std::string_view rest = scheme.empty() ? input : input.substr(mark + 3);
  const bool is_url = scheme == "http" || scheme == "https";

  std::optional<HubAddress> address;
  if (scheme == "hf") {
    address = read_hub_path(rest);
  } else if (is_present(input)) {
    return std::nullopt;
  } else if (std::ranges::count(kHubHosts, lower_case(take_segment(rest))) != 0) {
    address = read_url_path(rest.substr(0, rest.find_first_of("?#")));
  } else if (!is_url) {
    refuse_bare_name(input);
    return std::nullopt;
  }
  if (!address || !is_repository_name(address->repository) || address->file.starts_with('/') ||
      contains("/" + address->file + "/", "/../") ||
      (address->revision + address->file).find('\0') != std::string::npos) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" is not a Hub address; write hf://ORG/NAME, with @REVISION or /FILE after it if "
         "needed",
         input);
  }
  return address;
}

}  // namespace bitlathe
