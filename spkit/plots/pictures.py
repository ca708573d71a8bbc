"""Tiny cases that a reader can check by eye."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise, product
from typing import Any

from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from spkit.layout.cost import predict
from spkit.layout.padding import Layout
from spkit.layout.plan import Plan
from spkit.layout.problem import Problem
from spkit.models import Geometry
from spkit.plots.grids import BLANK, Cell, draw_cells
from spkit.plots.style import (
    BLUE,
    GREEN,
    INDIGO,
    OLIVE,
    ORANGE,
    PINK,
    RED,
    SKY,
    canvas,
    entitle,
    legend,
    styled,
    with_numbers,
)

_RANK_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED, OLIVE, INDIGO)
_FLAGS = {True: ("True", "#bbbbbb"), False: ("False", BLANK)}


def _of_rank(rank: int, opacity: float = 0.45) -> tuple[float, ...]:
    return to_rgba(_RANK_COLOURS[rank % len(_RANK_COLOURS)], opacity)


@styled
def padding(layout: Layout, **page: Any) -> Figure:
    """The rows of each rank's shard, and the two masks."""
    rows = [(rank, int(at)) for rank in range(layout.world_size) for at in layout.positions(rank)]
    pad = [bool(flag) for rank in range(layout.world_size) for flag in layout.is_padding(rank)]
    cells: list[list[Cell]] = [
        [(str(rank), _of_rank(rank)) for rank, _ in rows],
        [("pad", BLANK) if is_pad else (str(at), _of_rank(rank)) for (rank, at), is_pad in zip(rows, pad)],
        [_FLAGS[is_pad] for is_pad in pad],
        [_FLAGS[not is_pad] for is_pad in pad],
    ]
    title = f"{layout.seq_len} tokens on {layout.world_size} ranks: the two masks have opposite polarity"
    figure, (axes,) = canvas(title, 1, (9, 1.7), **page)
    draw_cells(axes, cells, ["rank", "token", "sp_padding_mask", "mc2_mask"], [""] * len(rows))
    return with_numbers(figure, ({"rank": r, "position": at, "is_pad": flag} for (r, at), flag in zip(rows, pad)))


@styled
def exchange(plan: Plan, **page: Any) -> Figure:
    """Which rank has each token and head, before and after the exchange."""
    layout, per_kv = plan.padding, plan.heads // plan.kv_heads
    tokens, ranks = range(layout.padded_len), range(layout.world_size)
    holder = [layout.holder(at)[0] for at in tokens]
    names = [f"q {head} (k/v {head // per_kv})" for head in range(plan.heads)] + [
        f"k/v {j}" for j in range(plan.kv_heads)
    ]
    lines = [(plan.queries, head) for head in range(plan.heads)] + [(plan.keys, j) for j in range(plan.kv_heads)]

    before = [
        [(str(holder[at]), _of_rank(holder[at]) if at < layout.seq_len else BLANK) for at in tokens] for _ in lines
    ]
    after = []
    for shares, head in lines:
        users = (
            [r for r in ranks if head in shares[r].heads and any(at in span for span in shares[r].rows)]
            for at in tokens
        )
        after.append(
            [(",".join(map(str, rs)), _of_rank(rs[0]) if len(rs) == 1 else "#cccccc" if rs else BLANK) for rs in users]
        )

    sizes = (
        f"{layout.seq_len} tokens, {plan.heads} query heads and {plan.kv_heads} K/V heads on {layout.world_size} ranks"
    )
    figure, panels = canvas(f"The {plan.name} exchange: {sizes}", 2, (5.2, 0.32 * len(lines) + 0.9), **page)
    titles = ("Before: each rank holds every head of its tokens", "After: each rank has what it computes with")
    for axes, cells, title in zip(panels, (before, after), titles):
        draw_cells(axes, cells, names, [at if at < layout.seq_len else "pad" for at in tokens])
        axes.set_xlabel("token")
        entitle(axes, title)
    keys = {
        **{f"rank {r}": _of_rank(r) for r in ranks},
        "copied to several": "#cccccc",
        "pad rows, which stay behind": BLANK,
    }
    legend(panels, {label: {"color": fill, "linewidth": 8} for label, fill in keys.items()})
    numbers = [
        {"head": name, "token": at, "rank_before": old[at][0], "ranks_after": new[at][0]}
        for name, old, new in zip(names, before, after)
        for at in tokens
    ]
    return with_numbers(figure, numbers)


@styled
def tiles(*plans: Plan, **page: Any) -> Figure:
    """For the first head, which rank computes each pair of query and key. In a ring, the cell also gives the step."""
    figure, panels = canvas("Who computes what", len(plans), (5.2, 4), **page)
    numbers = []
    for axes, plan in zip(panels, plans):
        tokens = range(plan.padding.seq_len)
        cells: list[list[Cell]] = [[("", BLANK) for _ in tokens] for _ in tokens]
        for rank, step in product(range(0, plan.padding.world_size, plan.head_ranks), range(plan.steps)):
            for i, j in product(chain(*plan.queries[rank].rows), chain(*plan.keys_in_step(rank, step).rows)):
                if j in plan.mask.keys(range(i, i + 1)):
                    numbers.append({"plan": plan.name, "query": i, "key": j, "rank": rank, "step": step})
                    cells[i][j] = (
                        f"rank {rank}\nstep {step}" if plan.ring else f"rank {rank}",
                        _of_rank(rank, 0.3 if step else 0.6),
                    )
        draw_cells(axes, cells, tokens, tokens)
        axes.set(xlabel="key", ylabel="query")
        entitle(axes, f"{plan.name}: {plan.padding.world_size} ranks, {plan.padding.name}")
    return with_numbers(figure, numbers)


@styled
def layouts(orders: Mapping[str, Layout], cu_seqlens: Sequence[int], causal: bool = True, **page: Any) -> Figure:
    """One pack in several layouts. A token's height is the number of keys that it sees, so an area is work."""
    figure, panels = canvas(f"A pack of {len(cu_seqlens) - 1} documents, by rank", len(orders), (5.4, 2), **page)
    keys = [
        at - start + 1 if causal else stop - start for start, stop in pairwise(cu_seqlens) for at in range(start, stop)
    ]
    numbers = []
    for axes, (name, layout) in zip(panels, orders.items()):
        for rank in range(layout.world_size):
            tokens = [at for span in layout.spans(rank) for at in span]
            axes.bar(tokens, [keys[at] for at in tokens], 1, align="edge", color=_of_rank(rank, 0.85))
        ranks, one_head = layout.world_size, Geometry(1, 1, 1, 1)
        problem = Problem.of(one_head, len(keys), ranks, causal=causal, cu_seqlens=cu_seqlens, order=layout)
        cost = predict(problem, "gather_kv")
        rows = cost.bytes_total // 8  # a row of k and v is two numbers in fp32
        totals = {"layout": name, "work_imbalance": cost.imbalance, "kv_rows_sent": rows, "pad_rows": layout.pad_len}
        numbers += [totals | {"token": at, "rank": layout.holder(at)[0], "keys": n} for at, n in enumerate(keys)]
        axes.set(xlabel="token", ylabel="keys seen", xlim=(0, len(keys)))
        entitle(axes, f"{name}: imbalance {cost.imbalance:.2f}, {rows} K/V rows sent, {layout.pad_len} pad rows")
    ranks = max(layout.world_size for layout in orders.values())
    legend(panels, {f"rank {rank}": {"color": _of_rank(rank, 0.85), "linewidth": 8} for rank in range(ranks)})
    return with_numbers(figure, numbers)
