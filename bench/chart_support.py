"""The chart of KL divergence against size."""

import math
from collections.abc import Iterator
from pathlib import Path

from bench.language_support import Result

WIDTH, HEIGHT = 720, 330
LEFT, RIGHT, TOP, BOTTOM = 62, 700, 62, 282
COLOURS = ("#8a8a8a", "#222222", "#1f77b4", "#d95f02")


def label(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{text}</text>'


def panel(name: str, series: list[list[tuple[int, float]]]) -> Iterator[str]:
    """Each point is a size and a divergence."""
    points = [point for line in series for point in line]
    least, most = (f(size for size, _ in points) / 1e6 for f in (min, max))
    lowest, highest = (f(divergence for _, divergence in points) for f in (min, max))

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
    for size in range(math.ceil(least / 100) * 100, math.floor(most) + 1, 100):
        yield label(x(size), BOTTOM + 18, str(size))
    for line, colour in zip(series, COLOURS, strict=True):
        places = [(x(size / 1e6), y(divergence)) for size, divergence in sorted(line)]
        path = " ".join(f"{px:.1f},{py:.1f}" for px, py in places)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for px, py in places:
            yield f'<circle cx="{px:.1f}" cy="{py:.1f}" r="3.5" fill="{colour}"/>'


def write_chart(model: str, results: dict[str, list[Result]], path: Path) -> None:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
    ]
    for i, (title, colour) in enumerate(zip(results, COLOURS, strict=True)):
        parts.append(f'<circle cx="{70 + 165 * i}" cy="18" r="5" fill="{colour}"/>')
        parts.append(label(80 + 165 * i, 22, title, "start"))
    series = [
        [(each.size, each.divergences["evaluation"]) for each in line] for line in results.values()
    ]
    parts += panel(f"{model}, calibrated and judged on different Wikipedia articles", series)
    path.write_text("\n".join([*parts, "</svg>\n"]))
