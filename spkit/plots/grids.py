"""Matrices and bars: who sends to whom, what a chip can do, which plan is cheapest, and the load on experts."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import LinearLocator, MaxNLocator

from spkit.lab.columns import cell_text
from spkit.layout.chips import CHIPS, MOVES, REDUCE_OPS, REDUCTIONS, Chip
from spkit.plots import facets
from spkit.plots.drawing import lines
from spkit.plots.panels import Quantity
from spkit.plots.style import (
    BLUE,
    GREEN,
    ORANGE,
    STRATEGY_COLOURS,
    canvas,
    colours,
    entitle,
    literal,
    styled,
    with_numbers,
)
from spkit.text.display import bytes_text

Cell = tuple[str, object]  # its text and its colour
BLANK = "#f0f0f0"
_MOST_LABELLED = 8  # ranks. Above that a colour bar takes the place of the numbers.


def draw_cells(axes: Axes, cells: Sequence[Sequence[Cell]], rows: Sequence[object], columns: Sequence[object]) -> None:
    fills = np.array([[to_rgba(fill) for _, fill in line] for line in cells])  # type: ignore[arg-type]
    axes.pcolormesh(fills, edgecolors="white", linewidth=1.5 if len(columns) < 40 else 0)
    for y, line in enumerate(cells):
        for x, (text, _) in enumerate(line):
            axes.text(x + 0.5, y + 0.5, literal(text), ha="center", va="center", fontsize="small")
    for axis, labels in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = 1 + len(labels) // 24
        axis.set_ticks(np.arange(0, len(labels), step) + 0.5, [literal(label) for label in labels[::step]])
    axes.set_ylim(len(rows), 0)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


@styled
def traffic(table: pd.DataFrame, **page: Any) -> Figure:
    """Metered bytes from each rank to each other, for every method at its longest length in the first dtype."""
    table = facets.complete(table)
    table = table[~table.control & (table.traffic != "")]
    table = table[table["dtype"].isin(table["dtype"].iloc[:1])]
    keys = [*facets.panel_keys(table, "seq_len"), "method", *facets.varying(table, ["chip", "run"])]
    longest = [rows.sort_values("seq_len").iloc[-1:] for rows in facets.groups(table, keys)]
    matrices = [np.array(json.loads(row.traffic.iloc[0])) for row in longest]
    most = max((matrix.max() for matrix in matrices), default=0)
    by_method = colours(table.method, table.attrs.get("methods", []))
    title = "Who sends what to whom in a forward pass (metered)"
    figure, panels = canvas(title, len(longest), (4.8, 3.7), table=table, **page)
    for axes, row, matrix in zip(panels, longest, matrices):
        method = row.method.iloc[0]
        _draw_traffic(axes, matrix, by_method[method], most)
        entitle(axes, facets.setting(row, table, "", method))
    return figure


@styled
def rank_to_rank(sent: Sequence[Sequence[int]], title: str, unknown: Collection[int] = ()) -> Figure:
    """One matrix, as `spkit trace` draws it."""
    figure, (axes,) = canvas(title, 1, (7.5, 5))
    _draw_traffic(axes, np.array(sent), BLUE, np.max(sent), unknown)
    return figure


def _draw_traffic(axes: Axes, sent: np.ndarray, colour: str, most: int, unknown: Collection[int] = ()) -> None:
    """`sent` is bytes [from][to]. The rows of the `unknown` ranks stay blank, as the diagonal does."""
    ranks = np.arange(len(sent))
    blank = np.eye(len(ranks), dtype=bool)
    blank[list(unknown)] = True
    shades = LinearSegmentedColormap.from_list("", [to_rgba(colour, 0.08), to_rgba(colour, 0.68)])
    mesh = axes.pcolormesh(
        ranks, ranks, np.ma.masked_array(sent, blank), cmap=shades.with_extremes(bad=BLANK), vmin=0, vmax=max(most, 1)
    )
    if len(ranks) > _MOST_LABELLED:
        axes.figure.colorbar(mesh, ticks=LinearLocator(5), format=lambda count, _: bytes_text(count), label="sent")
        axes.locator_params(integer=True)
    else:
        mesh.set(edgecolor="white", linewidth=1.5)
        axes.set(xticks=ranks, yticks=ranks)
        for sender, receiver in np.argwhere(~blank):
            text = bytes_text(sent[sender, receiver]).replace(" ", " " if len(ranks) < 6 else "\n")
            axes.text(receiver, sender, text, ha="center", va="center", fontsize="small")
    axes.set(xlabel="to rank", ylabel="from rank", xlim=(-0.5, len(ranks) - 0.5), ylim=(len(ranks) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _support_cell(chip: Chip, collective: str, dtype: str) -> Cell:
    yes, partly = to_rgba(GREEN, 0.4), to_rgba(ORANGE, 0.45)
    ops = REDUCE_OPS if collective in REDUCTIONS else ("",)
    allowed = [op for op in ops if not chip.refusal(collective, dtype, 2, op)]
    if not allowed:
        return "no", BLANK
    if allowed == ["sum"]:
        return "SUM", partly
    if len(allowed) < len(ops):
        return "no ×" if set(ops) - set(allowed) == {"product"} else "some", partly
    if collective == "all_to_all" and chip.all_to_all_cluster > 1:
        return f"2, {chip.all_to_all_cluster}n", partly
    limit = dict(chip.max_ranks).get(collective)
    return (f"≤ {limit}", partly) if limit else ("yes", yes)


@styled
def support(chips: Iterable[Chip] = CHIPS.values(), **page: Any) -> Figure:
    """What each chip's table allows."""
    chips, dtypes = list(chips), ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    title = "What HCCL supports on each chip (its table, not a measurement)"
    figure, panels = canvas(title, len(chips), (5.6, 3.2), **page)
    collectives, numbers = (*MOVES, *REDUCTIONS), []
    for axes, chip in zip(panels, chips):
        cells = [[_support_cell(chip, collective, dtype) for dtype in dtypes] for collective in collectives]
        draw_cells(axes, cells, collectives, [dtype.replace("bfloat", "bf").replace("float", "fp") for dtype in dtypes])
        for collective, line in zip(collectives, cells):
            numbers.append({"chip": chip.name, "collective": collective} | {d: c[0] for d, c in zip(dtypes, line)})
        words = [chip.name.upper()]
        if chip.one_server:
            words.append("one server only")
        if chip.probed_ranks:
            words.append(f"probed on {chip.probed_ranks} ranks")
        entitle(axes, " · ".join(words))
    key = "≤ 4: on at most 4 ranks.   2, 4n: on 2 or a multiple of 4.   SUM: sums only.   no ×: all but the product."
    figure.supxlabel(key, fontsize="medium")
    return with_numbers(figure, numbers)


@styled
def cheapest(table: pd.DataFrame, **page: Any) -> Figure:
    """The plan that "auto" picks for each model, mask and P, with its bytes over those of Ulysses."""
    table = facets.complete(table)
    table = table[(table.source == "predicted") & table.method.isin(["auto", "ulysses"])]
    masks = facets.varying(table, ["window", "documents"])

    def name(row: pd.Series) -> str:
        return ", ".join([row.model, *(facets.value_text(mask, row) for mask in masks if cell_text(row[mask]))])

    table = table.assign(layer=[name(row) for _, row in table.iterrows()])
    parts = facets.groups(table, [*facets.panel_keys(table, "model", "world_size", *masks), "chip"])
    title = "The cheapest balanced plan, and its bytes over those of Ulysses (predicted)"
    figure, panels = canvas(title, len(parts), (12, 7.5), table=table, **page)
    for axes, rows in zip(panels, parts):
        found = {(row.method, row.layer, row.world_size): row for row in rows[rows.status == "ok"].itertuples()}
        models, sizes, cells = list(rows.layer.unique()), sorted(rows.world_size.unique()), []
        for model in models:
            line: list[Cell] = []
            for size in sizes:
                if (pick := found.get(("auto", model, size))) and (base := found.get(("ulysses", model, size))):
                    ratio = pick.bytes_predicted / base.bytes_predicted if base.bytes_predicted else 1
                    line.append((f"{pick.plan}\n{ratio:#.2g}", to_rgba(STRATEGY_COLOURS[pick.plan.split()[0]], 0.4)))
                else:
                    line.append(("cannot\nrun", BLANK))
            cells.append(line)
        draw_cells(axes, cells, models, sizes)
        axes.set_xlabel('ranks P      ("hybrid n" splits the heads n ways, and "keys m" the keys m ways)')
        entitle(axes, facets.setting(rows, table, "world_size").replace("\n", " · "))
    return figure


@styled
def experts(table: pd.DataFrame, **page: Any) -> Figure:
    """The load on each expert where pad rows are most in the way, and the pad rows routed at each length."""
    table = facets.complete(table)
    table = table[table.expert_load != ""]
    parts = facets.groups(table, facets.panel_keys(table, "seq_len"))
    figure, panels = canvas("Mixture-of-experts routing with and without mc2_mask", 2 * len(parts), table=table, **page)
    by_method = colours(table.method, table.attrs.get("methods", []))
    for axes, rows in zip(panels[::2], parts):
        short = rows[rows.seq_len <= max(rows.seq_len.min(), 32)]
        shown = rows[rows.seq_len == short.sort_values(["pad_rows_routed", "seq_len"]).seq_len.iloc[-1]]
        for index, row in enumerate(shown.itertuples()):
            load, width = json.loads(row.expert_load), 0.8 / len(shown)
            axes.bar(np.arange(len(load)) + width * (index + 0.5) - 0.4, load, width, color=by_method[row.method])
        axes.set(xlabel="expert", ylabel="rows routed to it")
        entitle(axes, facets.setting(shown, table, ""))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if parts:
        routed = Quantity("pad_rows_routed", "pad rows routed", scale="linear")
        lines(table, "seq_len", routed, ax=panels[1::2], joined=False)
    return figure
