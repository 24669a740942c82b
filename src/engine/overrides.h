#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

/// The standard library compiles and matches by recursion.
inline constexpr std::size_t kLongestExpression = 1000;
inline constexpr std::size_t kLongestMatchedName = 4096;

/// Whether an override's scheme is "keep", which leaves a tensor as it is in any format.
bool means_keep(std::string_view scheme);

/// Matches just this text. It is printable ASCII, and safe between a shell's single quotes.
std::string literal_expression(std::string_view name);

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
