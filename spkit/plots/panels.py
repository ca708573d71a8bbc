"""Curves on panels: how each is drawn, the same in every panel of a figure, and what the legend calls it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from spkit.plots import facets
from spkit.plots.scales import Place, linear_axis, log_axis, numbers, x_axis
from spkit.plots.style import colours, entitle, legend, literal

Style = dict[str, Any]  # of a line

_DASHES = ("-", (0, (4, 2)), (0, (4, 1, 1, 1)), (0, (2, 1)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))  # dots: a limit
_SHAPES = ("o", "^", "v", "D", "<", ">")  # in their place, where points are not joined
_WRONG: Style = {"marker": "X", "linestyle": "none", "color": "black", "markerfacecolor": "red", "zorder": 5}
_NOT_RUN: Style = {"marker": "o", "linestyle": "none", "markerfacecolor": "white"}
_HIDDEN = 0.004  # of a panel's height. Curves that stay nearer than this look like one.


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

    def rows_in(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Those that have a value of it."""
        return rows[(rows[self.columns].notna() & (rows[self.columns] != "")).any(axis=1)]

    def heights(self, rows: pd.DataFrame) -> pd.Series:
        """The line's, or failing that the first mark's."""
        return rows[self.columns].astype(float).bfill(axis=1).iloc[:, 0]


class Panel(NamedTuple):
    rows: pd.DataFrame  # they set the x axis, whether or not they have a value
    quantity: Quantity
    title: str


class _Curve(NamedTuple):
    rows: pd.DataFrame  # in order of x
    name: str  # which has a colour
    variant: str  # which has dashes, where one name has several curves

    @property
    def is_control(self) -> bool:
        return bool(self.rows.control.iloc[0])


class Drawing:
    """One figure's curves. The legend has an entry for each name, and then one for each kind of dash and marker."""

    def __init__(self, panels: Sequence[Panel], table: pd.DataFrame, x: str, colour_by: str, joined: bool) -> None:
        self._panels, self._x, self._joined = panels, x, joined
        self._keys: dict[str, Style] = {}
        self._entries: dict[str, Style] = {}  # by name
        self._under: dict[str, set[str | None]] = {}  # by name, whose curve stood for it in each panel

        name_of = facets.short_name if colour_by == "method" else lambda row: facets.value_text(colour_by, row)
        names = pd.Series(map(name_of, table.to_dict("records")), table.index, dtype=object)
        order = None
        if colour_by == "method":
            short = dict(zip(table.method, names))
            order = [short.get(method, method) for method in table.attrs.get("methods", [])]
        self._colours = colours(names, order)

        shown = [panel.quantity.rows_in(panel.rows) for panel in panels]
        apart = [name for rows in shown for name in facets.varying(rows, ["method", *facets.axes_of(table)])]
        apart = [n for n in dict.fromkeys([*apart, *facets.varying(table, ["chip", "run"])]) if n not in (x, colour_by)]
        dashed = [name for name in apart if (table[name].groupby(names).nunique(dropna=False) > 1).any()]
        self._curves = [list(self._curves_of(rows, names, [colour_by, *apart], dashed)) for rows in shown]

        every = [curve for curves in self._curves for curve in curves]
        self._notes = {  # what a name keeps to, where others differ
            curve.name: [facets.value_text(name, curve.rows.iloc[0]) for name in apart if name not in dashed]
            for curve in every
        }
        self._real_names = list(dict.fromkeys(curve.name for curve in every if not curve.is_control))
        self._variants = list(dict.fromkeys(curve.variant for curve in every))
        self._have_run = {
            text for curve in every if not facets.not_run(curve.rows).all() for text in (curve.name, curve.variant)
        }

    def _curves_of(self, rows: pd.DataFrame, names: pd.Series, keys: list[str], dashed: list[str]) -> Iterator[_Curve]:
        for group in facets.groups(rows, keys):
            if pd.api.types.is_numeric_dtype(group[self._x]):
                group = group.sort_values(self._x, kind="stable")
            variant = ", ".join(facets.value_text(name, group.iloc[0]) for name in dashed)
            yield _Curve(group, names[group.index[0]], variant)

    def draw(self, all_axes: Sequence[Axes], xscale: str | None = None) -> None:
        places = []
        for axes, (rows, quantity, title), curves in zip(all_axes, self._panels, self._curves):
            # Panels that will be compared share an axis.
            place_y = _y_axis(axes, [other.rows for other in self._panels if other.quantity is quantity], quantity)
            place_x = x_axis(axes, rows[self._x], xscale)
            for curve in curves:
                twins = [other.name for other in curves if other is curve or self._is_same(curve, other, quantity)]
                self._under.setdefault(curve.name, set()).add(None if twins[0] == curve.name else twins[0])
                if twins[0] == curve.name:
                    self._draw(axes, curve, " = ".join(twins), quantity, place_x, place_y)
            if guide := quantity.guide:
                values = guide.values(rows)
                if len(values) == 1:
                    axes.axhline(place_y(values)[0], **guide.style)
                else:
                    axes.plot(place_x(values.index.to_series()), place_y(values), **guide.style)
                self._keys[guide.label] = guide.style
            entitle(axes, f"{title}\n{quantity.note(rows)}")
            places.append(place_y)

        for axes, panel, curves, place_y in zip(all_axes, self._panels, self._curves, places):
            own_entries = [curve for curve in curves if not self._joined_to(curve.name)]
            entitle(axes, " · ".join(self._hidden(axes, own_entries, panel.quantity, place_y)))
        legend(all_axes, self._legend())

    def _is_same(self, a: _Curve, b: _Curve, quantity: Quantity) -> bool:
        """For predictions, which are equal for a reason. Of their marks, the first is what they predict."""
        is_alike = (a.variant, self._notes[a.name], len(a.rows)) == (b.variant, self._notes[b.name], len(b.rows))
        if not (quantity.marks and is_alike and a.rows[quantity.column].notna().any()):
            return False
        columns = [self._x, "status", *quantity.columns[:2]]
        return a.rows[columns].reset_index(drop=True).equals(b.rows[columns].reset_index(drop=True))

    def _joined_to(self, name: str) -> str | None:
        """The name whose curve stands for this one's in every panel, so that the two share an entry."""
        return next(iter(self._under[name])) if len(self._under[name]) == 1 else None

    def _style(self, curve: _Curve, quantity: Quantity) -> Style:
        """Later names are thinner, so that nearly equal curves all stay in sight."""
        if curve.is_control:
            return {"color": self._colours[curve.name], "marker": "x", "linestyle": "none", "zorder": 3}
        weight = min(len(self._real_names) - 1 - self._real_names.index(curve.name), 3)
        style = {
            "color": self._colours[curve.name],
            "linewidth": mpl.rcParams["lines.linewidth"] * (1 + 0.3 * weight),
            "markersize": mpl.rcParams["lines.markersize"] * (0.75 + 0.2 * weight),
        }
        style |= self._of_variant(curve.variant)
        if not quantity.marks:
            style.setdefault("marker", "o")
        elif style.get("marker") == "o":  # a count's circle goes around it
            style["marker"] = "."
        return style

    def _of_variant(self, variant: str) -> Style:
        index = self._variants.index(variant) % len(_DASHES)
        return {"linestyle": _DASHES[index]} if self._joined else {"linestyle": "none", "marker": _SHAPES[index]}

    def _draw(self, axes: Axes, curve: _Curve, label: str, quantity: Quantity, place_x: Place, place_y: Place) -> None:
        def plot(rows: pd.DataFrame, heights: pd.Series, style: Style) -> None:
            order = np.argsort(place_x(rows[self._x]), kind="stable")
            axes.plot(place_x(rows[self._x])[order], place_y(heights)[order], **style)

        rows, style = curve.rows, self._style(curve, quantity)
        on_line = rows.dropna(subset=quantity.column)
        notes = [*self._notes_of(curve), *filter(None, [curve.variant])]
        plot(on_line, on_line[quantity.column], style | {"label": literal(_with_notes(label, notes))})
        entry = style | {"linestyle": "none" if style["linestyle"] == "none" else "-"}
        if quantity.line and len(on_line):
            if not self._joined:
                self._keys[quantity.line] = {"marker": ".", "linestyle": "none"}
            elif len(self._variants) > 1:  # a solid line stands for the first of those
                self._keys[f"lines: {quantity.line}"] = {"linestyle": "none"}
            else:
                self._keys[quantity.line] = {}

        if not quantity.marks and len(not_run := on_line[facets.not_run(on_line)]):
            plot(not_run, not_run[quantity.column], style | _NOT_RUN | {"marker": style["marker"]})
            if self._have_run:
                self._keys["predicted, not measured"] = _NOT_RUN
            if curve.name not in self._have_run:
                entry["markerfacecolor"] = _NOT_RUN["markerfacecolor"]
        for mark in quantity.marks:
            if len(marked := rows.dropna(subset=mark.column)):
                self._keys[mark.label] = {"marker": mark.marker, "linestyle": "none", "markerfacecolor": "none"}
                shape = {"color": style["color"], "markersize": 1.4 * style.get("markersize", 5)}
                plot(marked, marked[mark.column], shape | self._keys[mark.label])
                if on_line.empty and "marker" not in entry:  # it has no line, and is its first marker
                    entry = shape | self._keys[mark.label]
        if len(wrong := rows[(rows.status == "wrong") & ~rows.control]):
            counted = wrong[[*quantity.columns[1:], quantity.column]].astype(float).bfill(axis=1).iloc[:, 0]
            plot(wrong, counted, _WRONG)
            self._keys["wrong"] = _WRONG
        self._entries.setdefault(curve.name, entry)

    def _notes_of(self, curve: _Curve) -> list[str]:
        return ["control"] * curve.is_control + self._notes[curve.name]

    def _hidden(self, axes: Axes, curves: list[_Curve], quantity: Quantity, place_y: Place) -> Iterator[str]:
        """Each set of curves that lie on one another, as "a = b", or "a ≈ b" where they differ too little to see."""
        scale = axes.yaxis.get_transform().transform
        least_gap = _HIDDEN * abs(np.diff(scale(np.array(axes.get_ylim())))[0])
        heights = [dict(zip(curve.rows[self._x], scale(place_y(quantity.heights(curve.rows))))) for curve in curves]

        def gap(a: int, b: int) -> float:
            """The widest, where one of the two has no point that the other lacks."""
            few, many = sorted((heights[a], heights[b]), key=len)
            if curves[a].is_control != curves[b].is_control or not few.keys() <= many.keys():
                return np.inf
            return max(abs(height - many[at]) for at, height in few.items())

        sets: list[list[int]] = []
        for index in range(len(curves)):
            if found := next((others for others in sets if gap(others[0], index) <= least_gap), None):
                found.append(index)
            else:
                sets.append([index])
        for indices in (indices for indices in sets if len(indices) > 1):
            sign = " ≈ " if any(gap(indices[0], index) for index in indices) else " = "
            is_partial = len({len(heights[index]) for index in indices}) > 1
            text = _together([curves[index] for index in indices], sign)
            yield f"{text} where both have points" if is_partial else text

    def _legend(self) -> dict[str, Style]:
        def said(text: str, notes: list[str]) -> list[str]:
            return [*notes, "predicted"] if self._have_run and text not in self._have_run else notes

        firsts = {curve.name: curve for curves in self._curves for curve in curves}
        entries = {}
        for name, style in self._entries.items():
            names = [name, *(other for other in self._under if self._joined_to(other) == name)]
            entries[_with_notes(" = ".join(names), said(name, self._notes_of(firsts[name])))] = style
        if len(self._variants) > 1:
            entries |= {_with_notes(each, said(each, [])): self._of_variant(each) for each in self._variants}
        return entries | self._keys


def _with_notes(text: str, notes: Sequence[str]) -> str:
    notes = [note for note in notes if note != text]
    return f"{text} ({', '.join(notes)})" if notes else text


def _together(curves: list[_Curve], sign: str) -> str:
    """As briefly as their names and variants allow."""
    names, variants = (list(dict.fromkeys(texts)) for texts in zip(*((curve.name, curve.variant) for curve in curves)))
    if len(names) == 1:
        return f"{names[0]} is one curve at {'; '.join(variants)}"
    if len(variants) == 1:
        return _with_notes(sign.join(names), list(filter(None, variants)))
    return sign.join(_with_notes(curve.name, [curve.variant]) for curve in curves)


def _y_axis(axes: Axes, sharing: list[pd.DataFrame], quantity: Quantity) -> Place:
    columns = [rows[column] for rows in sharing for column in quantity.columns]
    if quantity.guide:
        columns += [quantity.guide.values(rows) for rows in sharing]
    values = np.concatenate([numbers(column) for column in columns])
    positive = values[values > 0]
    is_wide = not (values < 0).any() and len(positive) and positive.max() >= 100 * positive.min()
    axes.set_ylabel(literal(quantity.label if quantity.marks else facets.labelled(quantity.column, quantity.label)))
    if quantity.scale == "log" or (quantity.scale is None and is_wide):
        return log_axis(axes, columns, quantity.text, quantity.base)
    return linear_axis(axes, columns, quantity.text)
