"""How ranks work out right answers together. All of it travels between CPUs, so it works whatever the chip lacks."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from spkit.ops.groups import Group, rank_and_size
from spkit.oracle.comparison import Expected
from spkit.ranks.devices import on_first_rank

Answers = TypeVar("Answers")


def stacked(x: Tensor, group: Group) -> Tensor:
    """[...] -> [P, ...], every rank's."""
    x, size = x.detach().cpu().contiguous(), rank_and_size(group)[1]
    if size == 1:
        return x[None]
    everyones = x.new_empty((size, *x.shape))
    dist.all_gather(list(everyones), x, group=group)
    return everyones


def pass_on(rows: Tensor, step: int, group: Group) -> Tensor:
    """Sends rows to the rank `step` places on, and returns those that came from as many places back."""
    rows, (rank, size) = rows.detach().cpu().contiguous(), rank_and_size(group)
    if step == 0:
        return rows
    counts = stacked(torch.tensor([len(rows)]), group).flatten().tolist()
    send, receive = [0] * size, [0] * size
    send[(rank + step) % size], receive[rank - step] = len(rows), counts[rank - step]
    arrived = rows.new_empty((sum(receive), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows, receive, send, group=group)
    return arrived


def solved_once(kept: dict[int, Answers], solve: Callable[[], Answers], group: Group) -> Answers:
    """`solve` takes all the group's ranks, so where one has not kept its answers, they all start again."""
    rank = rank_and_size(group)[0]
    if stacked(torch.tensor([rank not in kept], dtype=torch.uint8), group).any():
        kept[rank] = solve()
    return kept[rank]


def widest(expected: list[Expected], group: Group) -> list[Expected]:
    """Each rank has measured tolerances on rows of its own, if it has any. The largest of each holds for them all."""
    mine = [(each.tolerance or 0.0, *each.row_tolerances) for each in expected]
    largest = on_first_rank(lambda by_rank: np.max(list(filter(None, by_rank)), axis=0).tolist(), mine, group)
    return [
        replace(each, tolerance=None if each.tolerance is None else absolute, row_tolerances=tuple(by_row))
        for each, (absolute, *by_row) in zip(expected, largest)
    ]
