"""Any column against any other, with a curve for each method and a panel for each setting."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spkit.errors import one_of, suggestion
from spkit.plots import facets
from spkit.plots.scales import Place, linear_axis, log_axis, numbers, x_axis
from spkit.plots.style import Size, canvas, colours, legend, literal, styled

_DASHES = ("-", (0, (4, 2)), "-.", ":")
_WRONG: dict[str, Any] = {"marker": "X", "linestyle": "none", "color": "black", "markerfacecolor": "red", "zorder": 5}
_SCALES = ("linear", "log")


class Marks(NamedTuple):
    """A column that is drawn as markers, beside a quantity's line."""

    column: str
    label: str
    marker: str


class Guide(NamedTuple):
    """A line that belongs to the panel and not to a method, such as a tolerance."""

    label: str
    values: Callable[[pd.DataFrame], pd.Series]  # from the panel's rows, by x
    style: dict[str, Any]


@dataclass(frozen=True)
class Quantity:
    """What a panel shows. A column's name stands for the plainest."""

    column: str
    label: str
    what: str = ""  # heads the panel's title
    scale: str | None = None  # by default log, where the values span a wide range
    text: Callable[[float], str] | None = None  # of a tick
    base: int = 10
    marks: Sequence[Marks] = ()  # where there are some, the line has none of its own
    line: str = ""  # and this is its name in the legend
    guide: Guide | None = None
    note: Callable[[pd.DataFrame], str] = lambda rows: ""  # ends the panel's title

    @property
    def columns(self) -> list[str]:
        return [self.column, *(mark.column for mark in self.marks)]


@dataclass
class _Curve:
    rows: pd.DataFrame
    names: list[str]  # several, where curves coincide
    notes: list[str]
    style: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        notes = [note for note in self.notes if [note] != self.names]
        return " = ".join(self.names) + (f" ({', '.join(notes)})" if notes else "")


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
            table, quantities[index] = _divided(table, quantity, per_token, baseline, [x, colour_by, *keys])
    if yscale:
        quantities = [replace(quantity, scale=one_of("yscale", yscale, _SCALES)) for quantity in quantities]

    every = ((_having(rows, quantity), quantity) for rows in facets.groups(table, keys) for quantity in quantities)
    parts = [(rows, quantity) for rows, quantity in every if len(rows)]
    figure, panels = canvas(title, len(parts), (5.4, 3.8), table=table, ax=ax, size=size)

    inches = figure.bbox.width / figure.dpi / max(min(len(panels), 2), 1) - 0.7
    characters = max(int(inches * 135 / mpl.rcParams["font.size"]), 16)  # that fit across a panel
    curve_entries: dict[str, Any] = {}
    key_entries: dict[str, Any] = {}
    for axes, (rows, quantity) in zip(panels, parts):
        # Panels that will be compared share an axis.
        place_y = _y_axis(axes, [other for other, theirs in parts if theirs is quantity], quantity)
        place_x = x_axis(axes, rows[x], xscale, most_ticks=characters // 6)
        for curve in _curves(rows, table, x, quantity, colour_by):
            if not joined:
                curve.style |= {"linestyle": "none", "marker": curve.style.get("marker", ".")}
            key_entries |= _draw(axes, curve, x, quantity, place_x, place_y)
            curve_entries[curve.label] = curve.style
        if guide := quantity.guide:
            values = guide.values(rows)
            if len(values) == 1:
                axes.axhline(place_y(values)[0], **guide.style)
            else:
                axes.plot(place_x(values.index.to_series()), place_y(values), **guide.style)
            key_entries[guide.label] = guide.style
        _title(axes, f"{facets.setting(rows, table, x, quantity.what, keys)}\n{quantity.note(rows)}", characters)
    legend(panels, curve_entries | key_entries)
    return figure


def _having(rows: pd.DataFrame, quantity: Quantity) -> pd.DataFrame:
    return rows[(rows[quantity.columns].notna() & (rows[quantity.columns] != "")).any(axis=1)]


def _title(axes: Axes, text: str, width: int) -> None:
    whole_phrases = text.replace(" ", "\N{NO-BREAK SPACE}").replace("·\N{NO-BREAK SPACE}", "· ")
    wrapped = [
        part
        for line in whole_phrases.splitlines()
        for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
    ]
    axes.set_title(literal("\n".join(wrapped).replace("\N{NO-BREAK SPACE}", " ")))


def _divided(
    table: pd.DataFrame, quantity: Quantity, per_token: bool, baseline: str | None, shown: list[str]
) -> tuple[pd.DataFrame, Quantity]:
    if per_token and baseline:
        raise ValueError("Pass per_token or baseline, not both: a ratio is the same for each token.")
    if per_token:
        divisor = numbers(table.seq_len * table.batch)
        quantity = replace(quantity, label=f"{quantity.label}, per token")
    else:
        one_of("baseline", baseline, list(table.method.unique()) or [str(baseline)])
        base = _having(table[table.method == baseline], quantity)
        # The baseline's own settings, such as the order that it is fixed to, do not keep other methods from it.
        keys = [*facets.panel_keys(table), *shown, *facets.varying(table, ["run"]), *facets.varying(base, ["chip"])]
        keys = [key for key in dict.fromkeys(keys) if key not in ("method", "family")]
        values = base[keys].assign(divisor=base[quantity.columns].astype(float).bfill(axis=1).iloc[:, 0])
        divisor = numbers(table[keys].merge(values.drop_duplicates(keys), "left", on=keys).divisor)
        quantity = replace(quantity, label=f"{quantity.label} ÷ {baseline}", scale="linear", text=None)
    divisor = np.where(divisor > 0, divisor, np.nan)
    return table.assign(**{column: numbers(table[column]) / divisor for column in quantity.columns}), quantity


def _y_axis(axes: Axes, sharing: list[pd.DataFrame], quantity: Quantity) -> Place:
    columns = [rows[column] for rows in sharing for column in quantity.columns]
    if quantity.guide:
        columns += [quantity.guide.values(rows) for rows in sharing]
    values = np.concatenate([numbers(column) for column in columns])
    positive = values[values > 0]
    is_wide = not (values < 0).any() and len(positive) and positive.max() >= 100 * positive.min()
    axes.set_ylabel(literal(quantity.label))
    if quantity.scale == "log" or (quantity.scale is None and is_wide):
        return log_axis(axes, columns, quantity.text, quantity.base)
    return linear_axis(axes, columns, quantity.text)


def _curves(rows: pd.DataFrame, table: pd.DataFrame, x: str, quantity: Quantity, colour_by: str) -> Iterator[_Curve]:
    """Later curves are thinner, so that nearly equal ones all stay in sight."""
    others = [name for name in ("method", *facets.axes_of(table)) if name not in (x, colour_by)]
    variants = facets.varying(rows, others) + [
        n for n in facets.varying(table, ["chip", "run"]) if n not in (x, colour_by)
    ]
    if colour_by == "method":
        order = [*table.attrs.get("methods", []), *table.method]
        names = dict(zip(table.method, map(facets.short_name, table.to_dict("records"))))
        by_name = colours(names.values(), [names.get(method, method) for method in dict.fromkeys(order)])
    else:
        by_name = colours(facets.value_text(colour_by, row) for row in table.to_dict("records"))

    curves: list[_Curve] = []
    seen: list[str] = []
    for group in facets.groups(rows, [colour_by, *variants]):
        first = group.iloc[0]
        name = facets.short_name(first) if colour_by == "method" else facets.value_text(colour_by, first)
        notes = [*(["control"] if first.control else []), *(facets.value_text(variant, first) for variant in variants)]
        style = {"color": by_name[name], "linestyle": _DASHES[seen.count(name) % len(_DASHES)]}
        curve = _Curve(group, [name], notes, style)
        seen.append(name)
        if twin := next((other for other in curves if _coincide(other, curve, x, quantity)), None):
            twin.names.append(name)
        else:
            curves.append(curve)

    width, marker = mpl.rcParams["lines.linewidth"], mpl.rcParams["lines.markersize"]
    real = sum(not curve.rows.control.iloc[0] for curve in curves)
    for curve in curves:
        if curve.rows.control.iloc[0]:
            curve.style |= {"marker": "x", "linestyle": "none", "zorder": 3}
        else:
            weight = min(real := real - 1, 3)
            curve.style |= {"linewidth": width * (1 + 0.3 * weight), "markersize": marker * (0.75 + 0.2 * weight)}
            curve.style |= {} if quantity.marks else {"marker": "o"}
        yield curve


def _coincide(a: _Curve, b: _Curve, x: str, quantity: Quantity) -> bool:
    """For predictions, which are equal for a reason. Of their marks, the first is what they predict."""
    if not quantity.marks or a.notes != b.notes or len(a.rows) != len(b.rows) or a.rows[quantity.column].isna().all():
        return False
    columns = [x, "status", *quantity.columns[:2]]
    return a.rows[columns].reset_index(drop=True).equals(b.rows[columns].reset_index(drop=True))


def _draw(axes: Axes, curve: _Curve, x: str, quantity: Quantity, place_x: Place, place_y: Place) -> dict[str, Any]:
    """Returns the legend's entries for the shapes that it used."""
    rows, style = curve.rows.iloc[np.argsort(place_x(curve.rows[x]), kind="stable")], curve.style
    used: dict[str, Any] = {}
    on_line = rows.dropna(subset=quantity.column)
    axes.plot(place_x(on_line[x]), place_y(on_line[quantity.column]), label=literal(curve.label), **style)
    if quantity.line and len(on_line):
        used[quantity.line] = {}
    for mark in quantity.marks:
        if len(marked := rows.dropna(subset=mark.column)):
            used[mark.label] = {"marker": mark.marker, "linestyle": "none", "markerfacecolor": "none"}
            shape = {"color": style["color"], "markersize": 1.4 * style.get("markersize", 5), **used[mark.label]}
            axes.plot(place_x(marked[x]), place_y(marked[mark.column]), **shape)
    if len(wrong := rows[(rows.status == "wrong") & ~rows.control]):
        heights = wrong[[*quantity.columns[1:], quantity.column]].astype(float).bfill(axis=1).iloc[:, 0]
        axes.plot(place_x(wrong[x]), place_y(heights), **_WRONG)
        used["wrong"] = _WRONG
    return used
