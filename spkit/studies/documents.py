"""Layouts of packed documents, priced on many packs."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial

import pandas as pd

from spkit.errors import MAX_POINTS
from spkit.lab.documents import Documents
from spkit.lab.study import Point, Row
from spkit.layout.balance import fewest_rows
from spkit.layout.cost import predict
from spkit.layout.padding import ALL_ORDERS, Layout
from spkit.layout.problem import Problem
from spkit.text.values import integer

Placer = Callable[[Problem, int], Layout]  # from a pack and the number of ranks

# The lengths of 13,463,214 documents, as published with MagiAttention (SandAI-org, Apache-2.0): each bin's longest
# length, and its percentage.
LENGTH_BINS = {
    10: 0.22, 50: 2.91, 100: 5.20, 200: 10.23, 500: 28.19, 1024: 24.64, 2048: 15.65, 4096: 7.34, 8192: 3.05,
    16384: 1.29, 32768: 0.85, 65536: 0.14, 131072: 0.17, 196608: 0.14,
}  # fmt: skip
_SAMPLE = 50_000


@lru_cache(maxsize=4)
def published(longest: int, multiple: int = 16) -> Documents:
    """A sample of those lengths, drawn evenly within a bin, rounded up to a `multiple`, and cut to `longest`."""
    chance, stops = random.Random(0), list(LENGTH_BINS)
    bins = chance.choices(list(zip([0, *stops], stops)), list(LENGTH_BINS.values()), k=_SAMPLE)
    lengths = (min(-(-chance.randint(start + 1, stop) // multiple) * multiple, longest) for start, stop in bins)
    rounding = "" if multiple == 16 else f" in steps of {multiple}"  # rows are stored under the name
    return Documents(tuple(lengths), f"published lengths up to {longest}{rounding}")


def predictions(
    points: Iterable[Point], packs: int, others: Mapping[str, Placer]
) -> list[tuple[Row, Callable[[], Row]]]:
    """Jobs for `Run.record`: `gather_kv` on so many packs of each point, in spkit's layouts and in the others."""
    jobs: list[tuple[Row, Callable[[], Row]]] = []
    for first in points:
        for pack in range(integer("packs", packs, most=MAX_POINTS)):
            point = replace(first, seed=first.seed + pack, axes={**first.axes, "pack": pack})
            for name in (*ALL_ORDERS, *others):
                at = replace(point, order=name if name in ALL_ORDERS else "contiguous")
                row = at.row(name, "", "predicted") | {"order": name}
                jobs.append((row, partial(_priced, at, others.get(name))))
    return jobs


def _priced(point: Point, place: Placer | None) -> Row:
    problem = point.problem
    if place:
        problem = replace(problem, padding=place(problem, point.world_size))
    cost, all_rows = predict(problem, "gather_kv"), max(point.world_size - 1, 1) * point.seq_len
    row_bytes = point.batch * point.model.kv_heads * problem.kv_channels * point.element_bytes
    return {
        "status": "ok",
        "bytes_predicted": cost.bytes_total,
        "work_imbalance": cost.imbalance,
        "gather_share": cost.bytes_total / (all_rows * row_bytes),
        "pad_share": problem.padding.pad_len / point.seq_len,
        "least_gather_share": fewest_rows(problem.mask.bounds, point.world_size, point.causal) / all_rows,
    }


def findings(table: pd.DataFrame) -> Iterator[str]:
    for _, layouts in table.groupby(["world_size", "causal", "documents"]):
        rows, thd, unpadded = (layouts[layouts.method == name] for name in ("balanced", "thd", "per_document"))
        if rows.empty:
            continue
        first = rows.iloc[0]
        yield (
            f"On {rows.pack.nunique()} packs of {first.seq_len:,} tokens and {first.world_size} ranks, balanced is "
            f"predicted to send {rows.gather_share.mean():.3f} of a full all-gather, at an imbalance of at most "
            f"{rows.work_imbalance.max():.3f}. No layout as even can go below {rows.least_gather_share.mean():.3f}."
        )
        if not thd.empty and not unpadded.empty:
            yield (
                f"On those packs thd's pad rows are {thd.pad_share.mean():.2%} of the tokens, and per_document's "
                f"{unpadded.pad_share.mean():.2%}. Whatever sends or computes whole shards pays that much more. "
                f"gather_kv leaves pad rows behind: in thd it is predicted to send {thd.gather_share.mean():.3f} of a "
                f"full all-gather at a mean imbalance of {thd.work_imbalance.mean():.3f}, and in per_document "
                f"{unpadded.gather_share.mean():.3f} at {unpadded.work_imbalance.mean():.3f}."
            )
