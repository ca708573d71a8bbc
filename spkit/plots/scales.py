"""Axes that suit these tables: lengths in powers of two, and a log scale with a place for 0 and for infinity."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator

from spkit.lab.study import AXES
from spkit.plots.facets import labelled
from spkit.plots.style import characters_across, literal

Place = Callable[[pd.Series], np.ndarray]  # where a column's values go on an axis

_LABELS = {axis.name: axis.label for axis in AXES}
_MOST_OWN_TICKS = 13  # so many whole numbers each get a tick


def numbers(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float, na_value=np.nan)


class _Spaced(Locator):
    """Of an axis's ticks, as many as have room for their labels when it is drawn. The last one always stays."""

    def __init__(self, axis: Axis) -> None:
        self._axis, self._ticks = axis, axis.get_major_locator()

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self._ticks.nonsingular(v0, v1)

    def __call__(self) -> Sequence[float]:
        axis, is_across = self._axis, self._axis is self._axis.axes.xaxis
        low, high = sorted(axis.get_view_interval())
        ticks = sorted(tick for tick in self._ticks() if low <= tick <= high)
        if len(ticks) < 2:
            return ticks
        longest = max(map(len, axis.get_major_formatter().format_ticks(ticks)))
        points = axis.majorTicks[0].label1.get_fontproperties().get_size_in_points()
        room = (0.65 * longest + 0.6 if is_across else 1.3) * points * axis.figure.dpi / 72
        start, stop, *places = axis.get_transform().transform(np.array([low, high, *ticks], float))
        pixels = (axis.axes.bbox.width if is_across else axis.axes.bbox.height) / (stop - start)

        kept = [len(ticks) - 1]
        for index in reversed(range(len(ticks) - 1)):
            if (places[kept[-1]] - places[index]) * pixels >= room:
                kept.append(index)
        return [ticks[index] for index in reversed(kept)]


def length_text(tokens: float) -> str:
    for unit, size in (("M", 2**20), ("k", 2**10)):
        if tokens and tokens % size == 0:
            return f"{tokens / size:g}{unit}"
    return f"{tokens:.10g}"


def x_axis(axes: Axes, values: pd.Series, scale: str | None = None) -> Place:
    """For the column `values`. By default it is logarithmic where they are sizes that span a wide range."""
    name = str(values.name)
    axes.set_xlabel(literal(labelled(name, _LABELS.get(name, name))))
    axes.grid(True)
    distinct = list(values.drop_duplicates())
    is_number = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
    if not is_number or not np.isfinite(numbers(values)).all():
        labels = ["none" if pd.isna(value) or value == "" else literal(value) for value in distinct]
        is_crowded = len(labels) * (max(map(len, labels)) + 2) > 0.8 * characters_across(axes)
        axes.set_xticks(range(len(distinct)), labels, rotation=90 if is_crowded else 0)
        return lambda column: pd.Index(values.drop_duplicates()).get_indexer(column)

    low, high = min(distinct), max(distinct)
    is_length = name == "seq_len"
    if scale == "log" or (scale is None and low > 0 and (is_length or high >= 8 * low)):
        axes.set_xscale("log", base=2)
        first, last = math.floor(math.log2(low)), math.ceil(math.log2(high) - 0.05)
        axes.set_xticks([2**n for n in range(first, last + 1)])
        axes.xaxis.set_minor_locator(NullLocator())
    if not is_length and len(distinct) <= _MOST_OWN_TICKS and pd.api.types.is_integer_dtype(values):
        axes.set_xticks(sorted(distinct))
    axes.xaxis.set_major_formatter(lambda n, _: length_text(n) if is_length else f"{n:g}")
    axes.xaxis.set_major_locator(_Spaced(axes.xaxis))
    return numbers


def linear_axis(axes: Axes, columns: Iterable[pd.Series], text: Callable[[float], str] | None = None) -> Place:
    columns = list(columns)
    values = np.concatenate([numbers(column) for column in columns])
    shown = values[np.isfinite(values)]
    if len(shown) and shown.min() >= 0 and shown.max() > 0:
        axes.set_ylim(-0.03 * shown.max(), 1.08 * shown.max())
    if all(map(pd.api.types.is_integer_dtype, columns)):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if text:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))
    axes.yaxis.set_major_locator(_Spaced(axes.yaxis))
    return numbers


def log_axis(
    axes: Axes, columns: Iterable[pd.Series], text: Callable[[float], str] | None = None, base: int = 10
) -> Place:
    """Zeros go in a band below, and infinities in one above."""
    values = np.concatenate([numbers(column) for column in columns])
    if (values < 0).any():
        raise ValueError('A log axis cannot show negative values. Pass yscale="linear".')
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (math.log(v, base) for v in (shown.min(), shown.max())) if len(shown) else (0.0, 0.0)
    step = 1 + int(high - low) // 7
    powers = range(math.floor(low / step) * step, math.ceil(high / step + 1e-9) * step + 1, step)
    ticks = {float(base) ** n: text(base**n) if text else f"$10^{{{n}}}$" for n in powers}
    zero, infinity = float(base) ** (powers[0] - step), float(base) ** (powers[-1] + step)
    half = base ** (step / 2)
    bottom, top = float(base) ** low / half**0.5, float(base) ** high * half**0.5
    if (values == 0).any():
        ticks[zero], bottom = "0", zero / half
        axes.axhspan(zero / half, zero * half, color="#f0f0f0", linewidth=0)
    if np.isinf(values).any():
        ticks[infinity], top = "not finite", infinity * half
        axes.axhspan(infinity / half, infinity * half, color="#f0f0f0", linewidth=0)
    if sum(bottom <= at <= top for at in ticks) < 2:
        bottom, top = min(bottom, *ticks), max(top, *ticks)
    axes.set_yscale("log")
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.yaxis.set_major_locator(_Spaced(axes.yaxis))
    between = [n * 10.0**power for power in powers[:-1] for n in range(2, 10)] if base == 10 and len(powers) < 5 else []
    axes.set_yticks(between, [""] * len(between), minor=True)
    axes.set_ylim(bottom, top)
    return lambda column: np.select(
        [numbers(column) == 0, np.isinf(numbers(column))], [zero, infinity], numbers(column)
    )
