"""Matrices and bars: who sends to whom, what a chip can do, which plan is cheapest, and the load on experts."""

import json
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from spkit.layout.chips import CHIPS, MOVES, REDUCE_OPS, REDUCTIONS, Chip
from spkit.layout.display import bytes_text
from spkit.plots.style import (
    GREEN,
    ORANGE,
    canvas,
    colour,
    facets,
    legend,
    length_axis,
    literal,
    named,
    numbers,
    series,
    setting,
)

Cell = tuple[str, object]  # its text and its colour
BLANK = "#f0f0f0"


def draw_cells(axes: Axes, cells: Sequence[Sequence[Cell]], rows: Sequence[object], columns: Sequence[object]) -> None:
    colours = np.array([[to_rgba(fill) for _, fill in line] for line in cells])  # type: ignore[arg-type]
    axes.pcolormesh(colours, edgecolors="white", linewidth=1.5 if len(columns) < 40 else 0)
    for y, line in enumerate(cells):
        for x, (text, _) in enumerate(line):
            axes.text(x + 0.5, y + 0.5, literal(text), ha="center", va="center", fontsize=8.5)
    for axis, labels in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = 1 + len(labels) // 24
        axis.set_ticks(np.arange(0, len(labels), step) + 0.5, [literal(label) for label in labels[::step]])
    axes.set_ylim(len(rows), 0)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def traffic(table: pd.DataFrame) -> Figure:
    """Metered bytes from each rank to each other, for every method at its longest length in the first dtype."""
    table = table[~table.control & (table.traffic != "")]
    table = table[table["dtype"].isin(table["dtype"].iloc[:1])]
    panels = [curve.iloc[-1:] for rows in facets(table) for _, curve, _ in series(rows, "seq_len", table)]
    matrices = [np.array(json.loads(row.traffic.iloc[0])) for row in panels]
    most = max((matrix.max() for matrix in matrices), default=0) or 1
    figure, all_axes = canvas("Who sends what to whom in a forward pass (metered)", len(panels), (4.8, 3.7))
    for axes, row, matrix in zip(all_axes, panels, matrices):
        method, ranks = row.method.iloc[0], range(len(matrix))
        gap = " " if len(matrix) < 6 else "\n"
        cells = [
            [
                (
                    bytes_text(n).replace(" ", gap) * (i != j and len(matrix) <= 8),
                    to_rgba(colour(method), 0.08 + 0.6 * n / most) if i != j else BLANK,
                )
                for j, n in enumerate(line)
            ]
            for i, line in enumerate(matrix)
        ]
        draw_cells(axes, cells, ranks, ranks)
        axes.set(xlabel="to rank", ylabel="from rank")
        axes.set_title(setting(row, what=f"{method} · S = {row.seq_len.iloc[0]:,}"), loc="left", fontsize=9.5)
    return figure


def support(chips: Iterable[Chip] = CHIPS.values()) -> Figure:
    """What each chip's table allows."""
    chips, dtypes = list(chips), ("int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    figure, all_axes = canvas("What HCCL supports on each chip (its table, not a measurement)", len(chips), (5.6, 3.2))

    def cell(chip: Chip, collective: str, dtype: str) -> Cell:
        ops = [
            op
            for op in (REDUCE_OPS if collective in REDUCTIONS else [""])
            if not chip.refusal(collective, dtype, 2, op)
        ]
        limit = dict(chip.max_ranks).get(collective)
        if not ops:
            return "no", BLANK
        if collective in REDUCTIONS and len(ops) < len(REDUCE_OPS):
            return "SUM" if ops == ["sum"] else "no ×" if len(ops) == 3 and "product" not in ops else "some", to_rgba(
                ORANGE, 0.45
            )
        if collective == "all_to_all" and chip.all_to_all_cluster > 1:
            return f"2, {chip.all_to_all_cluster}n", to_rgba(ORANGE, 0.45)
        return (f"≤ {limit}", to_rgba(ORANGE, 0.45)) if limit else ("yes", to_rgba(GREEN, 0.4))

    for axes, chip in zip(all_axes, chips):
        collectives = (*MOVES, *REDUCTIONS)
        cells = [[cell(chip, collective, dtype) for dtype in dtypes] for collective in collectives]
        draw_cells(axes, cells, collectives, [dtype.replace("bfloat", "bf").replace("float", "fp") for dtype in dtypes])
        notes = ["one server only"] * chip.one_server + [f"probed on {chip.probed_ranks} ranks"] * bool(
            chip.probed_ranks
        )
        axes.set_title(" · ".join([chip.name.upper(), *notes]), loc="left", fontsize=10)
    figure.supxlabel("Numbers are rank limits.   SUM: sums only.   no ×: every reduction but the product.", fontsize=9)
    return figure


def cheapest(table: pd.DataFrame) -> Figure:
    """The plan that "auto" picks for each model and P, with its bytes over those of Ulysses."""
    table = table[(table.source == "predicted") & table.method.isin(["auto", "ulysses"])]
    panels = [rows for _, rows in table.groupby(["seq_len", "dtype", "causal", "order", "chip"], sort=False)]
    figure, all_axes = canvas(
        "The cheapest balanced plan, and its bytes over those of Ulysses (predicted)", len(panels), (10, 6)
    )
    for axes, rows in zip(all_axes, panels):
        found = {(row.method, row.model, row.world_size): row for row in rows[rows.status == "ok"].itertuples()}
        models, sizes, cells = list(rows.model.unique()), sorted(rows.world_size.unique()), []
        for model in models:
            line: list[Cell] = []
            for size in sizes:
                if (pick := found.get(("auto", model, size))) and (base := found.get(("ulysses", model, size))):
                    ratio = pick.bytes_predicted / base.bytes_predicted if base.bytes_predicted else 1
                    line.append((f"{pick.plan}\n{ratio:.2f}", to_rgba(colour(pick.plan.split()[0]), 0.4)))
                else:
                    line.append(("cannot\nrun", BLANK))
            cells.append(line)
        draw_cells(axes, cells, models, sizes)
        axes.set_xlabel('ranks P      ("hybrid n" splits the heads n ways)')
        axes.set_title(setting(rows.assign(model=""), "world_size").replace("\n", " · "), loc="left", fontsize=9.5)
    return figure


def experts(table: pd.DataFrame) -> Figure:
    """The load on each expert where pad rows are most in the way, and the pad rows routed at each length."""
    table = table[table.expert_load != ""]
    panels = facets(table)
    figure, all_axes = canvas("Mixture-of-experts routing with and without mc2_mask", 2 * len(panels))
    for bars, line, rows in zip(all_axes[::2], all_axes[1::2], panels):
        short = rows[rows.seq_len <= max(rows.seq_len.min(), 32)]
        seq_len = short.sort_values(["pad_rows_routed", "seq_len"]).seq_len.iloc[-1]
        for index, (label, curve, style) in enumerate(series(rows, "seq_len", table)):
            for load in map(json.loads, curve.expert_load[curve.seq_len == seq_len]):
                bars.bar(np.arange(len(load)) + 0.38 * index - 0.19, load, 0.36, color=style["color"])
            style["linestyle"] = "none"
            line.plot(numbers(curve.seq_len), numbers(curve.pad_rows_routed), marker="o", **style, **named(label))
        bars.set(xlabel="expert", ylabel=f"rows routed to it, of {seq_len} tokens")
        line.set_ylabel("pad rows routed")
        length_axis(line, rows.seq_len)
        for axes in (bars, line):
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set_title(setting(rows), loc="left", fontsize=9.5)
    legend(figure)
    return figure
