#include "report/page/page.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "bitlathe/version.h"
#include "files/io/paths.h"
#include "report/page/assets.h"
#include "report/page/charts.h"
#include "report/page/html.h"
#include "report/page/size_chart.h"
#include "report/report_text.h"
#include "report/several_files.h"

namespace bitlathe {
namespace page {
namespace {

class Page {
 public:
  explicit Page(const Report& report) : report_(report) {}

  std::string html() && {
    add(R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0} - bitlathe</title><style>{1}</style>
<h1>{0}</h1>
)",
        is_merged(report_) ? either("input", "original") : either("output", "quantized"), kStyle);
    add_origin();
    if (is_merged(report_)) {
      html_ += size_chart(table("files"));
    } else {
      add_answers();
    }
    for (const std::string& warning : report_.warnings)
      add(R"(<p class="warning">{}</p>)", escaped(warning));
    add_split();
    add_locations();
    add_suggestions();
    add_histograms();
    add_tables();
    add_summary();
    add("<script>{}</script></html>\n", kScript);
    return std::move(html_);
  }

 private:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... arguments) {
    html_ += fmt::format(format, std::forward<Args>(arguments)...);
  }

  [[nodiscard]] bool has(std::string_view key) const {
    return find(report_.summary, key) != nullptr;
  }
  [[nodiscard]] std::string figure(std::string_view key) const {
    return shown(report_.summary, key);
  }
  /// `quantize` and `compare` have their own keys for what goes in and what comes out.
  [[nodiscard]] std::string either(std::string_view key, std::string_view other) const {
    return figure(has(key) ? key : other);
  }

  [[nodiscard]] bool is_gguf() const { return has_ending(either("output", "quantized"), ".gguf"); }

  /// One that the report lacks has no rows.
  [[nodiscard]] const Table& table(std::string_view key) const {
    static const Table none;
    const auto found = std::ranges::find(report_.tables, key, &Table::key);
    return found == report_.tables.end() ? none : *found;
  }

  [[nodiscard]] std::string_view measure() const {
    const std::string key = figure("loss_measure");
    return key == "kl_divergence"  ? "KL divergence"
           : key == "output_error" ? "squared output error"
                                   : "loss";
  }

  void add_origin() {
    add("<p>bitlathe {} {} <code>{}</code>", version(), escaped(report_.command),
        either("input", "original"));
    if (has("scheme")) add(", as {}", either("form", "scheme"));
    if (has("calibration")) add(", calibrated on <code>{}</code>", figure("calibration"));
    add("</p>\n");
  }

  void add_answer(std::string_view question, std::string_view answer, std::string_view detail) {
    add("<div><h2>{}</h2><strong>{}</strong><p>{}</p></div>\n", question, answer, detail);
  }

  void add_answers() {
    add(R"(<section id="answers">)");
    answer_size();
    answer_quality();
    answer_place();
    answer_change();
    add("</section>\n");
  }

  void answer_size() {
    std::string detail = fmt::format("{} → {}", either("input_bytes", "original_bytes"),
                                     either("output_bytes", "quantized_bytes"));
    if (has("bits_per_weight"))
      detail +=
          fmt::format("<br>{:.2f} bits per weight", number(report_.summary, "bits_per_weight"));
    if (has("speedup")) {
      detail += fmt::format("<br>a run: {} → {}", figure("original_run_seconds"),
                            figure("quantized_run_seconds"));
    }
    add_answer("How much smaller?", fmt::format("{:.2f}×", number(report_.summary, "compression")),
               detail);
  }

  void answer_quality() {
    constexpr std::string_view kQuestion = "How much worse?";
    if (has("kl_divergence")) {
      add_answer(kQuestion, fmt::format("{:.3g}", number(report_.summary, "kl_divergence")),
                 fmt::format("KL divergence<br>same top token: {}<br>perplexity: {} → {}",
                             figure("top_token_agreement"), figure("original_perplexity"),
                             figure("perplexity")));
    } else if (has("output_error")) {
      const bool is_made_up = number(report_.summary, "held_out_samples") == 0;
      add_answer(kQuestion, figure("output_error"),
                 is_made_up ? "output error, on one made-up input"
                            : fmt::format("output error<br>samples measured: {}",
                                          either("held_out_samples", "samples")));
    } else if (has("relative_rmse")) {
      add_answer(kQuestion, figure("relative_rmse"),
                 is_gguf() ? "weight error, which is only a proxy. <code>compare --data</code> "
                             "measures the model's outputs"
                           : "weight error, of the tensors that changed");
    } else {
      add_answer(kQuestion, "Unknown", "nothing could be measured");
    }
  }

  void answer_place() {
    constexpr std::string_view kQuestion = "Where is the loss?";
    const auto share = [](const Record& part) { return number(part, "loss_share"); };
    const auto is_broken = [](const Record& row) {
      return !std::isfinite(number(row, "relative_rmse"));
    };
    const std::span<const Record> tensors = table("tensors").rows;
    const std::span<const Record> parts =
        table(table("roles").rows.empty() ? "layers" : "roles").rows;
    const auto worst = std::ranges::max_element(parts, {}, share);
    if (const auto broken = std::ranges::find_if(tensors, is_broken); broken != tensors.end()) {
      add_answer(
          kQuestion, "Broken",
          fmt::format(
              "the error of <code>{}</code> is not finite; the charts leave such tensors out",
              shown(*broken, "name")));
    } else if (!has("loss_measure")) {
      add_answer(kQuestion, "Not located", "<code>quantize --report</code> measures each layer");
    } else if (worst == parts.end() || !(share(*worst) > 0)) {
      add_answer(kQuestion, "Nowhere", "no loss was measured");
    } else {
      add_answer(
          kQuestion, fmt::format("{:.0f}%", 100 * share(*worst)),
          fmt::format("of the {} is from <code>{}</code>", measure(), shown(*worst, "name")));
    }
  }

  /// The rule has no quote of its own; see literal_expression.
  static std::string flag(const Record& suggestion) {
    return fmt::format(R"(<code class="flag">--override '{}'</code>)",
                       shown(suggestion, "override"));
  }

  void answer_change() {
    constexpr std::string_view kQuestion = "What to change?";
    if (const Table& suggestions = table("suggestions"); !suggestions.rows.empty()) {
      const Record& best = suggestions.rows[0];
      add_answer(kQuestion, fmt::format("−{:.0f}%", 100 * number(best, "share_removed")),
                 fmt::format("loss for {} more, with {}", shown(best, "extra_bytes"), flag(best)));
    } else if (figure("advice") == "size") {
      add_answer(kQuestion, "The size",
                 "a larger <code>--size</code> gives the bytes to what needs them most");
    } else if (figure("advice") == "max_error") {
      add_answer(kQuestion, "The limit",
                 "a lower <code>--max-error</code> keeps more nodes in float");
    } else {
      add_answer(kQuestion, "-", "no override to suggest");
    }
  }

  void add_split() {
    if (!has("kl_from_weights")) return;
    add(R"(<p id="split">Of the KL divergence, {:.3g} is from the weights. The other {:.3g} is from )"
        "activations, which llama.cpp rounds to 8 bits.",
        number(report_.summary, "kl_from_weights"), number(report_.summary, "kl_from_activations"));
    if (std::get<bool>(find(report_.summary, "suggests_smooth")->value))
      add(R"( <code class="flag">--smooth</code> would lower that part, at no cost in size.)");
    add("</p>\n");
  }

  void add_locations() {
    if (table("layers").rows.empty()) return;
    add("<h2>Where the loss is</h2>");
    if (figure("loss_measure") == "relative_rmse") {
      add("<p>The loss is the sum of each tensor's weight error, squared. A small tensor counts as "
          "much as a large one, since it puts its layer's output as far off.</p>");
    }
    html_ += layer_chart(table("layers"));
    if (table("roles").rows.size() > 1) html_ += role_chart(table("roles"));
  }

  void add_suggestions() {
    if (table("suggestions").rows.empty()) return;
    add("<h2>What to change</h2><p>These remove the most {} for their bytes. Put them before any "
        "other <code>--override</code>.",
        measure());
    if (figure("loss_measure") == "relative_rmse" && is_gguf()) {
      add(" The model is judged better by running it: quantize with <code>--calibration "
          "auto</code>, "
          "which also lowers the loss at no cost in size.");
    } else if (figure("loss_measure") == "kl_divergence") {
      add(" <code>--size</code> makes this choice for every tensor at once.");
    }
    add(R"(</p><table id="suggestions">)");
    for (const Record& row : table("suggestions").rows) {
      add("<tr><td>{}</td><td data-number>{} more</td><td data-number>about {:.0f}% less "
          "loss</td></tr>\n",
          flag(row), shown(row, "extra_bytes"), 100 * number(row, "share_removed"));
    }
    add("</table>\n");
  }

  void add_histograms() {
    if (table("histograms").rows.empty()) return;
    add("<h2>The values of what lost most</h2><p>Counts are on a logarithmic scale. Values beyond "
        "the two lines are clipped, and long thin tails leave few codes for the rest.</p>"
        R"(<div id="histograms">)");
    for (const Record& histogram : table("histograms").rows) html_ += histogram_chart(histogram);
    add("</div>\n");
  }

  /// The table of tensors is long, and so comes last.
  void add_tables() {
    const std::set<std::string_view> shown_otherwise = {"suggestions", "worst", "tensors"};
    for (const Table& each : report_.tables) {
      if (each.title.empty() || each.rows.empty() || shown_otherwise.contains(each.key)) continue;
      add("<h2>{}</h2>{}", escaped(each.title), table_html(each));
    }
    if (!table("tensors").rows.empty() && !is_merged(report_))
      add("<h2>Tensors</h2><p>Click a heading to sort.</p>{}", table_html(table("tensors")));
  }

  void add_summary() {
    add("<h2>Every figure</h2><dl>");
    for (const Field& field : report_.summary) {
      if (!field.label.empty())
        add("<dt>{}</dt><dd>{}</dd>\n", escaped(field.label), escaped(display(field)));
    }
    add("</dl>\n");
  }

  const Report& report_;
  std::string html_;
};

}  // namespace
}  // namespace page

std::string render_page(const Report& report) { return page::Page(report).html(); }

}  // namespace bitlathe
