// The page's style sheet and its one script.
#pragma once

#include <string_view>

namespace bitlathe::page {

inline constexpr std::string_view kStyle = R"css(
:root { color-scheme: light dark; --ink: #1d2530; --dim: #5d6878; --line: #dde2e9; --paper: #fff;
  --card: #f4f6f9; --loss: #d9541e; --proxy: #eda27e; --size: #3d76b8; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ee; --dim: #9aa5b4; --line: #333b47;
  --paper: #14181e; --card: #1e242d; --loss: #f07a45; --proxy: #a5613f; --size: #5d97d8; } }
body { max-width: 1080px; margin: 28px auto; padding: 0 20px; color: var(--ink);
  background: var(--paper); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; }
h2 { font-size: 18px; margin: 30px 0 4px; }
p { margin: 4px 0 10px; color: var(--dim); }
code { font: 13px/1.4 ui-monospace, monospace; color: var(--ink); }
#answers { display: grid; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)); gap: 12px;
  margin-top: 16px; }
#answers div { background: var(--card); border-radius: 8px; padding: 12px 16px 4px; }
#answers h2 { margin: 0; font-size: 13px; color: var(--dim); }
#answers strong { display: block; font-size: 30px; line-height: 1.3; }
#answers p { font-size: 14px; margin-top: 0; }
.flag { display: block; user-select: all; overflow-wrap: anywhere; white-space: pre-wrap; }
.warning { border-left: 4px solid var(--loss); padding: 4px 12px; margin: 12px 0; color: var(--ink); }
svg { display: block; width: 100%; font-size: 11px; fill: var(--dim); }
.title { font-size: 13px; font-weight: 600; fill: var(--ink); }
.tick { text-anchor: end; }
.grid { stroke: var(--line); }
.loss { fill: var(--loss); background: var(--loss); }
.proxy { fill: var(--proxy); }
.size { fill: var(--size); background: var(--size); }
.clipped { fill: var(--loss); opacity: .16; }
.limit { stroke: var(--loss); stroke-width: 1.5; }
rect:hover { fill: var(--ink); }
#roles { display: grid; grid-template-columns: minmax(120px, auto) repeat(2, minmax(0, 1fr)); gap: 3px 20px;
  margin-top: 10px; font-size: 13px; }
#roles span { white-space: nowrap; }
#roles i { display: inline-block; height: 10px; margin-right: 6px; }
#histograms { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr));
  gap: 16px 28px; }
figure { margin: 0; align-self: end; }
figcaption { font-size: 12px; color: var(--dim); }
figcaption::first-letter { text-transform: uppercase; }
.scroll { max-height: 560px; overflow: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--line); text-align: left;
  overflow-wrap: normal; }
th { position: sticky; top: 0; background: var(--paper); }
th.number, td[data-number] { text-align: right; }
td[data-number] { white-space: nowrap; }
th button { all: unset; cursor: pointer; }
th button:focus-visible { outline: 2px solid var(--size); }
th[aria-sort=ascending] button::after { content: " ↑"; }
th[aria-sort=descending] button::after { content: " ↓"; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 24px; font-size: 13px; }
dt { color: var(--dim); white-space: pre; }
dd { margin: 0; }
)css";

/// Numbers start with the largest, and names with the first.
inline constexpr std::string_view kScript = R"js(
const compareNames = new Intl.Collator(undefined, {numeric: true}).compare;
for (const head of document.querySelectorAll("th")) head.onclick = () => {
  const table = head.closest("table"), numeric = head.classList.contains("number");
  const down = head.ariaSort ? head.ariaSort === "ascending" : numeric;
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  head.ariaSort = down ? "descending" : "ascending";
  const rows = Array.from(table.tBodies[0].rows, row => {
    const cell = row.cells[head.cellIndex];
    return {row, key: numeric ? Number(cell.dataset.number) : cell.textContent};
  });
  rows.sort((a, b) => (down ? -1 : 1) * (numeric ? a.key - b.key : compareNames(a.key, b.key)));
  table.tBodies[0].replaceChildren();
  for (const {row} of rows) table.tBodies[0].append(row);
};
)js";

}  // namespace bitlathe::page
