"""Error, bytes and time against length or ranks, with the keywords of `lines`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from spkit.layout.padding import Padding
from spkit.plots.drawing import lines
from spkit.plots.facets import complete, groups, panel_keys, setting
from spkit.plots.panels import Guide, Marks, Quantity
from spkit.plots.style import GREY, TOLERANCE, canvas, colours, entitle, legend, styled
from spkit.text.display import bytes_text

_RULES = {  # the columns of an error and of its tolerance: absolute, and by row
    "output": [("max_abs_error", "tolerance"), ("row_error", "row_tolerance")],
    "gradient": [("grad_error", "grad_tolerance"), ("grad_row_error", "grad_row_tolerance")],
}
_COUNTS = [
    Marks("bytes_metered", "metered", "o"),
    Marks("bytes_traced", "traced", "s"),
    Marks("bytes_wire", "wire", "+"),
]
_MOST_TEETH = 4096


def tolerance_at(value: float) -> Guide:
    return Guide("tolerance", lambda rows: pd.Series([value]), TOLERANCE)


def error(
    table: pd.DataFrame,
    title: str = "Error against the unsharded float64 reference",
    x: str = "seq_len",
    **options: Any,
) -> Figure:
    """Outputs and gradients, as a multiple of the tolerance by the stricter rule. What lies above 1 is caught."""
    if options.get("per_token") or options.get("baseline"):
        raise ValueError("An error is drawn over its tolerance. To divide it otherwise, use plots.lines.")
    table, quantities = with_excess(complete(table)), []
    for what, rules in _RULES.items():
        note = partial(_tolerances, rules[1][1])
        label = "worst error over its tolerance"
        quantities.append(Quantity(f"{what} excess", label, what, "log", guide=tolerance_at(1), note=note))
    table["exact error"] = table.max_abs_error.where(table.tolerance == 0)
    quantities.append(Quantity("exact error", "largest absolute error", "output", "log", guide=tolerance_at(0)))
    return lines(table, x, quantities, title=title, **options)


def with_excess(table: pd.DataFrame) -> pd.DataFrame:
    """With "output excess" and "gradient excess": the error over its tolerance, by the stricter rule."""
    excess = {}
    for what, rules in _RULES.items():
        ratios = [table[found] / table[limit].where(table[limit] > 0) for found, limit in rules]
        excess[f"{what} excess"] = pd.concat(ratios, axis=1).max(axis=1).mask(table.tolerance == 0)
    return table.assign(**excess)


def _tolerances(column: str, rows: pd.DataFrame) -> str:
    allowed = rows[column][~rows.control].dropna()
    span = " to ".join(dict.fromkeys(f"{value:.1g}" for value in (allowed.min(), allowed.max())))
    return f"tolerance: {span} of a row's size" if len(allowed) else ""


def volume(
    table: pd.DataFrame,
    x: str = "seq_len",
    title: str = "Bytes sent in a forward pass",
    *,
    beside: Sequence[str | Quantity] = (),
    wire: bool = True,
    **options: Any,
) -> Figure:
    """The prediction as a line, and each count as a marker. `beside` are more columns, for a panel each."""
    table = complete(table)
    table = with_traced_apart(table[~table.control & table.status.isin(["ok", "wrong"])])
    return lines(table, x, [bytes_sent("bytes of all ranks", wire), *beside], title=title, **options)


def with_traced_apart(table: pd.DataFrame) -> pd.DataFrame:
    is_traced = table.source == "traced"
    return table.assign(
        bytes_traced=table.bytes_metered.where(is_traced), bytes_metered=table.bytes_metered.mask(is_traced)
    )


def bytes_sent(label: str, wire: bool) -> Quantity:
    marks = _COUNTS if wire else _COUNTS[:2]
    return Quantity("bytes_predicted", label, "", "log", bytes_text, 2, marks, line="predicted")


def time(table: pd.DataFrame, title: str = "Time of a forward pass", x: str = "seq_len", **options: Any) -> Figure:
    taken = Quantity("time_ms", "the slowest rank's ms", scale="log", text="{:g}".format, base=2)
    return lines(table, x, taken, title=title, **options)


def sawtooth(table: pd.DataFrame, baseline: str = "all-reduce", **options: Any) -> Figure:
    """Bytes as a multiple of the baseline's. Where P divides S, a reduce-scatter and an all-gather cost the same."""

    def teeth(rows: pd.DataFrame) -> pd.Series:
        lengths = sorted({*range(rows.seq_len.min(), min(rows.seq_len.max(), _MOST_TEETH)), *map(int, rows.seq_len)})
        return pd.Series([Padding(n, int(rows.world_size.iloc[0])).padded_len / n for n in lengths], lengths)

    table = table[~table.control & (table.bytes_metered.fillna(0) > 0)]
    guide = Guide("padded length / S (predicted)", teeth, {"color": GREY, "linewidth": 0.9, "zorder": 1})
    sent = Quantity("bytes_predicted", "bytes", marks=_COUNTS[:1], guide=guide)
    options.setdefault("title", f"What padding adds to the bytes of the {baseline}")
    options.setdefault("joined", False)
    table = table if (table.method == baseline).any() else table[:0]
    return lines(table, "seq_len", sent, baseline=baseline, **options)


@styled
def tradeoff(table: pd.DataFrame, **page: Any) -> Figure:
    """Each layout's imbalance against its bytes, with a point for each pack."""
    table = complete(table)
    keys = panel_keys(table, "pack", "order")
    parts, by_method = groups(table, keys), colours(table.method, table.attrs.get("methods", []))
    figure, panels = canvas("Imbalance against bytes (predicted)", len(parts), (6.5, 4.4), table=table, **page)
    styles: dict[str, Any] = {
        name: {"color": colour, "marker": "o", "linestyle": "none"} for name, colour in by_method.items()
    }
    for axes, rows in zip(panels, parts):
        for name, packs in rows.groupby("method", sort=False):
            x, y = packs.gather_share, packs.work_imbalance
            axes.plot(x, y, **styles[name], markersize=4, alpha=0.55)
            axes.plot(x.mean(), y.mean(), **styles[name], markersize=13, markerfacecolor="none", markeredgewidth=2)
        axes.set(xlabel="K/V bytes sent, over a full all-gather", ylabel="the busiest rank's work over an even share")
        entitle(axes, setting(rows.assign(order=pd.NA), table.assign(order=pd.NA), "pack", "", keys))
        axes.grid()
    legend(panels, styles)
    return figure


def quality(table: pd.DataFrame, **options: Any) -> Figure:
    """A language model's top-1 agreement with its unsharded self, and its loss."""
    style = {"color": GREY, "linewidth": 9, "alpha": 0.25}
    unsharded = Guide("unsharded", lambda rows: rows.groupby("seq_len").loss_unsharded.first(), style)
    quantities = [
        Quantity("top1_agreement", "top-1 agreement", scale="linear", text="{:.0%}".format),
        Quantity("loss", "next-token loss (nats)", scale="linear", guide=unsharded),
    ]
    options.setdefault("title", "The sharded model beside the unsharded one")
    return lines(table, "seq_len", quantities, **options)
