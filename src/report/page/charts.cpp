#include "report/page/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/sizes.h"
#include "report/page/html.h"
#include "report/report_text.h"

namespace bitlathe::page {
namespace {

// In the units of the pictures, which are about pixels.
constexpr double kChartWidth = 1080;
constexpr double kAxisWidth = 72;
constexpr double kTitleHeight = 30;
constexpr double kWidestBar = 64;
constexpr std::size_t kMostLabels = 56;
constexpr std::size_t kLongestLabel = 26;
constexpr std::size_t kRolesShown = 8;

double finite_or_zero(double value) { return std::isfinite(value) ? value : 0; }

/// The least round number that is no less, and whose half is round too.
double axis_top(double largest) {
  if (!(largest > 0)) return 1;
  const double power = std::pow(10, std::floor(std::log10(largest)));
  for (const double factor : {1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0}) {
    if (largest <= factor * power) return factor * power;
  }
  return 10 * power;
}

/// The end of a name says most.
std::string short_label(const Record& layer) {
  std::string name = display(*find(layer, "name"));
  if (name.size() <= kLongestLabel) return name;
  std::size_t start = name.size() - kLongestLabel;
  while ((name[start] & 0xC0) == 0x80) ++start;
  return "…" + name.substr(start);
}

class LayerChart {
 public:
  explicit LayerChart(const Table& layers)
      : layers_(layers.rows),
        step_(std::min((kChartWidth - kAxisWidth) / static_cast<double>(layers_.size()),
                       kWidestBar)) {}

  /// Does nothing if the layers have no such figure. The first panel is the tallest.
  void add_panel(std::string_view key, std::string_view title, std::string_view style) {
    const Field* first = find(layers_.front(), key);
    if (first == nullptr) return;
    double largest = 0;
    for (const Record& layer : layers_)
      largest = std::max(largest, finite_or_zero(number(layer, key)));
    const double top = axis_top(largest);
    const double height = bottom_ == 0 ? 130 : 64;
    svg_ += fmt::format(R"(<text class="title" x="{}" y="{}">{}</text>)", kAxisWidth, bottom_ + 21,
                        title);
    bottom_ += kTitleHeight + height;
    for (const double share : {0.0, 0.5, 1.0}) {
      const bool is_share = first->unit == Unit::Share;
      svg_ += fmt::format(
          R"(<path class="grid" d="M{0} {1}H{2}"/><text class="tick" x="{3}" y="{4}">{5:.3g}{6}</text>)",
          kAxisWidth, bottom_ - share * height, left(layers_.size()), kAxisWidth - 6,
          bottom_ - share * height + 4, share * top * (is_share ? 100 : 1), is_share ? "%" : "");
    }
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const double bar = finite_or_zero(number(layers_[i], key)) / top * height;
      svg_ += fmt::format(
          R"(<rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}"><title>{}: {}</title></rect>)"
          "\n",
          style, left(i) + 0.1 * step_, bottom_ - bar, 0.8 * step_, bar, shown(layers_[i], "name"),
          shown(layers_[i], key));
    }
  }

  /// Where there is no room for every name, each stretch shows that of its worst layer.
  std::string finish() && {
    const std::size_t stretch = divide_up(layers_.size(), kMostLabels);
    std::size_t longest = 0;
    double free_from = 0;
    for (std::size_t first = 0; first < layers_.size(); first += stretch) {
      const auto some =
          std::span(layers_).subspan(first, std::min(stretch, layers_.size() - first));
      const auto worst = std::ranges::max_element(
          some, {}, [](const Record& layer) { return number(layer, "loss_share"); });
      const double x = left(first + static_cast<std::size_t>(worst - some.begin())) + step_ / 2;
      if (x < free_from) continue;
      free_from = x + 14;
      const std::string label = short_label(*worst);
      longest = std::max(longest, label.size());
      svg_ += fmt::format(
          R"svg(<text class="tick" transform="translate({:.1f} {}) rotate(-55)">{}</text>)svg",
          x + 3, bottom_ + 10, escaped(label));
    }
    return fmt::format(
        R"(<svg id="layers" role="img" aria-label="Error and bits by layer" viewBox="0 0 {} {}">{}</svg>)"
        "\n",
        kChartWidth, bottom_ + 22 + 5.2 * static_cast<double>(longest), svg_);
  }

 private:
  [[nodiscard]] double left(std::size_t layer) const {
    return kAxisWidth + step_ * static_cast<double>(layer);
  }

  const std::vector<Record>& layers_;
  double step_;
  double bottom_ = 0;
  std::string svg_;
};

}  // namespace

std::string layer_chart(const Table& layers) {
  LayerChart chart(layers);
  chart.add_panel("kl_divergence", "KL divergence from this layer alone", "loss");
  chart.add_panel("output_error", "Output error from this layer alone", "loss");
  const bool is_proxy = find(layers.rows[0], "kl_divergence") == nullptr &&
                        find(layers.rows[0], "output_error") == nullptr;
  chart.add_panel("relative_rmse", "Weight error", is_proxy ? "loss" : "proxy");
  chart.add_panel("bits_per_weight", "Bits per weight", "size");
  return std::move(chart).finish();
}

std::string role_chart(const Table& roles) {
  double bytes = 0;
  for (const Record& role : roles.rows) bytes += number(role, "bytes");
  const auto shown_roles = std::span(roles.rows).first(std::min(kRolesShown, roles.rows.size()));
  const auto size_share = [&](const Record& role) {
    return finite_or_zero(number(role, "bytes") / bytes);
  };
  double largest = 1e-9;
  for (const Record& role : shown_roles)
    largest = std::max({largest, number(role, "loss_share"), size_share(role)});
  const auto bar = [&](std::string_view style, double share) {
    return fmt::format(
        R"(<span><i class="{}" style="width:calc((100% - 44px) * {:.3f});"></i>{:.0f}%</span>)",
        style, share / largest, 100 * share);
  };
  std::string html =
      R"(<div id="roles"><b>Tensors</b><b>Share of the loss</b><b>Share of the size</b>)";
  for (const Record& role : shown_roles) {
    html += fmt::format("<code>{}</code>{}{}\n", shown(role, "name"),
                        bar("loss", number(role, "loss_share")), bar("size", size_share(role)));
  }
  return html + "</div>\n";
}

std::string histogram_chart(const Record& histogram) {
  constexpr double kWidth = 340;
  constexpr double kHeight = 96;
  const auto& counts = std::get<std::vector<std::int64_t>>(find(histogram, "counts")->value);
  const double start = number(histogram, "start");
  const double end = number(histogram, "end");
  const auto place = [&](std::string_view key) {
    return kWidth *
           std::clamp(finite_or_zero((number(histogram, key) - start) / (end - start)), 0.0, 1.0);
  };
  // On a logarithmic scale, where a single outlier still shows.
  const auto level = [](std::int64_t count) {
    return count == 0 ? 0 : 0.5 + std::log10(static_cast<double>(count));
  };
  const double tallest = std::max(level(std::ranges::max(counts)), 1.0);
  std::string outline;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    outline +=
        fmt::format("V{:.1f}H{:.1f}", kHeight - (kHeight - 6) * level(counts[i]) / tallest,
                    kWidth * static_cast<double>(i + 1) / static_cast<double>(counts.size()));
  }
  const double outside = number(histogram, "share_outside");
  return fmt::format(
      R"(<figure><code>{name}</code><svg role="img" aria-label="Histogram" viewBox="-1 0 {outer} {bottom}">)"
      R"(<path class="clipped" d="M0 0H{low:.1f}V{height}H0zM{width} 0H{high:.1f}V{height}H{width}z"/>)"
      R"(<path class="size" d="M0 {height}{outline}V{height}z"/>)"
      R"(<path class="limit" d="M{low:.1f} 0V{height}M{high:.1f} 0V{height}"/>)"
      R"(<text y="{text}">{start:.3g}</text><text class="tick" x="{width}" y="{text}">{end:.3g}</text></svg>)"
      "<figcaption>{values} in {type}: {min:.3g} to {max:.3g}, {outside} "
      "clipped</figcaption></figure>\n",
      fmt::arg("name", shown(histogram, "name")), fmt::arg("outer", kWidth + 2),
      fmt::arg("bottom", kHeight + 18), fmt::arg("width", kWidth), fmt::arg("height", kHeight),
      fmt::arg("low", place("kept_min")), fmt::arg("high", place("kept_max")),
      fmt::arg("outline", outline), fmt::arg("text", kHeight + 14), fmt::arg("start", start),
      fmt::arg("end", end), fmt::arg("values", shown(histogram, "values")),
      fmt::arg("type", shown(histogram, "type")), fmt::arg("min", number(histogram, "kept_min")),
      fmt::arg("max", number(histogram, "kept_max")),
      fmt::arg("outside", outside == 0 ? "none" : fmt::format("{:.2g}%", 100 * outside)));
}

}  // namespace bitlathe::page
