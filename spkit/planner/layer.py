"""Every strategy's predicted cost for one layer side by side, as `spkit plan` and the sliders show it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spkit.errors import MAX_PLANNED_CARDS, Unsupported
from spkit.layout.cost import Cost, divisors, is_as_balanced, predict
from spkit.layout.padding import ALL_ORDERS, ORDERS, find_layout
from spkit.layout.problem import Problem
from spkit.text.display import bytes_text

HEADER = ("strategy", "bytes", "busiest rank", "work imbalance", "buffers", "runs")
MUCH_CHEAPER = 0.75  # of the bytes


def candidates(world_size: int) -> list[tuple[str, str, int | None]]:
    """Each plan's name, and the strategy and head_ranks that ask for it."""
    hybrids = [(f"hybrid {n}", "hybrid", n) for n in divisors(world_size)[-2:0:-1]]
    return [("ulysses", "ulysses", None), *hybrids, ("gather_kv", "gather_kv", None), ("inner", "inner", None)]


def pick_for(problem: Problem) -> Cost | Unsupported:
    return _attempt(problem, "auto")


def _attempt(problem: Problem, strategy: str, head_ranks: int | None = None) -> Cost | Unsupported:
    try:
        return predict(problem, strategy, head_ranks)
    except Unsupported as refusal:
        return refusal


def costs(problem: Problem) -> dict[str, Cost | Unsupported]:
    """By name. Of the many plans that split the keys, only one that `auto` picks is among them."""
    asked = [*candidates(problem.padding.world_size), ("ring", "ring", None)]
    found = {name: _attempt(problem, strategy, head_ranks) for name, strategy, head_ranks in asked}
    if isinstance(pick := pick_for(problem), Cost):
        found[pick.name] = pick
    return found


def compare(problem: Problem, link: tuple[float, float] | None = None) -> Iterator[list[str]]:
    """Rows under HEADER. Given a link's GB/s and microseconds, the estimated time comes before the last column."""
    pick = pick_for(problem)
    for name, cost in costs(problem).items():
        if isinstance(cost, Unsupported):
            yield [name, *["-"] * (len(HEADER) - 2 + bool(link)), f"no. {cost}"]
            continue
        runs = "yes, by all-gather" if problem.by_gather else "yes"
        yield [
            name,
            bytes_text(cost.bytes_total),
            bytes_text(max(cost.bytes_by_rank)),
            f"{cost.imbalance:.2f}",
            bytes_text(cost.buffer_bytes),
            *([f"{cost.time_ms(*link):,.3f} ms"] if link else []),
            f"{runs}  ← the pick" if isinstance(pick, Cost) and name == pick.name else runs,
        ]


def orders_for(causal: bool, has_documents: bool) -> tuple[str, ...]:
    """Those that are worth trying."""
    if has_documents:
        return ALL_ORDERS
    return ORDERS if causal else ORDERS[:1]


def cheaper_order(problem: Problem) -> tuple[str, Cost] | None:
    """The order in which `auto` would send the least, where that is much less and its work is no worse balanced."""
    layout, mask, pick = problem.padding, problem.mask, predict(problem, "auto")
    # Weighing every plan again would double the wait for a very large group.
    options: dict[str, Any] = {"strategy": "auto"} if layout.world_size <= MAX_PLANNED_CARDS else pick.options
    rivals = []
    for order in orders_for(mask.causal, has_documents=len(mask.bounds) > 2):
        cost = predict(replace(problem, padding=find_layout(order, layout.seq_len, layout.world_size, mask)), **options)
        if cost.bytes_total < MUCH_CHEAPER * pick.bytes_total and is_as_balanced(cost.most_work, pick.most_work):
            rivals.append((order, cost))
    return min(rivals, key=lambda rival: rival[1].bytes_total, default=None)
