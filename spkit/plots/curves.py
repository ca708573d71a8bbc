"""Error, bytes and time against sequence length or ranks."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from spkit.layout.display import bytes_text
from spkit.layout.padding import Padding
from spkit.plots.style import (
    GREY,
    TOLERANCE,
    canvas,
    facets,
    legend,
    length_axis,
    log_axis,
    named,
    numbers,
    series,
    setting,
)

_RULES = {  # the columns of an error and of its tolerance: absolute, and by row
    "output": [("max_abs_error", "tolerance"), ("row_error", "row_tolerance")],
    "gradient": [("grad_error", "grad_tolerance"), ("grad_row_error", "grad_row_tolerance")],
}
_COUNTS: dict[str, tuple[str, dict[str, Any]]] = {
    "metered": ("bytes_metered", {"marker": "o", "linestyle": "none", "markerfacecolor": "none"}),
    "traced": ("bytes_metered", {"marker": "s", "linestyle": "none", "markerfacecolor": "none"}),
    "wire": ("bytes_wire", {"marker": "+", "linestyle": "none"}),
}


def _marks(curve: pd.DataFrame) -> dict[str, object]:
    return (
        {"marker": "x", "linestyle": "none", "markersize": 6, "zorder": 3} if curve.control.iloc[0] else {"marker": "o"}
    )


def _excess(table: pd.DataFrame, *rules: tuple[str, str]) -> pd.Series:
    """The error over its tolerance, by the strictest rule that the row was judged by. Where none is allowed, itself."""
    ratios = [table[error] / table[limit].where(table[limit] > 0, 1) for error, limit in rules]
    return pd.concat(ratios, axis=1).max(axis=1)


def error(table: pd.DataFrame, title: str = "Error against the unsharded float64 reference") -> Figure:
    """Outputs and gradients, as a multiple of the tolerance. What lies above 1 is caught."""
    table = table.assign(**{what: _excess(table, *rules) for what, rules in _RULES.items()})
    panels = [(rows.dropna(subset=what), what) for rows in facets(table) for what in _RULES]
    panels = [(rows, what) for rows, what in panels if len(rows)]
    figure, all_axes = canvas(title, len(panels))
    for axes, (rows, what) in zip(all_axes, panels):
        (_, absolute), (_, by_row) = _RULES[what]
        is_exact = (rows[absolute] == 0).all()
        limit = pd.Series([0.0 if is_exact else 1.0])
        label = "largest absolute error" if is_exact else "worst error over its tolerance"
        place = log_axis(axes, [rows[what], limit], label)
        for label, curve, style in series(rows, "seq_len", table):
            axes.plot(numbers(curve.seq_len), place(curve[what]), **{**style, **_marks(curve)}, **named(label))
        axes.axhline(place(limit)[0], **TOLERANCE)
        length_axis(axes, rows.seq_len)
        allowed = rows[by_row][~rows.control].dropna()
        note = f"\ntolerance: {_span(allowed)} of a row's size" if len(allowed) else ""
        axes.set_title(setting(rows, what=what) + note, loc="left", fontsize=9.5)
    legend(figure, [("tolerance", TOLERANCE)])
    return figure


def _span(values: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{value:.1g}" for value in (values.min(), values.max())))


def volume(table: pd.DataFrame, x: str = "seq_len", title: str = "Bytes sent in a forward pass") -> Figure:
    """Against "seq_len" or "world_size": the prediction as a line, and each count as a marker."""
    table = table[~table.control & table.status.isin(["ok", "wrong"])]
    panels, used = facets(table, x), {}
    figure, all_axes = canvas(title, len(panels), (5.4, 4.0))
    for axes, rows in zip(all_axes, panels):
        counts = [rows.bytes_predicted, rows.bytes_metered, rows.bytes_wire]
        place = log_axis(axes, counts, "bytes, summed over ranks", 4, bytes_text)
        for label, curve, style in series(rows, x, table):
            axes.plot(numbers(curve[x]), place(curve.bytes_predicted), **style, **named(label))
            for name, (column, shape) in _COUNTS.items():
                found = curve[(curve.source == "traced") == (name == "traced")].dropna(subset=column)
                if len(found):
                    used[name] = shape
                    size = style["markersize"] + 2
                    axes.plot(numbers(found[x]), place(found[column]), color=style["color"], markersize=size, **shape)
        length_axis(axes, rows[x], x)
        axes.set_title(setting(rows, x), loc="left", fontsize=9.5)
    legend(figure, [("predicted", {}), *used.items()])
    return figure


def time(table: pd.DataFrame, title: str = "Time of a forward pass") -> Figure:
    table = table.dropna(subset="time_ms")
    panels = facets(table)
    figure, all_axes = canvas(title, len(panels), (5.4, 4.0))
    for axes, rows in zip(all_axes, panels):
        place = log_axis(axes, [rows.time_ms], "median of the slowest rank (ms)", 2, lambda ms: f"{ms:g}")
        for label, curve, style in series(rows, "seq_len", table):
            style |= {"marker": "o", "markersize": 4, "linewidth": 1.4}
            axes.plot(numbers(curve.seq_len), place(curve.time_ms), **style, **named(label))
        length_axis(axes, rows.seq_len)
        axes.set_title(setting(rows), loc="left", fontsize=9.5)
    legend(figure)
    return figure


def sawtooth(table: pd.DataFrame, baseline: str = "all-reduce") -> Figure:
    """Bytes as a multiple of the baseline's. Where P divides S, a reduce-scatter and an all-gather cost the same."""
    table = table[~table.control & (table.bytes_metered.fillna(0) > 0)]
    panels = [rows for rows in facets(table) if (rows.method == baseline).any()]
    teeth: dict[str, Any] = {"color": GREY, "linewidth": 0.9}
    figure, all_axes = canvas(f"What padding adds to the bytes of the {baseline}", len(panels), (5.4, 4.0))
    for axes, rows in zip(all_axes, panels):
        base = rows[rows.method == baseline].groupby("seq_len").bytes_metered.first()
        lengths = sorted({*range(int(rows.seq_len.min()), min(int(rows.seq_len.max()), 4096)), *map(int, rows.seq_len)})
        axes.plot(lengths, [Padding(n, int(rows.world_size.iloc[0])).padded_len / n for n in lengths], **teeth)
        for label, curve, style in series(rows, "seq_len", table):
            ratios = numbers(curve.bytes_metered / curve.seq_len.map(base))
            shape = {**style, **_COUNTS["metered"][1], "markersize": 2 * style["markersize"] - 5}
            axes.plot(numbers(curve.seq_len), ratios, **shape, **named(label))
        length_axis(axes, rows.seq_len)
        axes.set_ylabel(f"metered bytes over the {baseline}'s")
        axes.set_title(setting(rows), loc="left", fontsize=9.5)
    legend(figure, [("padded length / S (predicted)", teeth)])
    return figure


def quality(table: pd.DataFrame) -> Figure:
    """A language model's top-1 agreement with its unsharded self, and its loss."""
    table = table.dropna(subset="loss")
    panels = [(rows, column) for rows in facets(table) for column in ("top1_agreement", "loss")]
    figure, all_axes = canvas("The sharded model beside the unsharded one", len(panels))
    unsharded: dict[str, Any] = {"color": GREY, "linewidth": 9, "alpha": 0.25, "marker": "_", "markersize": 14}
    for axes, (rows, column) in zip(all_axes, panels):
        if column == "loss":
            plain = rows.groupby("seq_len").loss_unsharded.first()
            axes.plot(numbers(plain.index.to_series()), numbers(plain), **unsharded)
            axes.set_ylabel("next-token loss (nats)")
        else:
            axes.set(ylabel="top-1 agreement", ylim=(0, 1.06))
            axes.yaxis.set(major_formatter=PercentFormatter(1), major_locator=MaxNLocator(6))
        for label, curve, style in series(rows, "seq_len", table):
            axes.plot(numbers(curve.seq_len), numbers(curve[column]), **{**style, **_marks(curve)}, **named(label))
        length_axis(axes, rows.seq_len)
        axes.set_title(setting(rows), loc="left", fontsize=9.5)
    legend(figure, [("unsharded", unsharded)])
    return figure
