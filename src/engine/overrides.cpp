#include "engine/overrides.h"

#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <set>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {

bool means_keep(std::string_view scheme) { return lower_case(scheme) == "keep"; }

std::string literal_expression(std::string_view name) {
  constexpr std::string_view kSpecial = "^$\\.*+?()[]{}|";
  std::string expression;
  for (const char c : name) {
    if (c < ' ' || c > '~' || c == '\'') {
      expression += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
      continue;
    }
    if (kSpecial.find(c) != std::string_view::npos) expression += '\\';
    expression += c;
  }
  return expression;
}

struct Overrides::Expressions {
  std::vector<std::regex> all;
};

Overrides::Overrides(std::span<const std::string> rules)
    : expressions_(std::make_shared<Expressions>()) {
  for (const std::string& rule : rules) {
    const std::size_t equals = rule.rfind('=');
    if (equals == std::string::npos || equals == 0 || equals + 1 == rule.size()) {
      fail(ErrorCode::InvalidArgument,
           "the override \"{}\" should be REGEX=SCHEME, as in 'ffn_down=q6_k'", rule);
    }
    if (equals > kLongestExpression) {
      fail(ErrorCode::InvalidArgument,
           "an override's expression has {} characters; the limit is {}, so give several", equals,
           kLongestExpression);
    }
    try {
      expressions_->all.emplace_back(rule.substr(0, equals), std::regex::nosubs);
    } catch (const std::regex_error& error) {
      fail(ErrorCode::InvalidArgument,
           "the override \"{}\" does not start with a regular expression ({}); write .* for any "
           "text",
           rule, error.what());
    }
    rules_.push_back({rule, rule.substr(equals + 1)});
  }
}

const Overrides::Rule* Overrides::find(const std::string& tensor_name) const {
  if (!rules_.empty() && tensor_name.size() > kLongestMatchedName) {
    fail(ErrorCode::LimitExceeded,
         "the name \"{}...\" has {} bytes, and --override searches at most {}; shorten it, or "
         "leave the flag out",
         tensor_name.substr(0, 40), tensor_name.size(), kLongestMatchedName);
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (std::regex_search(tensor_name, expressions_->all[i])) return &rules_[i];
  }
  return nullptr;
}

std::vector<std::string> Overrides::warn_of_unused(std::span<const std::string> names) const {
  std::vector<std::string> warnings;
  std::set<const Rule*> used;
  for (const std::string& name : names) used.insert(find(name));
  for (const Rule& rule : rules_) {
    if (!used.contains(&rule)) {
      warnings.push_back(
          fmt::format("the override \"{}\" applies to no tensor that can be quantized and that "
                      "no earlier one takes; --dry-run lists their names",
                      rule.text));
    }
  }
  return warnings;
}

}  // namespace bitlathe
