"""The schedule: one rank's part of a plan, as exchanges between shards and tiles, and the kernel's calls."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.padding import concat
from spkit.layout.plan import Plan, Share
from spkit.layout.problem import Problem
from spkit.layout.spans import Spans, count, intersection
from spkit.ops import transport
from spkit.ops.blocks import Block, Visible, blocks_for, visible_keys
from spkit.ops.groups import Group
from spkit.ops.kernels import has_flash_attention, kernel_for
from spkit.ops.transport import Buffer, Piece, RankInGroup, Route, Transfer


class Move(NamedTuple):
    """How one tensor travels, and its [rows, heads] at either end."""

    route: Route
    source_shape: tuple[int, int]
    target_shape: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Exchange:
    """Tensors [batch, rows, heads, dim] that travel at the same time. One without a move stays where it is."""

    moves: Sequence[Move | None]
    together: bool = False  # in one all-to-all, for two more copies
    overlapped: bool = True  # one tensor is packed while another travels

    def send(self, tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
        if self.overlapped or self._joined:
            return self.start(tensors, group)()
        return [Exchange([move]).send([x], group)[0] for x, move in zip(tensors, self.moves)]

    def start(self, tensors: Sequence[Tensor], group: Group) -> Callable[[], list[Tensor]]:
        """Begin to send, and return the function that waits for what arrives."""
        moves = {index: move for index, move in enumerate(self.moves) if move}
        buffers, results = [_to_vectors(tensors[index]) for index in moves], list(tensors)
        if self._joined:
            waits = [self._joined.start(concat(buffers), group)]
        else:
            waits = [move.route.start(buffer, group) for move, buffer in zip(moves.values(), buffers)]

        def wait() -> list[Tensor]:
            arrived: Sequence[Tensor] = [each() for each in waits]
            if self._joined:
                arrived = arrived[0].split_with_sizes([move.route.target.size for move in moves.values()])
            for (index, move), vectors in zip(moves.items(), arrived):
                results[index] = _from_vectors(vectors, *move.target_shape)
            return results

        return wait

    @cached_property
    def back(self) -> "Exchange":
        """From tiles to shards. Tiles are the larger, so to overlap their tensors would only cost memory."""
        moves = [move and Move(move.route.back, move.target_shape, move.source_shape) for move in self.moves]
        return Exchange(moves, self.together, not self.overlapped)

    @cached_property
    def _joined(self) -> Route | None:
        travelling = [move.route for move in self.moves if move]
        return Route.joined(travelling) if self.together and len(travelling) > 1 else None


def _to_vectors(x: Tensor) -> Tensor:
    """[batch, rows, heads, dim] -> [rows * heads, batch, dim]"""
    batch, rows, heads, dim = x.shape
    return x.reshape(rows * heads, 1, dim) if batch == 1 else x.flatten(1, 2).transpose(0, 1)


def _from_vectors(vectors: Tensor, rows: int, heads: int) -> Tensor:
    _, batch, dim = vectors.shape
    return (vectors if batch == 1 else vectors.transpose(0, 1)).view(batch, rows, heads, dim)


class Schedule:
    """It holds only what follows from its arguments, so all layers of a model use the same one.

    "kv" is [k, v], or [k] alone where the values are a latent's first channels.
    """

    def __init__(self, problem: Problem, plan: Plan, rank: int, device: torch.device) -> None:
        self.problem, self.plan, self.rank = problem, plan, rank
        self.kernel = kernel_for(problem.geometry, problem.dtype, device, problem.chip)
        self.real_len = count(plan.held[rank])
        self._me = RankInGroup(rank, plan.padding.world_size, device, problem.by_gather)
        self.kv_tensors = 1 if problem.latent else 2

        geometry, shard_tokens = problem.geometry, problem.batch * plan.padding.shard_len
        channels = geometry.heads * geometry.head_dim + geometry.kv_heads * problem.kv_channels
        is_small = shard_tokens * channels * DTYPE_BYTES[problem.dtype] <= transport.SMALL_BYTES
        is_one_width = problem.latent or geometry.head_dim == geometry.v_dim
        self._together = is_small and is_one_width and not problem.by_gather

    @cached_property
    def real_rows(self) -> slice | Tensor:
        """Of this rank's shard, as an index."""
        with torch.inference_mode(False):  # a later call may train, and autograd must then save the index
            rows = self.plan.padding.real_rows(self.rank)
            return rows if isinstance(rows, slice) else rows.to(self._me.device)

    @cached_property
    def spread(self) -> Exchange:
        """q and the first step's kv, from shards to tiles."""
        return Exchange([self._queries, *[self._keys(0)] * self.kv_tensors], self._together)

    @cached_property
    def later_keys(self) -> list[Exchange]:
        """The kv of a ring's other steps."""
        return [Exchange([self._keys(step)] * self.kv_tensors, self._together) for step in range(1, self.plan.steps)]

    @cached_property
    def like_queries(self) -> Exchange:
        """One tensor with a vector for each query, from shards to tiles."""
        return Exchange([self._queries])

    @cached_property
    def partial_results(self) -> Exchange:
        """From tiles to shards, one below the other: [batch, key_ranks * rows, heads, dim]"""
        return Exchange([self._query_move(self.plan.key_ranks)]).back

    @property
    def has_whole_rows(self) -> bool:
        """Whether each query meets all its keys in one step on one rank, so that no results need to be merged."""
        return self.plan.steps == 1 and self.plan.key_ranks == 1

    @cached_property
    def suits_torch(self) -> bool:
        """Whether one call without a mask tensor covers the tile, and torch is sure to have a fused kernel for it.

        Its own choice may then be cuDNN's, which is faster than those that return an LSE.
        """
        geometry, dtype = self.problem.geometry, getattr(torch, self.problem.dtype)
        if not (self.has_whole_rows and has_flash_attention(dtype, geometry.head_dim, geometry.v_dim, self._me.device)):
            return False
        rows, keys = (slice(0, tiles[self.rank].row_count) for tiles in (self.plan.queries, self.plan.keys))
        are_whole = [block.rows == rows and block.keys == keys and not block.visible for block in self.blocks[0]]
        return bool(are_whole) and all(are_whole)

    def visible(self, step: int) -> Visible:
        plan = self.plan
        return visible_keys(plan.queries[self.rank].rows, plan.keys_in_step(self.rank, step).rows, plan.mask)

    @cached_property
    def blocks(self) -> list[list[Block]]:
        """By step, the kernel's calls. Meta tensors need none, and a million tokens would be thousands."""
        if self._me.device.type == "meta":
            return [[]] * self.plan.steps
        queries_per_kv_head = self.plan.queries_per_kv_head(self.rank)
        return [blocks_for(self.visible(step), queries_per_kv_head, self.kernel) for step in range(self.plan.steps)]

    @cached_property
    def _queries(self) -> Move | None:
        return self._query_move(1) if self.plan.moves_queries else None

    def _query_move(self, copies: int) -> Move:
        plan = self.plan
        size = plan.head_ranks * plan.key_ranks
        row = range(self.rank - self.rank % size, self.rank - self.rank % size + size)
        largest = max(share.size for share in plan.queries) if self._me.by_gather else 0
        return self._move(plan.queries.__getitem__, plan.heads, row, row, largest, copies)

    def _keys(self, step: int) -> Move | None:
        plan, my_group = self.plan, self.rank // self.plan.head_ranks
        receivers = plan.group_ranks(my_group + step) if plan.ring else range(self._me.ranks)
        senders = plan.group_ranks(my_group - step) if plan.ring else receivers
        if step == 0 and len(senders) == 1:
            return None
        largest = max(share.size for share in plan.keys) if self._me.by_gather else 0
        tile_of = partial(plan.keys_in_step, step=step)
        return self._move(tile_of, plan.kv_heads, receivers, senders, largest, may_skip_rows=step > 0)

    def _move(
        self,
        tile_of: Callable[[int], Share],
        heads: int,
        receivers: Iterable[int],
        senders: Iterable[int],
        largest_tile: int,
        copies: int = 1,
        may_skip_rows: bool = False,
    ) -> Move:
        """From shards of `heads` heads to tiles. With `copies` of the shard, each column of groups has its own."""
        held, rank, tile = self.plan.held, self.rank, tile_of(self.rank)

        def transfers(peer: int, shard: _Rows, receiver: int, tile: _Rows, tile_heads: range) -> Iterator[Transfer]:
            copy = receiver // self.plan.head_ranks % copies
            for span in intersection(shard.spans, tile.spans):
                shard_row, tile_row = copy * shard.count + shard.row_of(span.start), tile.row_of(span.start)
                source = Piece(shard_row * heads + tile_heads.start, len(span), len(tile_heads), heads)
                yield Transfer(peer, source, Piece(tile_row * len(tile_heads), len(span), *[len(tile_heads)] * 2))

        my_shard, my_tile = _Rows(held[rank]), _Rows(tile.rows)
        outgoing: list[Transfer] = []
        incoming: list[Transfer] = []
        for peer in receivers:
            theirs = tile_of(peer)
            outgoing += transfers(peer, my_shard, peer, _Rows(theirs.rows), theirs.heads)
        for peer in senders:
            incoming += transfers(peer, _Rows(held[peer]), rank, my_tile, tile.heads)

        rows = copies * self.real_len
        shard = Buffer(rows * heads, copies * self.plan.padding.shard_len * heads, all_travel=not may_skip_rows)
        route = Route(self._me, shard, Buffer(tile.size, largest_tile), outgoing, incoming)
        return Move(route, (rows, heads), (tile.row_count, len(tile.heads)))


class _Rows:
    """Tokens, as the rows of a tensor."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        *self._first_rows, self.count = accumulate(map(len, spans), initial=0)

    def row_of(self, token: int) -> int:
        nth = bisect_right(self.spans, token, key=lambda span: span.start) - 1
        return self._first_rows[nth] + token - self.spans[nth].start
