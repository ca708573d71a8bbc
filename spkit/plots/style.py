"""What all figures share: colours, panels, labels, and a log axis with a place for exact zeros."""

import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from spkit.layout.display import count_text

# Okabe and Ito's colour-blind-safe set, and some of Paul Tol's.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"
INDIGO, WINE, OLIVE, GREY = "#332288", "#882255", "#999933", "#666666"
_COLOURS = {
    BLUE: ("ulysses", "FlashComm", "lean", "with mc2_mask"),
    ORANGE: ("inner", "all-reduce", "gather"),
    GREEN: ("gather_kv", "sp helpers", "native"),
    PINK: ("hybrid", "MetadataForPadding"),
    INDIGO: ("auto",),
    RED: ("zero-padded keys", "pad rows in a mean", "not in place", "positions restart", "without mc2_mask"),
    WINE: ("dropped tail", "residual cut twice", "src as an index", "zigzag as contiguous"),
    GREY: ("local shard only", "wrong mask polarity", "no shim"),
    OLIVE: ("averaged K/V gradients", "gather's gradient not summed", "gradients not summed", "averaged gradients"),
}
_BY_METHOD = {method: colour for colour, methods in _COLOURS.items() for method in methods}
_SPARE = (SKY, "#44AA99", "#AA4499", "#117733", "#CC6677")
TOLERANCE: dict[str, Any] = {"color": "black", "linestyle": (0, (1, 1.5)), "linewidth": 1.4}
_AXIS_LABELS = {"seq_len": "sequence length S (tokens)", "world_size": "ranks P"}


class Plot(Figure):
    """Made without pyplot, so it needs no screen and is freed like any other object."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def literal(text: object) -> str:
    """Matplotlib would read what lies between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def colour(method: str) -> str:
    name = method.rpartition(": ")[2]
    return _BY_METHOD.get(name) or _SPARE[zlib.crc32(name.encode()) % len(_SPARE)]


def canvas(title: str, count: int, size: tuple[float, float] = (5.4, 3.6)) -> tuple[Plot, list[Axes]]:
    """`count` panels, two to a row. With none, the figure says that there is nothing to show."""
    columns, rows = min(max(count, 1), 2), max(math.ceil(count / 2), 1)
    figure = Plot(figsize=(max(size[0] * columns, 7.5), size[1] * rows + 0.9), layout="constrained")
    figure.suptitle(literal(title), x=0.01, ha="left", fontweight="bold", fontsize=12)
    if not count:
        figure.text(0.5, 0.5, "The table has no values for this figure.", ha="center", color=GREY)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, panels


def facets(table: pd.DataFrame, x: str = "seq_len") -> list[pd.DataFrame]:
    """The rows of each panel. Methods named "family: member" get a panel for each family."""
    keys = [key for key in ("model", "world_size", "seq_len", "dtype", "causal", "order") if key != x]
    family = table.method.map(lambda name: name.rpartition(": ")[0])
    return [rows for _, rows in table.groupby([family, *keys], sort=False)]


def setting(rows: pd.DataFrame, x: str = "seq_len", what: str = "") -> str:
    """A panel's title: what was run, and on what."""
    first, real = rows.iloc[0], rows[rows.source.isin(["measured", "emulated"])]
    is_attention = "plan" in rows and rows.work_imbalance.notna().any()
    device = " and ".join(real.device.unique()).upper()
    ranks = f"{device} ranks" if x == "world_size" else count_text(first.world_size, f"{device} rank")
    limits = [
        f"{chip.upper()} limits" for chip in rows.chip[rows.source.isin(["predicted", "traced"])].unique() if chip
    ]
    emulated = [f"emulated {chip.upper()}" for chip in real.chip[real.source == "emulated"].unique()]
    chips = [chip.upper() for chip in real.chip[real.source == "measured"].unique() if chip]
    top = [what, first.method.rpartition(": ")[0], "" if first["dtype"] == "int64" else first.model, first["dtype"]]
    bottom = [
        " ".join(ranks.split()) if len(real) or x != "world_size" else "",
        *emulated, *chips, *limits,
        "" if len(real) else f"{' and '.join(rows.source.unique())}, not measured",
        f"S = {first.seq_len:,}" if x != "seq_len" else "",
        ("causal" if first.causal else "non-causal") if is_attention else "",
        "zigzag" if first.order == "zigzag" else "",
    ]  # fmt: skip
    return literal("\n".join(" · ".join(filter(None, line)) for line in (top, bottom)))


def series(rows: pd.DataFrame, x: str, whole: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Each curve's label, rows and style. Later curves are thinner, so that equal ones all stay in sight."""
    variants = [key for key in ("chip", "run") if key in whole and whole[key].nunique() > 1]
    methods = list(whole.method[~whole.control].map(lambda name: name.rpartition(": ")[2]).unique())
    for _, curve in rows.groupby(["method", *variants], sort=False):
        first = curve.iloc[0]
        name, notes = first.method.rpartition(": ")[2], ["control"] * bool(first.control)
        if "chip" in variants:
            notes.append(
                f"{'emulated ' * (first.source == 'emulated')}{first.chip.upper()}" if first.chip else "no limits"
            )
        notes += [first.run] if "run" in variants else []
        # A method's second chip or run takes another dash.
        kin = whole[whole.method == first.method][["method", *variants]].drop_duplicates().to_numpy().tolist()
        nth = kin.index([first.method, *first[variants]])
        weight = 0 if first.control else min(len(methods) - 1 - methods.index(name), 4)
        style = {"color": colour(first.method), "linewidth": 1.2 + 0.55 * weight, "markersize": 4.5 + 1.5 * weight}
        style["linestyle"] = ("-", (0, (4, 2)), "-.", ":")[nth % 4]
        yield literal(name + (f" ({', '.join(notes)})" if notes else "")), curve.sort_values(x), style


def numbers(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float, na_value=np.nan)


def length_axis(axes: Axes, values: pd.Series, x: str = "seq_len") -> None:
    low, high = math.floor(math.log2(values.min())), math.ceil(math.log2(values.max()) - 0.05)
    axes.set_xscale("log", base=2)
    axes.set_xticks([2**n for n in range(low, high + 1, 1 + (high - low) // 11)])
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda n, _: f"{n / 1024:g}k" if n >= 1024 and x == "seq_len" else f"{n:g}")
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(_AXIS_LABELS[x])
    axes.grid(color="#e6e6e6", linewidth=0.6)


def log_axis(
    axes: Axes, columns: Iterable[pd.Series], label: str, base: int = 10, text: Callable[[float], str] | None = None
) -> Callable[[pd.Series], np.ndarray]:
    """Set up a log y axis, and return what places values on it: zeros in a band below, infinities in one above."""
    values = np.concatenate([numbers(column) for column in columns])
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (math.log(v, base) for v in (shown.min(), shown.max())) if len(shown) else (0.0, 0.0)
    step = 1 + int(high - low) // 7
    powers = range(math.floor(low / step) * step, math.ceil(high / step + 1e-9) * step + 1, step)
    ticks = {float(base) ** n: text(base**n) if text else f"$10^{{{n}}}$" for n in powers}
    zero, infinity = float(base) ** (powers[0] - step), float(base) ** (powers[-1] + step)
    half = base ** (step / 2)
    limits = [float(base) ** low / half**0.5, float(base) ** high * half**0.5]
    for side, (value, at, name) in enumerate(((0, zero, "0"), (np.inf, infinity, "not finite"))):
        if (values == value).any():
            ticks[at], limits[side] = name, at * half if side else at / half
            axes.axhspan(at / half, at * half, color="#f0f0f0", linewidth=0)
    if sum(limits[0] <= at <= limits[1] for at in ticks) < 2:
        limits = [min(limits[0], min(ticks)), max(limits[1], max(ticks))]
    axes.set_yscale("log")
    axes.set_yticks(list(ticks), list(ticks.values()))
    between = [n * 10.0**power for power in powers[:-1] for n in range(2, 10)] if base == 10 and len(powers) < 5 else []
    axes.set_yticks(between, [""] * len(between), minor=True)
    axes.set(ylim=limits, ylabel=label)
    return lambda column: np.select(
        [numbers(column) == 0, np.isinf(numbers(column))], [zero, infinity], numbers(column)
    )


def legend(figure: Figure, keys: Sequence[tuple[str, dict[str, Any]]] = ()) -> None:
    """One legend below all panels: the curves, then what the line and marker shapes mean."""
    entries = {str(line.get_label())[1:]: line for axes in figure.axes for line in axes.lines if line.get_gid()}
    entries |= {
        label: Line2D([], [], **{"color": "black", "markerfacecolor": "none", **style}) for label, style in keys
    }
    if entries and figure.axes:
        columns = max(1, min(len(entries), int(figure.get_figwidth() * 13.5 / (max(map(len, entries)) + 9))))
        labels = [f"\u200a{label}" for label in entries]  # matplotlib hides a label that starts with an underscore
        figure.legend(
            list(entries.values()), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )


def named(label: str) -> dict[str, Any]:
    """The keywords that put a line in the legend."""
    return {"label": f" {label}", "gid": "curve"}
