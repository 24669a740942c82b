#include "report/page/size_chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>

#include "report/page/html.h"

namespace bitlathe::page {
namespace {

// In pixels. Labels go to the right of their points, and need room there.
constexpr double kPlotLeft = 70;
constexpr double kPlotRight = 640;
constexpr double kPlotTop = 20;
constexpr double kPlotBottom = 350;
constexpr double kLineHeight = 13;

struct Point {
  double bytes;
  double log_divergence;
  std::string label;
};

/// Without ".gguf", and without the start that all share, as far as a "-", "." or "/".
std::vector<std::string> distinct_parts(std::vector<std::string> names) {
  const std::string first = names.front();
  std::size_t shared = first.size();
  for (std::string& name : names) {
    const auto alike = std::ranges::mismatch(first, name).in1 - first.begin();
    shared = std::min(shared, static_cast<std::size_t>(alike));
    if (name.ends_with(".gguf")) name.resize(name.rfind('.'));
  }
  const std::size_t start = first.substr(0, shared).find_last_of("-./") + 1;
  for (std::string& name : names) name.erase(0, start < name.size() ? start : 0);
  return names;
}

/// A round distance between about six ticks.
double tick_step(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 6)));
  const double steps = span / power;
  return power * (steps > 40 ? 10 : steps > 16 ? 5 : steps > 8 ? 2 : 1);
}

}  // namespace

std::vector<std::string> short_names(const Table& files) {
  std::vector<std::string> whole;
  std::vector<std::string> last;
  for (const Record& file : files.rows) {
    whole.push_back(std::get<std::string>(file.front().value));
    last.push_back(std::filesystem::path(whole.back()).filename().string());
  }
  const std::set<std::string> different(last.begin(), last.end());
  return different.size() == last.size() && !different.contains("") ? last : whole;
}

std::string size_chart(const Table& files) {
  const std::vector<std::string> labels = distinct_parts(short_names(files));
  std::vector<Point> points;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const Record& file = files.rows[i];
    const double divergence = number(file, "kl_divergence");
    const char* size = find(file, "output_bytes") != nullptr ? "output_bytes" : "quantized_bytes";
    if (divergence > 0) points.push_back({number(file, size), std::log10(divergence), labels[i]});
  }
  if (points.size() < 2) return "";
  std::ranges::stable_sort(points, std::greater(), &Point::log_divergence);
  const double least = 0.95 * std::ranges::min(points, {}, &Point::bytes).bytes;
  const double most = 1.03 * std::ranges::max(points, {}, &Point::bytes).bytes;
  const double top = points.front().log_divergence + 0.2;
  const double bottom = points.back().log_divergence - 0.2;
  const auto x = [&](double bytes) {
    return std::lerp(kPlotLeft, kPlotRight, (bytes - least) / (most - least));
  };
  const auto y = [&](double log) {
    return std::lerp(kPlotTop, kPlotBottom, (top - log) / (top - bottom));
  };

  std::string svg =
      R"(<svg xmlns="http://www.w3.org/2000/svg" id="sizes" role="img" viewBox="0 0 760 400" )"
      R"(aria-label="KL divergence against size" font-family="sans-serif" font-size="12">)"
      R"(<path d="M0 0H760V400H0z" fill="#fff"/><g fill="#222">)"
      R"(<text x="355" y="392" text-anchor="middle">file size</text>)"
      R"svg(<text transform="translate(14 185) rotate(-90)" text-anchor="middle">KL divergence</text>)svg"
      "\n";
  for (auto power = static_cast<int>(std::floor(bottom)); power <= top; ++power) {
    for (const double digit : {1.0, 2.0, 5.0}) {
      const double log = power + std::log10(digit);
      if (log < bottom || log > top || (digit != 1 && top - bottom > 4)) continue;
      svg += fmt::format(R"(<path d="M{0} {1:.1f}H{2}" stroke="#e2e2e2"/>)"
                         R"(<text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:.1g}</text>)"
                         "\n",
                         kPlotLeft, y(log), kPlotRight, kPlotLeft - 6, std::pow(10, log));
    }
  }
  const double step = tick_step(most - least);
  for (auto tick = std::llround(std::ceil(least / step));
       tick <= std::llround(std::floor(most / step)); ++tick) {
    const double bytes = static_cast<double>(tick) * step;
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g} {}</text>)", x(bytes),
                    kPlotBottom + 20, bytes / (most > 2e9 ? 1e9 : 1e6), most > 2e9 ? "GB" : "MB");
  }
  // From the top down, so a label that would cover the one before moves below it.
  double label_x = -1e3;
  double label_y = -1e3;
  for (const Point& point : points) {
    const bool is_near = std::abs(x(point.bytes) - label_x) < 90;
    label_x = x(point.bytes);
    label_y = std::max(y(point.log_divergence), is_near ? label_y + kLineHeight : 0);
    svg += fmt::format(R"(<circle cx="{0:.1f}" cy="{1:.1f}" r="4" fill="#3d76b8"/>)"
                       R"(<text x="{0:.1f}" y="{2:.1f}" dx="8">{3}</text>)"
                       "\n",
                       label_x, y(point.log_divergence), label_y, escaped(point.label));
  }
  return svg + "</g></svg>\n";
}

}  // namespace bitlathe::page
