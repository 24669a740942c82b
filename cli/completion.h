// Scripts for shells' Tab key, made from the parser itself. Only arguments.cpp includes this, as
// CLI11 is slow to compile.
#pragma once

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <set>
#include <string>
#include <vector>

#include "bitlathe/commands.h"

namespace bitlathe::cli {

/// Without their dashes.
inline std::vector<std::string> flags_of(const CLI::App& command) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_group().empty() && !option->get_lnames().empty())
      flags.push_back(option->get_lnames().front());
  }
  return flags;
}

inline std::set<std::string> scheme_words() {
  std::set<std::string> names;
  const Report listed = list_schemes();
  for (const Table& table : listed.tables) {
    for (const Record& row : table.rows) names.insert(std::get<std::string>(row.front().value));
  }
  return names;
}

/// Where it offers nothing, the shell completes a file's name.
inline std::string completion_script(const CLI::App& app, const std::string& shell) {
  std::vector<std::string> commands;
  std::string cases;
  for (const CLI::App* command : app.get_subcommands({})) {
    const std::string& name = commands.emplace_back(command->get_name());
    const std::vector<std::string> flags = flags_of(*command);
    cases += shell == "fish"
                 ? fmt::format("complete -c bitlathe -n '__fish_seen_subcommand_from {}' -l {}\n",
                               name, fmt::join(flags, " -l "))
                 : fmt::format("    {}:*:-*) offered='--{}' ;;\n", name, fmt::join(flags, " --"));
  }
  const std::string schemes = fmt::to_string(fmt::join(scheme_words(), " "));
  if (shell == "fish") {
    return fmt::format(
        "complete -c bitlathe -n __fish_use_subcommand -f -a '{}'\n"
        "complete -c bitlathe -l scheme -x -a '{}'\n{}",
        fmt::join(commands, " "), schemes, cases);
  }
  return fmt::format(R"script({}_bitlathe() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} offered=
  case ${{COMP_WORDS[1]}}:${{COMP_WORDS[COMP_CWORD-1]}}:$current in
    *:--scheme:*) offered='{}' ;;
{}  esac
  ((COMP_CWORD == 1)) && offered='{} --help --version'
  COMPREPLY=($(compgen -W "$offered" -- "$current"))
}}
complete -o default -F _bitlathe bitlathe
)script",
                     shell == "zsh" ? "autoload -U bashcompinit && bashcompinit\n" : "", schemes,
                     cases, fmt::join(commands, " "));
}

}  // namespace bitlathe::cli
