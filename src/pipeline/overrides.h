#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

/// The user's REGEX=SCHEME rules. The first whose expression is found in a name decides.
class Overrides {
 public:
  explicit Overrides(std::span<const std::string> rules);

  struct Rule {
    std::string text;
    std::string scheme;
  };

  [[nodiscard]] const std::vector<Rule>& rules() const { return rules_; }
  /// Null if none matches.
  [[nodiscard]] const Rule* find(const std::string& tensor_name) const;
  /// A warning for each rule that decides none of these names.
  [[nodiscard]] std::vector<std::string> warn_of_unused(std::span<const std::string> names) const;

 private:
  struct Expressions;

  std::vector<Rule> rules_;
  std::shared_ptr<Expressions> expressions_;
};

}  // namespace bitlathe
