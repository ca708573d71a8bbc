"""The executor: moves q, k and v to the ranks that a plan names, and the output back.

A tensor travels as *cells*, one for each token and head: [batch, rows, heads, dim] -> [rows * heads, batch, dim].
A route has two ends, the shard and the share, and each end lists its cells in the order in which they cross the
wire. A move takes from one end, makes one all-to-all and puts into the other. Its gradient is the move back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.mask import overlap
from spkit.layout.padding import extend
from spkit.layout.plan import Plan, Share
from spkit.ops.selection import Block, Selection
from spkit.ops.transport import Group, stack_ranks

# Up to this many bytes in a rank's q, k and v, latency rules and they share one all-to-all. Above, sharing would cost
# two more copies and one big fresh buffer.
FUSE_BYTES = 1 << 20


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


@lru_cache(maxsize=16)
def _route(plan: Plan, rank: int, kinds: str, by_gather: bool, device: torch.device) -> tuple[_End, _End]:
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

    arrived = inbox = cells.new_empty((target.cells.size, *cells.shape[1:]))
    send, receive, rank = list(source.splits), list(target.splits), source.rank
    before, after = sum(receive[:rank]), sum(receive[rank + 1 :])
    # The piece that a rank keeps is better packed straight into place. An all-to-all cannot leave a gap for it, so
    # that works only where it comes first or last.
    bypass = not source.cells.is_everything and not (before and after)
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


class _Moves(torch.autograd.Function):
    """One node for all the tensors, so that every rank makes the same calls in backward whatever its kernel used."""

    @staticmethod
    def forward(ctx: Any, routes: list[tuple[_End, _End]], outward: bool, group: Group, *buffers: Tensor) -> Any:
        ctx.reverse = routes, not outward, group
        ends = routes if outward else [(share, shard) for shard, share in routes]
        moves = (_start(cells, source, target, group) for cells, (source, target) in zip(buffers, ends))
        # On the way out, one tensor is packed while another travels. On the way back that would only cost memory.
        return tuple(finish() for finish in (list(moves) if outward else moves))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Moves.apply(*ctx.reverse, *grads)


def _to_cells(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(0, 1)


def _from_cells(cells: Tensor, rows: int, heads: int) -> Tensor:
    return cells.transpose(0, 1).unflatten(1, (rows, heads))


@dataclass(frozen=True)
class Exchange:
    plan: Plan
    rank: int
    group: Group
    by_gather: bool

    def spread(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """[batch, seq/P, heads, dim] -> [batch, this rank's rows, its heads, dim]"""
        plan, real_len = self.plan, self.plan.padding.real_len(self.rank)
        small = q.nbytes + k.nbytes + v.nbytes <= FUSE_BYTES
        tensors = [x if real_len == x.size(1) else x[:, :real_len] for x in (q, k, v)]
        # Teams of one keep their queries, and a lone rank keeps everything.
        kinds = "qkk" if plan.head_ranks > 1 else "kk" if plan.padding.world_size > 1 else ""
        if not kinds:
            return tensors
        kept, cells = tensors[: -len(kinds)], [_to_cells(x) for x in tensors[-len(kinds) :]]
        shares = [_shares(plan, kind)[0][self.rank] for kind in kinds]
        if small and q.size(3) == v.size(3) and not self.by_gather:
            (together,) = _Moves.apply([self._route(kinds, q)], True, self.group, torch.cat(cells))
            moved = together.split([share.size for share in shares])
        else:
            moved = _Moves.apply([self._route(kind, q) for kind in kinds], True, self.group, *cells)
        return kept + [_from_cells(x, share.row_count, len(share.heads)) for x, share in zip(moved, shares)]

    def collect(self, out: Tensor) -> Tensor:
        """[batch, this rank's rows, its heads, dim] -> [batch, seq/P, heads, dim], with zeros in the pad rows."""
        padding = self.plan.padding
        if self.plan.head_ranks > 1:
            (cells,) = _Moves.apply([self._route("q", out)], False, self.group, _to_cells(out))
            out = _from_cells(cells, padding.real_len(self.rank), self.plan.heads)
        return extend(out, padding.shard_len, dim=1).contiguous()

    def _route(self, kinds: str, like: Tensor) -> tuple[_End, _End]:
        return _route(self.plan, self.rank, kinds, self.by_gather, like.device)
