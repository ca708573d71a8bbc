"""What all figures share: their defaults, their colours, the page of panels and the legend."""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from itertools import chain
from typing import Any, ParamSpec

import matplotlib as mpl
import pandas as pd
from matplotlib import font_manager, rcsetup
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D

# Okabe and Ito's colour-blind-safe set, and some of Paul Tol's.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"
INDIGO, WINE, OLIVE, GREY = "#332288", "#882255", "#999933", "#666666"
_PALETTE = (BLUE, ORANGE, GREEN, PINK, INDIGO, RED, WINE, GREY, SKY, OLIVE, "#8C510A", "#B2ABD2", "#003C30", "#FF7F9F")
STRATEGY_COLOURS = {"ulysses": BLUE, "inner": ORANGE, "gather_kv": GREEN, "hybrid": PINK, "auto": INDIGO}
STRATEGY_COLOURS |= {"ring": RED, "tiles": SKY}
_FIXED_COLOURS = STRATEGY_COLOURS | {"contiguous": OLIVE, "zigzag": GREY, "per_document": WINE, "balanced": "#44AA99"}
TOLERANCE: dict[str, Any] = {"color": "black", "linestyle": (0, (1, 1.5))}
_DEFAULTS: dict[Any, Any] = {
    "axes.prop_cycle": rcsetup.cycler(color=_PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "figure.titlesize": "x-large",
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.fontsize": "medium",
    "legend.frameon": False,
}

Size = tuple[float, float]  # inches
Arguments = ParamSpec("Arguments")


class Plot(Figure):
    """Made without pyplot, so it needs no screen and is freed like any other object."""

    drawn_from: str | None = None  # the run whose table it shows
    grows = False  # to make room for its legend, where the user gave no size

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def styled(plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Draws with spkit's defaults wherever the user has left matplotlib's own, and with a font for Chinese to hand."""

    @wraps(plot)
    def draw(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        settings = {key: value for key, value in _DEFAULTS.items() if mpl.rcParams[key] == mpl.rcParamsDefault[key]}
        with mpl.rc_context(settings | {"font.family": [*mpl.rcParams["font.family"], *_chinese_font()]}):
            return plot(*args, **kwargs)

    return draw


@cache
def _chinese_font() -> list[str]:
    """From the system's fonts, since matplotlib's own list may be older than the font."""
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Bold" in path, path)):
        with suppress(RuntimeError, OSError):  # not every font can be read
            if FT2Font(path).get_char_index(ord("长")):
                font_manager.fontManager.addfont(path)
                return [FT2Font(path).family_name]
    return []


def literal(text: object) -> str:
    """Matplotlib would read what lies between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def colours(names: Iterable[Any], order: Sequence[Any] = ()) -> dict[Any, str]:
    """One each. They go by a name's place in `order` while there are enough, so that other figures agree."""
    palette = [to_hex(colour) for colour in mpl.rcParams["axes.prop_cycle"].by_key().get("color", _PALETTE)]
    names, ours = list(dict.fromkeys(names)), palette == [to_hex(colour) for colour in _PALETTE]
    everyone = list(dict.fromkeys([*order, *names]))
    if len(everyone) > len(palette):
        everyone = names
    chosen = {name: to_hex(_FIXED_COLOURS[name]) for name in everyone if ours and name in _FIXED_COLOURS}
    more = (to_hex(hsv_to_rgb((0.618 * n % 1, 0.8, 0.7))) for n in range(len(everyone)))  # type: ignore[arg-type]
    spare = chain([colour for colour in palette if colour not in chosen.values()], more)
    return chosen | {name: next(spare) for name in everyone if name not in chosen}


def canvas(
    title: str,
    count: int,
    panel: Size = (5.4, 3.6),
    *,
    table: pd.DataFrame | None = None,
    ax: Axes | Iterable[Axes] | None = None,
    size: Size | None = None,
) -> tuple[Any, list[Axes]]:
    """`count` panels, two to a row, or the user's own. With none, the figure says that there is nothing to show."""
    if ax is not None:
        given = [ax] if isinstance(ax, Axes) else list(getattr(ax, "flat", ax))
        if size or len(given) < count:
            cure = "Leave size out" if size else f"Pass {count} of them, filter the table, or pass split_by=[]"
            raise ValueError(f"ax does not fit: the figure has {count} panels, and takes its size from them. {cure}.")
        return given[0].get_figure(), given[:count]

    columns, rows = min(max(count, 1), 2), max(math.ceil(count / 2), 1)
    if not size and mpl.rcParams["figure.figsize"] != mpl.rcParamsDefault["figure.figsize"]:
        size = tuple(mpl.rcParams["figure.figsize"])
    figure = Plot(figsize=size or (max(panel[0] * columns, 7.5), panel[1] * rows + 0.5), layout="constrained")
    figure.grows = not size
    figure.drawn_from = None if table is None else table.attrs.get("run")
    if title:
        figure.suptitle(literal(title), x=0.01, ha="left", wrap=True)
    if not count:
        figure.text(0.5, 0.5, "The table has no values for this figure.", ha="center", color=GREY)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(panels: Sequence[Axes], entries: Mapping[str, dict[str, Any]]) -> None:
    """Below all panels, or within the first where they are the user's. `entries` give each label's line style."""
    if not (panels and entries):
        return
    handles = [Line2D([], [], **{"color": "black", **style}) for style in entries.values()]
    labels = [f"\u200a{literal(label)}" for label in entries]  # matplotlib hides one that starts with an underscore
    figure = panels[0].get_figure()
    if isinstance(figure, Plot):
        for columns in range(len(entries), 0, -1):  # as many as fit
            box = figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1.2)
            if columns == 1 or box.get_window_extent().width < 0.98 * figure.bbox.width:
                break
            box.remove()
        if figure.grows:
            figure.set_figheight(figure.get_figheight() + box.get_window_extent().height / figure.dpi)
    else:
        panels[0].legend(handles, labels)
