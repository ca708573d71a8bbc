"""An answer as a table for people."""

from collections.abc import Callable
from typing import Any

from spkit.layout.display import bytes_text
from spkit.planner.answer import Answer

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "layout": ("layout", str),
    "order": ("order", str),
    "attention": ("attention", str),
    "bytes_within": ("within", bytes_text),
    "bytes_between": ("between", bytes_text),
    "weights_bytes": ("weights", bytes_text),
    "kv_cache_bytes": ("KV cache", bytes_text),
    "buffer_bytes": ("buffers", bytes_text),
    "fits": ("fits", lambda fits: "yes" if fits else "no"),
    "estimated_compute_ms": ("est. compute", lambda ms: _time_text(ms)),
    "estimated_communication_ms": ("est. comm.", lambda ms: _time_text(ms)),
    "estimated_communication_share": ("share", "{:.1%}".format),
}


def answer_table(answer: Answer) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns of which nothing is known."""
    rows = list(answer.rows())
    shown = {name: column for name, column in _COLUMNS.items() if any(row[name] is not None for row in rows)}
    lines = []
    for row in rows:
        cells = ["-" if row[name] is None else text(row[name]) for name, (_, text) in shown.items()]
        if not row["runs"]:
            lines.append([*cells, row["reason"]])
        else:
            lines.append([*cells, "← the pick" if row["pick"] else ""])
    return [*(title for title, _ in shown.values()), ""], lines


def _time_text(ms: float) -> str:
    return f"{ms / 1e3:,.2f} s" if ms >= 1e3 else f"{ms:.3g} ms"
