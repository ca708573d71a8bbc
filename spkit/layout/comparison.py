"""Every strategy's predicted cost side by side, as `spkit plan` and the sliders show it."""

from collections.abc import Iterator

from spkit.layout.cost import divisors, predict
from spkit.layout.display import bytes_text
from spkit.layout.errors import Unsupported
from spkit.layout.problem import Problem

HEADER = ("strategy", "bytes", "busiest rank", "work imbalance", "buffers", "runs")


def candidates(world_size: int) -> list[tuple[str, str, int | None]]:
    """Each plan's name, and the strategy and head_ranks that ask for it."""
    hybrids = [(f"hybrid {n}", "hybrid", n) for n in divisors(world_size)[-2:0:-1]]
    return [("ulysses", "ulysses", None), *hybrids, ("gather_kv", "gather_kv", None), ("inner", "inner", None)]


def compare(problem: Problem, link: tuple[float, float] | None = None) -> Iterator[list[str]]:
    """Rows under HEADER. Given a link's GB/s and microseconds, the estimated time comes before the last column."""
    for name, strategy, head_ranks in candidates(problem.padding.world_size):
        try:
            cost = predict(problem, strategy, head_ranks)
        except Unsupported as error:
            yield [name, *["-"] * (len(HEADER) - 2 + bool(link)), f"no. {error}"]
            continue
        runs = "yes, by all-gather" if problem.by_gather else "yes"
        yield [
            name,
            bytes_text(cost.bytes_total),
            bytes_text(max(cost.bytes_by_rank)),
            f"{cost.imbalance:.2f}",
            bytes_text(cost.buffer_bytes),
            *([f"{cost.time_ms(*link):,.3f} ms"] if link else []),
            runs + "  ← the pick" * (name == predict(problem, "auto").name),
        ]
