"""The planner's figures: each TP × SP layout against the length, and what one step's bytes are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from spkit.planner.step import Step
from spkit.plots.drawing import lines
from spkit.plots.panels import Guide, Quantity
from spkit.plots.style import BLUE, ORANGE, TOLERANCE, canvas, entitle, legend, literal, styled, with_numbers
from spkit.text.display import bytes_text


def _card_memory(rows: pd.DataFrame) -> pd.Series:
    return (rows.card_memory_bytes - rows.card_reserve_bytes).iloc[:1]


def _sent(column: str, where: str) -> Quantity:
    return Quantity(column, "sent by the busiest card", where, "log", bytes_text, 2)


def planned(table: pd.DataFrame, **page: Any) -> Figure:
    """From `spkit.plan`'s table. A panel for which the table lacks the figures is left out."""
    numbers = table[table.runs].drop(columns="plans")
    rows = numbers.drop(columns="order")
    rows = rows.assign(method=rows.layout, world_size=rows.tp * rows.sp, source="predicted", family=rows.phase)
    if "card_reserve_bytes" not in rows:  # a table from before there was a reserve
        rows = rows.assign(card_reserve_bytes=0, expected_expert_bytes_within=None, unsettled="")
    limit = Guide("a card's usable memory", _card_memory, TOLERANCE) if rows.card_memory_bytes.notna().any() else None
    quantities = [
        Quantity("memory_bytes", "weights, KV cache and buffers", "memory a card", "log", bytes_text, 2, guide=limit),
        Quantity("estimated_communication_share", "estimated share of the step", "communication", "log", _percent),
        _sent("bytes_within", "within a server"),
    ]
    if (rows.servers > 1).any():
        quantities.append(_sent("bytes_between", "between servers"))
    nodes = " and ".join(dict.fromkeys(f"{row.servers} × {row.cards_per_server}" for row in table.itertuples()))
    title = f"One forward step in each layout, on {nodes} cards"
    if rows.expected_expert_bytes_within.notna().any():
        title += "\nExpert dispatch and combine are in the share, and not in the bytes"
    if (rows.unsettled != "").any():
        title += "\nSome sizes are unsettled, so whether those layouts fit is unknown"
    return with_numbers(lines(rows, "seq_len", quantities, title=title, **page), numbers)


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def step_parts_data(steps: Sequence[Step]) -> pd.DataFrame:
    """The numbers that `step_parts` draws: a row for each exchange of each step."""
    return pd.DataFrame(row for step in steps for row in _parts(step))


def _parts(step: Step) -> Iterator[dict[str, Any]]:
    work, exchanges = step.work, step.exchanges + step.expert_exchanges
    total = sum(calls * exchange.bytes_total for calls, exchange in exchanges)
    for calls, exchange in exchanges:
        if size := calls * exchange.bytes_total:
            yield {
                "model": work.model.name, "phase": work.phase, "layout": step.split.label, "seq_len": work.seq_len,
                "batch": work.batch, "exchange": exchange.name, "calls": calls, "shim": exchange.is_shim,
                "expected": exchange.is_expected, "bytes_all_cards": size, "share": size / total,
            }  # fmt: skip


@styled
def step_parts(steps: Sequence[Step], **page: Any) -> Figure:
    """Every exchange of each step, with its bytes over all cards and its share of them."""
    figure, panels = canvas("What a step sends (predicted)", len(steps), (6, 3), **page)
    for axes, step in zip(panels, steps):
        parts = list(_parts(step))
        sizes = [part["bytes_all_cards"] for part in parts]
        bars = axes.barh(range(len(parts)), sizes, color=[ORANGE if part["shim"] else BLUE for part in parts], log=True)
        shares = [f"{part['share']:.3%}" for part in parts]
        axes.bar_label(bars, [f"{bytes_text(size)}, {share}" for size, share in zip(sizes, shares)], padding=3)
        names = [f"{part['calls']} × {part['exchange']}{' (expected)' if part['expected'] else ''}" for part in parts]
        axes.set_yticks(range(len(parts)), list(map(literal, names)))
        axes.set_xlim(1, 1e4 * max(max(each.bytes_total for each in steps), 1))
        axes.set_xticks([2**0, 2**10, 2**20, 2**30], ["1 B", "1 KiB", "1 MiB", "1 GiB"])
        axes.minorticks_off()
        axes.invert_yaxis()
        work, chip = step.work, f" · {step.cluster.chip.title}" if step.cluster.chip else ""
        setting = f"{step.split.label} · S = {work.seq_len:,} · B = {work.batch}"
        axes.set_xlabel("bytes from all cards (log scale)")
        entitle(axes, f"{work.phase} · {work.model.name}{chip}\n{setting}")
    kinds = {"the chip's own collective": BLUE, "through a shim": ORANGE}
    legend(panels, {label: {"color": colour, "linewidth": 8} for label, colour in kinds.items()})
    return with_numbers(figure, step_parts_data(steps))
