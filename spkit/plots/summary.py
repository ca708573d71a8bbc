"""The mission in one figure: error above and bytes below, on one axis of S, as far as a run measured or predicted."""

from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spkit.plots import facets
from spkit.plots.curves import bytes_sent, tolerance_at, with_excess, with_traced_apart
from spkit.plots.drawing import divided
from spkit.plots.panels import Drawing, Panel, Quantity
from spkit.plots.style import ALL_CONTROLS, GREY, Size, canvas, styled

_ONE_COLUMN = 5  # inches. A narrower figure gets smaller type.
_MARGIN = 1.3  # beside the first and last lengths, as a factor


@styled
def overview(
    table: pd.DataFrame,
    *,
    backward: bool = False,
    per_token: bool = False,
    title: str = "Error and bytes against sequence length",
    ax: Iterable[Axes] | None = None,
    size: Size | None = None,
) -> Figure:
    """Methods have colours, and numbers of ranks have dashes. Any other setting that varies gets a pair of panels.

    Args:
        backward: Add the bytes of the backward pass to those of the forward pass.
        per_token: Divide the bytes by the batch's tokens.
        ax: Axes of your own: those for the errors, and then as many for the bytes.
        size: In inches. (3.4, 5) suits one column of a paper, and (7, 5) two.
    """
    table = facets.complete(table)
    table = table[table.status.isin(["ok", "wrong", "failed"])]
    keys = facets.panel_keys(table, "seq_len", "world_size")
    table = _with_bytes(_with_controls_as_one(with_excess(table), keys), backward)
    table["excess"] = table[["output excess", "gradient excess"]].max(axis=1)

    error = Quantity("excess", "worst error\nover its tolerance", scale="log", guide=tolerance_at(1), note=_failures)
    passes = "forward and backward" if backward else "forward"
    sent = bytes_sent(f"bytes of one layer, all ranks,\n{passes}", wire=False)
    if per_token:
        table, sent = divided(table, sent, per_token, None, [])
    settings = facets.groups(table, keys)
    panels = [Panel(rows, error, facets.setting(rows, table, split_by=keys)) for rows in settings]
    panels += [Panel(rows, sent, "") for rows in settings]

    with mpl.rc_context(_for_print(size) if ax is None else {}):
        across = max(len(settings), 1)
        figure, all_axes = canvas(title, len(panels), (4.2, 2.5), table=table, ax=ax, size=size, across=across)
        Drawing(panels, table, "seq_len", "method", joined=True).draw(all_axes)
        for rows, above, below in zip(settings, all_axes, all_axes[across:]):
            _join(rows, above, below)
        for axes in (*all_axes[1:across], *all_axes[across + 1 :]):  # each row shares its axis
            axes.set_ylabel("")
    return figure


def _failures(rows: pd.DataFrame) -> str:
    """A point that hung or crashed has no error to draw."""
    failed = rows[(rows.status == "failed") & ~rows.control].groupby("method", sort=False).seq_len
    return " · ".join(f"{method} failed, first at S = {length:,}" for method, length in failed.min().items())


def _for_print(size: Size | None) -> dict[Any, Any]:
    """Smaller type and lines, wherever the user has left matplotlib's own."""
    scale = 0.7 if size and size[0] < _ONE_COLUMN else 0.9
    smaller: dict[Any, float] = {
        "font.size": 10 * scale,
        "lines.linewidth": 1.2 * scale,
        "lines.markersize": 4.5 * scale,
    }
    return {key: value for key, value in smaller.items() if mpl.rcParams[key] == mpl.rcParamsDefault[key]}


def _with_controls_as_one(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Here it matters only that they are caught. `plots.error` tells them apart."""
    real = table[~table.control]
    as_the_rest = {name: real[name].iloc[0] for name in ("causal", "order") if name not in keys and len(real)}
    changes = {"method": ALL_CONTROLS, **as_the_rest}
    return table.assign(**{name: table[name].mask(table.control, value) for name, value in changes.items()})


def _with_bytes(table: pd.DataFrame, backward: bool) -> pd.DataFrame:
    """A sum is empty where either part is, as in a dry run, which is of the forward pass."""
    predicted, metered = table.bytes_predicted, table.bytes_metered
    if backward:
        predicted, metered = predicted + table.get("bytes_backward_predicted", pd.NA), metered + table.bytes_backward
    return with_traced_apart(
        table.assign(bytes_predicted=predicted.mask(table.control), bytes_metered=metered.mask(table.control))
    )


def _join(rows: pd.DataFrame, above: Axes, below: Axes) -> None:
    """One axis of S for both, shaded where nothing was measured."""
    low, high = rows.seq_len.min() / _MARGIN, rows.seq_len.max() * _MARGIN
    above.set_xlabel("")
    above.tick_params(labelbottom=False)
    measured = rows.seq_len[~facets.not_run(rows) & (rows.status != "failed")]
    start = measured.max() * _MARGIN**0.5 if len(measured) else low
    for axes in (above, below):
        axes.set_xlim(low, high)
        if start < rows.seq_len.max():
            axes.axvspan(start, high, color="#f6f1e4", linewidth=0, zorder=0)
    if start < rows.seq_len.max():
        words = f"not measured\nabove S = {measured.max():,}" if len(measured) else "not measured"
        above.text(0.98, 0.96, words, transform=above.transAxes, ha="right", va="top", color=GREY)
