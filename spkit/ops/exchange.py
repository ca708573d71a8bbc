"""The executor: moves q, k and v to the ranks that a plan names, and the output back.

A tensor travels as *cells*, one for each token and head: [batch, rows, heads, dim] -> [rows * heads, batch, dim].
A route has two ends, the shard and the share, and each end lists its cells in the order in which they cross the
wire. A move takes from one end, makes one all-to-all and puts into the other. Its gradient is the move back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spkit.layout.mask import overlap
from spkit.layout.padding import extend
from spkit.layout.plan import Plan, Share
from spkit.ops.transport import Group, all_to_all, stack_ranks, sum_dtype

# Up to this many bytes in a rank's q, k and v, latency rules and they share one all-to-all. Above, sharing would cost
# two more copies and one big fresh buffer.
FUSE_BYTES = 1 << 20


class _Block(NamedTuple):
    """`rows` runs of `width` cells, `stride` apart."""

    first: int
    rows: int
    width: int
    stride: int


class _Selection:
    """Cells picked from a buffer of `source` cells, so that packing is one operator however many ranks there are."""

    def __init__(self, blocks: list[_Block], source: int, device: torch.device) -> None:
        self.blocks, self.source, self.device = blocks, source, device
        *self.starts, self.size = accumulate((block.rows * block.width for block in blocks), initial=0)
        self.is_everything = self.size == source and all(
            block.first == start and block.width == block.stride for block, start in zip(blocks, self.starts)
        )

    def take(self, cells: Tensor) -> Tensor:
        return cells if self.is_everything else cells.index_select(0, self._index)

    def put(self, cells: Tensor) -> Tensor:
        """The transpose of `take`. Every cell is picked at least once, and those picked more often are summed."""
        if self.size == self.source:
            return cells if self.is_everything else cells.index_select(0, self._inverse)
        total = cells.new_zeros((self.source, *cells.shape[1:]), dtype=sum_dtype(cells.dtype))
        return total.index_add_(0, self._index, cells.to(total.dtype)).to(cells.dtype)

    @cached_property
    def _index(self) -> Tensor:
        return self._on_host().to(self.device)

    @cached_property
    def _inverse(self) -> Tensor:
        index = self._on_host()
        return torch.empty_like(index).scatter_(0, index, torch.arange(self.size, device=index.device)).to(self.device)

    def _on_host(self) -> Tensor:
        if self.device.type == "meta" or not self.size:
            return torch.empty(self.size, dtype=torch.int64, device=self.device)
        table = torch.tensor([(*block, start) for block, start in zip(self.blocks, self.starts)], device="cpu")
        first, _, width, stride, start = table.repeat_interleave(table[:, 1] * table[:, 2], 0).unbind(1)
        nth = torch.arange(self.size, device="cpu") - start
        return first + nth // width * stride + nth % width


@dataclass(frozen=True)
class _End:
    cells: _Selection
    splits: list[int]  # how many of them each rank gets, or gives
    # Where the chip has no all-to-all: the same cells, found among all the ranks' other ends once each has been
    # padded to one length and gathered.
    gathered: _Selection | None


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
                out.append(_Block(shard_base + in_shard * heads + theirs.start, rows, len(theirs), heads))
                out_splits[peer] += rows * len(theirs)
                if by_gather:
                    returning.append(_Block(peer * longest_share + in_share * len(theirs), rows, *[len(theirs)] * 2))
            for in_shard, in_share, rows in _pieces(plan.held[peer], shares[rank]):
                back.append(_Block(share_base + in_share * len(mine), rows, len(mine), len(mine)))
                back_splits[peer] += rows * len(mine)
                if by_gather:
                    arriving.append(_Block(peer * longest_shard + in_shard * heads + mine.start, rows, len(mine), heads))

    def end(blocks: list[_Block], size: int, splits: list[int], found: list[_Block], longest: int) -> _End:
        gathered = _Selection(found, ranks * longest, device) if by_gather else None
        return _End(_Selection(blocks, size, device), splits, gathered)

    return (
        end(out, shard_size, out_splits, returning, longest_share),
        end(back, share_size, back_splits, arriving, longest_shard),
    )


def _move(cells: Tensor, source: _End, target: _End, group: Group) -> Tensor:
    if target.gathered:
        longest = target.gathered.source // len(target.splits)
        arrived = target.gathered.take(stack_ranks(extend(cells, longest), group).flatten(0, 1))
    else:
        arrived = all_to_all(source.cells.take(cells), group, source.splits, target.splits)
    return target.cells.put(arrived)


class _Moves(torch.autograd.Function):
    """One node for all the tensors, so that every rank makes the same calls in backward whatever its kernel used."""

    @staticmethod
    def forward(ctx: Any, routes: list[tuple[_End, _End]], group: Group, *buffers: Tensor) -> tuple[Tensor, ...]:
        ctx.routes, ctx.group = routes, group
        return tuple(_move(cells, *route, group) for cells, route in zip(buffers, routes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Moves.apply([route[::-1] for route in ctx.routes], ctx.group, *grads)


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
            (together,) = _Moves.apply([self._route(kinds, q)], self.group, torch.cat(cells))
            moved = together.split([share.size for share in shares])
        else:
            moved = _Moves.apply([self._route(kind, q) for kind in kinds], self.group, *cells)
        return kept + [_from_cells(x, share.row_count, len(share.heads)) for x, share in zip(moved, shares)]

    def collect(self, out: Tensor) -> Tensor:
        """[batch, this rank's rows, its heads, dim] -> [batch, seq/P, heads, dim], with zeros in the pad rows."""
        padding = self.plan.padding
        if self.plan.head_ranks > 1:
            (cells,) = _Moves.apply([self._route("q", out)[::-1]], self.group, _to_cells(out))
            out = _from_cells(cells, padding.real_len(self.rank), self.plan.heads)
        return extend(out, padding.shard_len, dim=1).contiguous()

    def _route(self, kinds: str, like: Tensor) -> tuple[_End, _End]:
        return _route(self.plan, self.rank, kinds, self.by_gather, like.device)
