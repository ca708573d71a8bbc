"""Any column against any other, with a curve for each method and a panel for each setting."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spkit.errors import one_of, suggestion
from spkit.plots import facets
from spkit.plots.panels import Drawing, Panel, Quantity
from spkit.plots.scales import numbers
from spkit.plots.style import Size, canvas, styled

_SCALES = ("linear", "log")


@styled
def lines(
    table: pd.DataFrame,
    x: str,
    y: str | Quantity | Sequence[str | Quantity],
    *,
    title: str = "",
    ax: Axes | Iterable[Axes] | None = None,
    size: Size | None = None,
    colour_by: str = "method",
    split_by: str | Sequence[str] | None = None,
    xscale: str | None = None,
    yscale: str | None = None,
    per_token: bool = False,
    baseline: str | None = None,
    joined: bool = True,
) -> Figure:
    """Draw the column `y` against `x`. Controls are crosses, and points that were wrong are marked.

    Args:
        y: One column, or several for a panel each.
        ax: Axes of your own to draw on, as many as there are panels.
        size: Of the whole figure, in inches.
        colour_by: The column whose values get a colour each.
        split_by: The columns whose values get a panel each. By default, every axis that is left.
        xscale, yscale: "linear" or "log".
        per_token: Divide by the batch's tokens.
        baseline: Divide by this method's value at the same point.
        joined: False for markers alone, where a line would claim the values between them.
    """
    table = facets.complete(table)
    given = [y] if isinstance(y, str | Quantity) else y
    quantities = [each if isinstance(each, Quantity) else Quantity(each, each) for each in given]
    split_by = [split_by] if isinstance(split_by, str) else split_by
    for name in (x, colour_by, *(split_by or ()), *(quantity.column for quantity in quantities)):
        if name not in table:
            raise ValueError(f"The table has no column {name!r}.{suggestion(name, list(table))}")
    for quantity in quantities:
        if not pd.api.types.is_numeric_dtype(table[quantity.column]) and (table[quantity.column] != "").any():
            raise ValueError(f"y must be a column of numbers, and {quantity.column} holds text.")
    xscale = xscale and one_of("xscale", xscale, _SCALES)
    keys = facets.panel_keys(table, x, colour_by) if split_by is None else split_by
    if per_token or baseline:
        for index, quantity in enumerate(quantities):
            table, quantities[index] = divided(table, quantity, per_token, baseline, [x, colour_by, *keys])
    if yscale:
        quantities = [replace(quantity, scale=one_of("yscale", yscale, _SCALES)) for quantity in quantities]

    panels = [
        Panel(rows, quantity, facets.setting(rows, table, x, quantity.what, keys))
        for group in facets.groups(table, keys)
        for quantity in quantities
        if len(rows := quantity.rows_in(group))
    ]
    figure, all_axes = canvas(title, len(panels), (5.4, 3.8), table=table, ax=ax, size=size)
    Drawing(panels, table, x, colour_by, joined).draw(all_axes, xscale)
    return figure


def divided(
    table: pd.DataFrame, quantity: Quantity, per_token: bool, baseline: str | None, shown: list[str]
) -> tuple[pd.DataFrame, Quantity]:
    if per_token and baseline:
        raise ValueError("Pass per_token or baseline, not both: a ratio is the same for each token.")
    if per_token:
        divisor = numbers(table.seq_len * table.batch)
        quantity = replace(quantity, label=f"{quantity.label}, per token")
    else:
        one_of("baseline", baseline, list(table.method.unique()) or [str(baseline)])
        base = quantity.rows_in(table[table.method == baseline])
        # The baseline's own settings, such as the order that it is fixed to, do not keep other methods from it.
        keys = [*facets.panel_keys(table), *shown, *facets.varying(table, ["run"]), *facets.varying(base, ["chip"])]
        keys = [key for key in dict.fromkeys(keys) if key not in ("method", "family")]
        values = base[keys].assign(divisor=quantity.heights(base))
        divisor = numbers(table[keys].merge(values.drop_duplicates(keys), "left", on=keys).divisor)
        quantity = replace(quantity, label=f"{quantity.label} ÷ {baseline}", scale="linear", text=None)
    divisor = np.where(divisor > 0, divisor, np.nan)
    return table.assign(**{column: numbers(table[column]) / divisor for column in quantity.columns}), quantity
