#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace bitlathe {

/// Writes `texts` into `to` by their names, and copies all else of the checkpoint in `from` that is
/// not the model's weights in some form: the tokenizer, the licence, its own code, subfolders.
void complete_folder(const std::filesystem::path& from, const std::filesystem::path& to,
                     const std::map<std::string, std::string>& texts);

}  // namespace bitlathe
