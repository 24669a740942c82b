"""The chart of KL divergence against size."""

import math
from collections.abc import Iterator
from pathlib import Path

from bench.language_support import JUDGED_MODELS, Comparison, Result

PANEL_WIDTH, HEIGHT = 420, 330
LEFT, RIGHT, TOP, BOTTOM = 62, 400, 62, 282
SERIES = {
    "llama-quantize with an imatrix": "#8a8a8a",
    "bitlathe --calibration": "#1f77b4",
    "bitlathe --size": "#d95f02",
}


def label(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{text}</text>'


def panel(name: str, series: list[dict[str, Result]]) -> Iterator[str]:
    points = [result for line in series for result in line.values()]
    least, most = (f(point.size for point in points) / 1e6 for f in (min, max))
    lowest, highest = (f(point.divergence for point in points) for f in (min, max))

    def x(megabytes: float) -> float:
        return LEFT + 24 + (megabytes - least) / (most - least) * (RIGHT - LEFT - 48)

    def y(divergence: float) -> float:
        share = math.log(divergence / lowest) / math.log(highest / lowest)
        return BOTTOM - 12 - share * (BOTTOM - TOP - 32)

    middle = (LEFT + RIGHT) / 2
    yield label(middle, TOP - 10, name, style='font-weight="bold"')
    yield label(middle, BOTTOM + 36, "file size, MB")
    yield label(-(TOP + BOTTOM) / 2, 18, "KL divergence", style='transform="rotate(-90)"')
    for tick in (digit / 10**power for power in range(1, 4) for digit in (1, 2, 5)):
        if TOP <= y(tick) <= BOTTOM:
            yield f'<path d="M{LEFT} {y(tick):.1f}H{RIGHT}" stroke="#e4e4e4"/>'
            yield label(LEFT - 6, y(tick) + 4, f"{tick:g}", "end")
    for size in range(math.ceil(least / 5) * 5, math.floor(most) + 1, 5):
        yield label(x(size), BOTTOM + 18, str(size))
    for line, colour in zip(series, SERIES.values(), strict=True):
        places = [(x(size / 1e6), y(divergence)) for size, divergence in sorted(line.values())]
        path = " ".join(f"{px:.1f},{py:.1f}" for px, py in places)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for px, py in places:
            yield f'<circle cx="{px:.1f}" cy="{py:.1f}" r="3.5" fill="{colour}"/>'


def write_chart(results: dict[tuple[str, str, str], Comparison], path: Path) -> None:
    """The keys are (kind, model, preset)."""
    width = PANEL_WIDTH * len(JUDGED_MODELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{width}" height="{HEIGHT}" fill="white"/>',
    ]
    for i, (title, colour) in enumerate(SERIES.items()):
        parts.append(f'<circle cx="{90 + 260 * i}" cy="18" r="5" fill="{colour}"/>')
        parts.append(label(100 + 260 * i, 22, title, "start"))
    for i, name in enumerate(JUDGED_MODELS):
        presets, sizes = (
            {key[2]: row for key, row in results.items() if key[:2] == (kind, name)}
            for kind in ("preset", "size")
        )
        series = [{preset: row.stock for preset, row in presets.items()}]
        series += [{preset: row.ours for preset, row in rows.items()} for rows in (presets, sizes)]
        parts += [f'<g transform="translate({PANEL_WIDTH * i})">', *panel(name, series), "</g>"]
    path.write_text("\n".join([*parts, "</svg>\n"]))
