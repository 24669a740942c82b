#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace bitlathe {

/// Writes `texts` into `to` by their names, and copies all else of the checkpoint in `from` that is
/// not the model's weights in some form: the tokenizer, the licence, its own code, subfolders.
void complete_folder(const std::filesystem::path& from, const std::filesystem::path& to,
                     const std::map<std::string, std::string>& texts);

/// Of what that would copy or leave out, and the user may not expect. `read` are the model's files.
void warn_of_companions(const std::filesystem::path& from,
                        std::span<const std::filesystem::path> read,
                        std::vector<std::string>& warnings);

}  // namespace bitlathe
