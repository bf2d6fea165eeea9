"""The results as a text table and as a chart."""

from typing import Any
from xml.sax.saxutils import escape

Result = dict[str, Any]  # op, model, tokens, and the rows that `measure` gave
_FONT = 'font-family="sans-serif" font-size="11"'
# A spread above this makes a difference of a tenth doubtful.
NOISY = 0.05
COLUMNS = "median, spread, speed-up over eager, rate, and its share of the copy's or matmul's"


def title(result: Result) -> str:
    return f"{result['op']}, {result['model']}, {result['tokens']:,} tokens"


def _figures(row: dict[str, Any]) -> str:
    speedup = "" if row["speedup"] is None else f"{row['speedup']:.2f}x"
    time = f"{row['seconds'] * 1e3:10.3f} ms {row['spread']:6.1%}"
    return f"{time} {speedup:>8} {row['rate']:9.4g} {row['unit']:7} {row['share']:5.0%}"


def table(result: Result) -> str:
    lines = [title(result), *(f"  {row['name']:20}{row.get('note') or _figures(row)}" for row in result["rows"])]
    if noisy := [row["name"] for row in result["rows"] if row.get("spread", 0) > NOISY]:
        lines.append(f"  warning: the times of {', '.join(noisy)} are noisy; stop other work, or raise --rounds")
    return "\n".join(lines)


def chart(results: list[Result], heading: str) -> str:
    """An SVG with a bar for each contender's speed-up over eager PyTorch, four cases to a row."""
    columns = min(4, len(results))
    panel_width = 340
    line = 17
    bar_start = 120
    full_bar = 150
    timed = [[row for row in result["rows"] if row.get("speedup")] for result in results]
    panel_height = (max(map(len, timed)) + 2) * line
    shapes = [f'<text x="10" y="20" font-size="14">{escape(heading)}: speed-up over eager PyTorch</text>']
    for number, (result, rows) in enumerate(zip(results, timed, strict=True)):
        x = 10 + number % columns * panel_width
        y = 50 + number // columns * panel_height
        shapes.append(f'<text x="{x}" y="{y}" font-weight="bold">{escape(title(result))}</text>')
        longest = max((row["speedup"] for row in rows), default=1)
        for row in rows:
            y = y + line
            length = full_bar * row["speedup"] / longest
            colour = "#0969da" if row["name"].startswith("ditfuse") else "#afb8c1"
            shapes += [
                f'<text x="{x}" y="{y}">{escape(row["name"])}</text>',
                f'<rect x="{x + bar_start}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>',
                f'<text x="{x + bar_start + length + 4:.1f}" y="{y}">{row["speedup"]:.2f}x</text>',
            ]
    width = max(2, columns) * panel_width + 20
    height = 40 + -(-len(results) // columns) * panel_height
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {_FONT}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
