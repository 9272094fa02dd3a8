"""A bar chart of latencies, as SVG."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .common import percentile
from .contenders import OURS

WIDTH, LABELS, ROW, TOP = 680, 150, 30, 44


def draw(times: Mapping[str, Sequence[float]], path: Path) -> None:
    rows = sorted((percentile(v, 0.5), percentile(v, 0.99), name) for name, v in times.items())
    scale = (WIDTH - LABELS - 110) / max(slow for _, slow, _ in rows)
    height = TOP + ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">/usr/bin/true, from request to result'
        " (p50 solid, p99 pale)</text>",
    ]
    for index, (median, slow, name) in enumerate(rows):
        y, colour = TOP + ROW * index, "#1f6feb" if name.startswith(OURS) else "#6e7781"
        bar = f'<rect x="{LABELS}" y="{y}" height="20" fill="{colour}"'
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'{bar} width="{slow * scale:.0f}" opacity="0.3"/>',
            f'{bar} width="{median * scale:.0f}"/>',
            f'<text x="{LABELS + slow * scale + 6:.0f}" y="{y + 15}">'
            f"{median:.1f} / {slow:.1f} ms</text>",
        ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
