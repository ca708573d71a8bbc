"""Routes between shards and shares, and differentiable moves along them.

A tensor travels as *cells*, one for each token and head: [batch, rows, heads, dim] -> [rows * heads, batch, dim].
A route has two ends, the shard and the share, and each end lists its cells in the order in which they cross the
wire. A move takes from one end, makes one all-to-all and puts into the other. Its gradient is the move back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.mask import overlap
from spkit.layout.padding import extend
from spkit.layout.plan import Plan, Share
from spkit.ops.selection import Block, Selection
from spkit.ops.transport import Group, stack_ranks, with_rows

# Up to this size, the number of calls and operators decides the time. Above it, copies and fresh buffers do.
SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class _End:
    cells: Selection
    splits: list[int]  # how many of them each rank gets, or gives
    # Where the chip has no all-to-all: the same cells, found among all the ranks' other ends once each has been
    # padded to one length and gathered.
    gathered: Selection | None
    rank: int

    @cached_property
    def own_and_others(self) -> tuple[Selection, Selection]:
        """The cells that stay on this rank, and the rest."""
        cells, first = self.cells, sum(self.splits[: self.rank])
        stays = [first <= start < first + self.splits[self.rank] for start in cells.starts]
        own, others = ([b for b, s in zip(cells.blocks, stays) if s == wanted] for wanted in (True, False))
        return Selection(own, cells.source, cells.device), Selection(others, cells.source, cells.device)


Route = tuple[_End, _End]


def _pieces(held: tuple[range, ...], share: Share) -> Iterator[tuple[int, int, int]]:
    """The rows that a shard and a share have in common, as (first row in the shard, first in the share, count)."""
    in_share = 0
    for rows in share.rows:
        in_shard = 0
        for span in held:
            if both := overlap(span, rows):
                yield in_shard + both.start - span.start, in_share + both.start - rows.start, len(both)
            in_shard += len(span)
        in_share += len(rows)


def _shares(plan: Plan, kind: str) -> tuple[tuple[Share, ...], int]:
    return (plan.queries, plan.heads) if kind == "q" else (plan.keys, plan.kv_heads)


def route(plan: Plan, rank: int, kinds: str, by_gather: bool, device: torch.device) -> Route:
    """The shard's end and the share's end for tensors that travel together: "q", "k" or, say, "qkk"."""
    parts = [_shares(plan, kind) for kind in kinds]
    ranks, real_len = plan.padding.world_size, plan.padding.real_len(rank)
    *shard_bases, shard_size = accumulate((real_len * heads for _, heads in parts), initial=0)
    *share_bases, share_size = accumulate((shares[rank].size for shares, _ in parts), initial=0)
    longest_shard = plan.padding.shard_len * parts[0][1]  # tensors travel alone when they go by all-gather
    longest_share = max(share.size for share in parts[0][0]) if by_gather else 0

    out, back, arriving, returning = [], [], [], []
    out_splits, back_splits = [0] * ranks, [0] * ranks
    for peer in range(ranks):
        for (shares, heads), shard_base, share_base in zip(parts, shard_bases, share_bases):
            theirs, mine = shares[peer].heads, shares[rank].heads
            for in_shard, in_share, rows in _pieces(plan.held[rank], shares[peer]):
                out.append(Block(shard_base + in_shard * heads + theirs.start, rows, len(theirs), heads))
                out_splits[peer] += rows * len(theirs)
                if by_gather:
                    returning.append(Block(peer * longest_share + in_share * len(theirs), rows, *[len(theirs)] * 2))
            for in_shard, in_share, rows in _pieces(plan.held[peer], shares[rank]):
                back.append(Block(share_base + in_share * len(mine), rows, len(mine), len(mine)))
                back_splits[peer] += rows * len(mine)
                if by_gather:
                    arriving.append(Block(peer * longest_shard + in_shard * heads + mine.start, rows, len(mine), heads))

    def end(blocks: list[Block], size: int, splits: list[int], found: list[Block], longest: int) -> _End:
        gathered = Selection(found, ranks * longest, device) if by_gather else None
        return _End(Selection(blocks, size, device), splits, gathered, rank)

    return (
        end(out, shard_size, out_splits, returning, longest_share),
        end(back, share_size, back_splits, arriving, longest_shard),
    )


def _start(cells: Tensor, source: _End, target: _End, group: Group) -> Callable[[], Tensor]:
    """Begin a move, and return the function that finishes it."""
    if gathered := target.gathered:
        everyone = stack_ranks(extend(cells, gathered.source // len(target.splits)), group).flatten(0, 1)
        arrived = gathered.take(everyone)
        return lambda: target.cells.put(arrived)

    arrived = inbox = with_rows(cells, target.cells.size)
    send, receive, rank = list(source.splits), list(target.splits), source.rank
    before, after = sum(receive[:rank]), sum(receive[rank + 1 :])
    # The piece that a rank keeps is better packed straight into place. An all-to-all cannot leave a gap for it, so
    # that works only where it comes first or last.
    bypass = cells.nbytes > SMALL_BYTES and not source.cells.is_everything and not (before and after)
    if bypass:
        inbox = arrived[:before] if before else arrived[receive[rank] :]
        place, send[rank], receive[rank] = arrived[before : before + receive[rank]], 0, 0
    outbox = (source.own_and_others[1] if bypass else source.cells).take(cells).contiguous()
    work = dist.all_to_all_single(inbox, outbox, receive, send, group=group, async_op=True)
    if bypass:
        source.own_and_others[0].take(cells, out=place)

    def finish() -> Tensor:
        work.wait()
        return target.cells.put(arrived)

    return finish


def move(routes: list[Route], outward: bool, group: Group, *buffers: Tensor) -> tuple[Tensor, ...]:
    """Each buffer along its route: outward from shards to shares, or back."""
    if torch.is_grad_enabled() and any(cells.requires_grad for cells in buffers):
        return _Move.apply(routes, outward, group, *buffers)
    if outward:  # one tensor is packed while another travels. On the way back that would only cost memory.
        moves = [_start(cells, shard, share, group) for cells, (shard, share) in zip(buffers, routes)]
        return tuple(finish() for finish in moves)
    return tuple(_start(cells, share, shard, group)() for cells, (shard, share) in zip(buffers, routes))


class _Move(torch.autograd.Function):
    """One node for all the tensors, so that every rank makes the same calls in backward whatever its kernel used."""

    @staticmethod
    def forward(ctx: Any, routes: list[Route], outward: bool, group: Group, *buffers: Tensor) -> Any:
        ctx.reverse = routes, not outward, group
        return move(routes, outward, group, *buffers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *move(*ctx.reverse, *grads)
