"""Small tables and quantities, for notebooks and terminals."""

from collections.abc import Iterable, Sequence
from html import escape

_MOST_ROWS = 64


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} style='text-align:left'>{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = [line("td", row) for row in rows]
    if len(body) > _MOST_ROWS:
        body[_MOST_ROWS:] = [line("td", [f"and {len(body) - _MOST_ROWS} more"])]
    title = f"<p class='tex2jax_ignore'>{escape(caption)}</p>"
    return f"{title}<table class='tex2jax_ignore'>{line('th', header)}{''.join(body)}</table>"


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines)


def spans_text(*spans: range) -> str:
    """range(0, 3), range(7, 8) -> '0-2, 7'"""
    return ", ".join(f"{s.start}-{s.stop - 1}" if len(s) > 1 else str(s.start) for s in spans if s) or "none"


def count_text(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (int(count) != 1)


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def some_text(names: Sequence[str], most: int = 3) -> str:
    """'a, b, c and 2 more'"""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
