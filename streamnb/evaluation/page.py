"""The parts of an HTML report, which has no script and makes no request."""

from collections.abc import Mapping, Sequence
from html import escape

type Point = tuple[float, float | None]

_COLORS = ("#0b7a6b", "#c2571a", "#6b7280", "#2563eb", "#9333ea")
_WIDTH, _HEIGHT, _MARGIN = 720, 270, 72
_STYLE = """
body{font:16px/1.5 system-ui,sans-serif;max-width:760px;margin:2rem auto;padding:0 1rem}
h1,p{overflow-wrap:anywhere}.scroll{overflow-x:auto}table{border-collapse:collapse;width:100%}
td,th{padding:.3rem .6rem;border-bottom:1px solid #dde2e8;text-align:right}.text{text-align:left}
.warning{border-left:4px solid #c2571a;padding-left:.6rem}
svg{width:100%;font-size:12px}h2{margin-top:2rem}
@media(max-width:560px){table{font-size:12px}td,th{padding:.2rem}svg{font-size:21px}}"""


def render_page(title: str, body: str) -> str:
    """`title` is text, and `body` is HTML."""
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{body}</html>
"""


def render_table(headings: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    def render_row(tag: str, cells: list[str]) -> str:
        html = "".join(
            f"<{tag}{' class="text"' * (index < text_columns)}>{escape(cell)}</{tag}>"
            for index, cell in enumerate(cells)
        )
        return f"<tr>{html}</tr>"

    body = "".join(render_row("td", row) for row in rows)
    return f'<div class="scroll"><table>{render_row("th", headings)}{body}</table></div>'


def render_chart(
    series: Mapping[str, Sequence[Point]],
    x_label: str,
    y_format: str = ".3f",
    bands: Mapping[str, Sequence[tuple[float, float, float]]] = {},
    y_range: tuple[float, float] | None = None,
) -> str:
    """Return an SVG with a line for each series. Points with no y value are omitted.

    A series may have a band of (x, low, high). Values outside `y_range` are drawn at its edge.
    """
    lines = {name: [(x, y) for x, y in line if y is not None] for name, line in series.items()}
    points = [point for line in lines.values() for point in line]
    if not points:
        return ""
    (min_x, max_x), (min_y, max_y) = ((min(axis), max(axis)) for axis in zip(*points, strict=True))
    min_y, max_y = y_range or (min_y, max_y)

    def convert_to_pixels(x: float, y: float) -> tuple[float, float]:
        height = (min(max(y, min_y), max_y) - min_y) / (max_y - min_y or 1) * (_HEIGHT - 86)
        pixel_x = _MARGIN + (x - min_x) / (max_x - min_x or 1) * (_WIDTH - 2 * _MARGIN)
        return round(pixel_x, 1), round(_HEIGHT - 50 - height, 1)

    def format_points(points: Sequence[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*convert_to_pixels(x, y)) for x, y in points)

    parts = [
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
        f' aria-label="by {x_label}">'
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 5}" text-anchor="middle">{x_label}</text>'
    ]
    for tick in range(5):
        x, y = min_x + (max_x - min_x) * tick / 4, min_y + (max_y - min_y) * tick / 4
        (pixel_x, pixel_y), digits = convert_to_pixels(x, y), 0 if max_x > 9 else 1
        color = "#6b7280" if y == 0 else "#dde2e8"
        parts.append(
            f'<path d="M{_MARGIN} {pixel_y}H{_WIDTH - _MARGIN}" stroke="{color}"/>'
            f'<text x="{_MARGIN - 6}" y="{pixel_y + 4}" text-anchor="end">{y:{y_format}}</text>'
            f'<text x="{pixel_x}" y="{_HEIGHT - 26}" text-anchor="middle">{x:,.{digits}f}</text>'
        )
    for index, (name, line) in enumerate(lines.items()):
        color, label_x = _COLORS[index % len(_COLORS)], _MARGIN + 125 * index
        if band := bands.get(name):
            outline = [*((x, low) for x, low, _ in band), *((x, high) for x, _, high in band[::-1])]
            parts.append(f'<polygon points="{format_points(outline)}" fill="{color}22"/>')
        parts.append(
            f'<polyline points="{format_points(line)}" fill="none" stroke="{color}"'
            f' stroke-width="2"/>'
            f'<text x="{label_x}" y="18" fill="{color}" font-weight="bold">{escape(name)}</text>'
        )
    return "".join([*parts, "</svg>"])
