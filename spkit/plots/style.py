"""What all figures share: their defaults, their colours, the page of panels and the legend."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import chain
from typing import Any, Literal, ParamSpec

import matplotlib as mpl
import pandas as pd
from matplotlib import font_manager, rcsetup
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text
from matplotlib.transforms import ScaledTranslation

# Okabe and Ito's colour-blind-safe set, and some of Paul Tol's.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"
INDIGO, WINE, OLIVE, GREY, TEAL, GOLD = "#332288", "#882255", "#999933", "#666666", "#44AA99", "#DDAA33"
STRATEGY_COLOURS = {"ulysses": BLUE, "inner": ORANGE, "gather_kv": GREEN, "hybrid": PINK, "auto": INDIGO}
STRATEGY_COLOURS |= {"ring": RED, "tiles": SKY}
_OTHER_COLOURS = (WINE, TEAL, OLIVE, "#EE3377", "#8C510A", "#003C30", "#AA4499", "#B2ABD2", "#FF7F9F", "#004488", GOLD)
ALL_CONTROLS = "wrong on purpose"  # their name, where a figure does not tell them apart
_PALETTE = (*STRATEGY_COLOURS.values(), *_OTHER_COLOURS)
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
_SIDES: tuple[Literal["left", "center", "right"], ...] = ("left", "center", "right")
_OUR_TITLE, _MOST_COLUMNS = "_spkit title", 8

Size = tuple[float, float]  # inches
Arguments = ParamSpec("Arguments")


class Plot(Figure):
    """Made without pyplot, so it needs no screen and is freed like any other object."""

    drawn_from: str | None = None  # the run whose table it shows
    numbers: pd.DataFrame | None = None  # what it shows, where that is in no run's table
    grows = False  # to make room for its legend, where the user gave no size

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def with_numbers(figure: Figure, numbers: Any) -> Figure:
    """`Run.figure` saves them beside it. They are a table, or its rows."""
    vars(figure)["numbers"] = pd.DataFrame(numbers)
    return figure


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


def colours(names: Iterable[Any], order: Sequence[Any] | None = None) -> dict[Any, str]:
    """One each. Methods pass the `order` in which they first came, and each then keeps its colour as others join."""
    palette = [to_hex(colour) for colour in mpl.rcParams["axes.prop_cycle"].by_key().get("color", _PALETTE)]
    names = list(dict.fromkeys(names))
    everyone, fixed = list(dict.fromkeys([*(order or ()), *names])), {}
    if order is not None and palette == [to_hex(colour) for colour in _PALETTE]:
        fixed, palette = STRATEGY_COLOURS | {ALL_CONTROLS: GREY}, list(_OTHER_COLOURS)
    elif len(everyone) > len(palette):  # the user's own colours go to those that are drawn
        everyone = names
    more = (to_hex(hsv_to_rgb((0.618 * n % 1, 0.8, 0.7))) for n in range(len(everyone)))  # type: ignore[arg-type]
    spare = chain(palette, more)
    chosen = {name: to_hex(fixed.get(name) or next(spare)) for name in everyone}
    return {name: chosen[name] for name in names}


def canvas(
    title: str,
    count: int,
    panel: Size = (5.4, 3.6),
    *,
    table: pd.DataFrame | None = None,
    ax: Axes | Iterable[Axes] | None = None,
    size: Size | None = None,
    across: int = 2,
) -> tuple[Any, list[Axes]]:
    """`count` panels in rows, or the user's own. With none, the figure says that there is nothing to show."""
    if ax is not None:
        given = [ax] if isinstance(ax, Axes) else list(getattr(ax, "flat", ax))
        if size or len(given) < count:
            cure = "Leave size out" if size else f"Pass {count} of them, filter the table, or pass split_by=[]"
            raise ValueError(f"ax does not fit: the figure has {count} panels, and takes its size from them. {cure}.")
        if title:
            entitle(given[0], title)
        return given[0].get_figure(), given[:count]

    columns, rows = min(max(count, 1), across), max(math.ceil(count / across), 1)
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


def characters_across(axes: Axes) -> int:
    """About how many fit across a panel, which has not been laid out yet."""
    place = axes.get_subplotspec()
    share = len(place.colspan) / place.get_gridspec().ncols if place else axes.get_position().width
    inches = share * axes.figure.bbox.width / axes.figure.dpi - 0.1 * mpl.rcParams["font.size"]  # for y's labels
    return max(int(inches * 135 / mpl.rcParams["font.size"]), 16)


def entitle(axes: Axes, text: str) -> None:
    """Adds lines to a panel's title. One that the user has given the axes stays as it is, above them."""
    whole_phrases = [
        line.replace(" ", "\N{NO-BREAK SPACE}").replace("·\N{NO-BREAK SPACE}", "· ") if "·" in line else line
        for line in text.splitlines()
    ]
    wrap = partial(textwrap.wrap, width=characters_across(axes), break_long_words=False, break_on_hyphens=False)
    text = literal("\n".join(chain(*map(wrap, whole_phrases))).replace("\N{NO-BREAK SPACE}", " ").replace(" ·\n", "\n"))
    if not text:
        return

    heading = next((child for child in axes.get_children() if child.get_label() == _OUR_TITLE), None)
    if isinstance(heading, Text):
        heading.set_text(f"{heading.get_text()}\n{text}")
    elif any(map(axes.get_title, _SIDES)):
        heading = axes.annotate(text, (0, 1), (0, 5), "axes fraction", "offset points", va="bottom", label=_OUR_TITLE)
    else:
        heading = axes.set_title(text)
        heading.set_label(_OUR_TITLE)
    if isinstance(heading, Annotation):  # all three titles share their distance, so an empty one can set it
        points = 10 + 1.2 * heading.get_fontproperties().get_size_in_points() * len(heading.get_text().splitlines())
        axes.set_title("", loc=min(_SIDES, key=axes.get_title), pad=points)
    if axes.figure.figure.get_layout_engine() is None and (drawn := axes.get_tightbbox()):
        _shrink(axes, above=drawn.y1 - axes.figure.bbox.y1)


def _shrink(axes: Axes, above: float = 0, below: float = 0) -> None:
    """By so many pixels, in a figure of the user's that has no layout to make room."""
    place = axes.get_position()
    above, below = (min(max(pixels, 0) / axes.figure.bbox.height, 0.6 * place.height) for pixels in (above, below))
    axes.set_position((place.x0, place.y0 + below, place.width, place.height - above - below))


def legend(panels: Sequence[Axes], entries: Mapping[str, dict[str, Any]]) -> None:
    """Below all panels, or below the last where they are the user's. `entries` give each label's line style."""
    if not (panels and entries):
        return
    handles = [Line2D([], [], **{"color": "black", "solid_capstyle": "butt", **style}) for style in entries.values()]
    labels = [f"\u200a{literal(label)}" for label in entries]  # matplotlib hides one that starts with an underscore
    axes, figure = panels[-1], panels[-1].figure.figure  # the whole one, where the axes are in a subfigure
    if isinstance(figure, Plot):
        make, width = partial(figure.legend, loc="outside lower center"), 0.98 * figure.bbox.width
    else:
        below_labels = ((axes.xaxis.get_tightbbox() or axes.bbox).y0 - axes.bbox.y0) / figure.dpi
        anchor = axes.transAxes + ScaledTranslation(0, below_labels, figure.dpi_scale_trans)
        make = partial(axes.legend, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=anchor)
        width = 1.15 * axes.bbox.width

    for columns in range(min(len(entries), _MOST_COLUMNS), 0, -1):  # as many as fit
        box = make(handles, labels, ncols=columns, columnspacing=1.2, handlelength=2.4)
        if columns == 1 or box.get_window_extent().width < width:
            break
        box.remove()
    height = box.get_window_extent().height
    if isinstance(figure, Plot):
        if figure.grows:
            figure.set_figheight(figure.get_figheight() + height / figure.dpi)
    elif figure.get_layout_engine() is None:
        _shrink(axes, below=height)
