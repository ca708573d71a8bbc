"""The transport: pieces of each rank's buffer go to other ranks by all-to-all, or by all-gather where there is none.

A buffer is a row of vectors along dimension 0. Attention's are [tokens * heads, batch, dim].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.padding import extend
from spkit.ops.groups import Group, lacks_all_to_all, rank_and_size, stack_ranks, sum_dtype, with_rows
from spkit.ops.ulysses import swap_parts as swap_parts  # a released notebook imports it from here

# Up to this size, the number of calls and operators decides the time. Above it, copies and fresh buffers do.
SMALL_BYTES = 1 << 20


class Piece(NamedTuple):
    """Some heads of some tokens, in a buffer that has a vector for each token and head."""

    first: int  # vector
    tokens: int = 1
    heads: int = 1
    stride: int = 1  # the heads that the buffer has for each token

    @property
    def size(self) -> int:
        return self.tokens * self.heads

    def shifted(self, vectors: int) -> "Piece":
        return Piece(self.first + vectors, *self[1:])


class Selection:
    """Pieces, in order, picked along dimension 0 of a buffer of `buffer_size` vectors."""

    def __init__(self, pieces: list[Piece], buffer_size: int, device: torch.device) -> None:
        self.pieces, self.buffer_size, self.device = pieces, buffer_size, device
        *self._starts, self.size = accumulate((piece.size for piece in pieces), initial=0)
        self.is_whole_buffer = self.size == buffer_size and all(
            piece.first == start and piece.heads == piece.stride for piece, start in zip(pieces, self._starts)
        )
        # Vectors that always go together are indexed as one bundle, which makes for longer copies and a shorter index.
        self._bundle = gcd(buffer_size, *(n for piece in pieces for n in (piece.first, piece.heads, piece.stride))) or 1

    def pack(self, buffer: Tensor) -> Tensor:
        if self.is_whole_buffer:
            return buffer
        return self._bundled(buffer).index_select(0, self._index).flatten(0, 1)

    def pack_into(self, packed: Tensor, buffer: Tensor) -> None:
        """Not for an NPU, whose index_select leaves a view unwritten, without an error, for input in the NZ format."""
        torch.index_select(self._bundled(buffer), 0, self._index, out=self._bundled(packed))

    def unpack(self, packed: Tensor) -> Tensor:
        """The reverse of `pack`, where that picks each vector just once."""
        if self.is_whole_buffer:
            return packed
        return self._bundled(packed).index_select(0, self._inverse).flatten(0, 1)

    def add_up(self, packed: Tensor) -> Tensor:
        """The gradient of `pack`: vectors picked more than once are summed, and those never picked are 0."""
        total = packed.new_zeros((self.buffer_size, *packed.shape[1:]), dtype=sum_dtype(packed.dtype))
        self._bundled(total).index_add_(0, self._index, self._bundled(packed).to(total.dtype))
        return total.to(packed.dtype)

    def _bundled(self, vectors: Tensor) -> Tensor:
        return vectors.view(vectors.size(0) // self._bundle, self._bundle, *vectors.shape[1:])

    @cached_property
    def _index(self) -> Tensor:
        return self._build_index().to(self.device)

    @cached_property
    def _inverse(self) -> Tensor:
        index = self._build_index()
        return torch.empty_like(index).scatter_(0, index, torch.arange(len(index), device=index.device)).to(self.device)

    def _build_index(self) -> Tensor:
        if self.device.type == "meta" or not self.size:
            return torch.empty(self.size // self._bundle, dtype=torch.int64, device=self.device)
        table = [(p.first, p.heads, p.stride, start, p.size) for p, start in zip(self.pieces, self._starts)]
        bundles = torch.tensor(table, device="cpu") // self._bundle
        first, heads, stride, start, _ = bundles.repeat_interleave(bundles[:, -1], 0).unbind(1)
        nth = torch.arange(len(start), device="cpu") - start
        return first + nth // heads * stride + nth % heads


class Transfer(NamedTuple):
    peer: int
    source: Piece  # in the sender's buffer
    target: Piece  # in the receiver's


class Buffer(NamedTuple):
    """In vectors."""

    size: int  # on this rank
    largest: int  # on any rank. An all-gather pads every rank's to this.
    all_travel: bool = True  # each vector is in some transfer


class RankInGroup(NamedTuple):
    """This rank, in its group."""

    rank: int
    ranks: int
    device: torch.device
    by_gather: bool


@dataclass(frozen=True, eq=False)
class Route:
    """What this rank sends and receives in one exchange, in order of peer. It is its own peer for what it keeps."""

    me: RankInGroup
    source: Buffer
    target: Buffer
    outgoing: list[Transfer]
    incoming: list[Transfer]

    def start(self, source: Tensor, group: Group) -> Callable[[], Tensor]:
        """Begin to send, and return the function that waits for the target buffer."""
        if self.me.by_gather:
            everyone = stack_ranks(extend(source, self.source.largest), group).flatten(0, 1)
            arrived = self._among_gathered.pack(everyone)
            return lambda: self._place(arrived)

        rank, send, receive = self.me.rank, self._counts(self.outgoing), self._counts(self.incoming)
        arrived = inbox = with_rows(source, sum(receive))
        # The CPU gains by packing what a rank keeps straight into place. An all-to-all cannot leave a gap for that,
        # so it works only where it comes first or last.
        before, kept, after = sum(receive[:rank]), receive[rank], sum(receive[rank + 1 :])
        is_large = source.is_cpu and source.nbytes > SMALL_BYTES
        bypass = is_large and kept and not self._sent.is_whole_buffer and not (before and after)
        if bypass:
            inbox = arrived[:before] if before else arrived[kept:]
            send[rank] = receive[rank] = 0
        outbox = (self._sent_away if bypass else self._sent).pack(source).contiguous()
        work = dist.all_to_all_single(inbox, outbox, receive, send, group=group, async_op=True)
        if bypass:
            self._kept.pack_into(arrived[before : before + kept], source)

        def wait() -> Tensor:
            work.wait()
            return self._place(arrived)

        return wait

    @cached_property
    def back(self) -> "Route":
        """The same transfers the other way, as gradients go."""

        def turned(transfers: list[Transfer]) -> list[Transfer]:
            return [Transfer(peer, target, source) for peer, source, target in transfers]

        return Route(self.me, self.target, self.source, turned(self.incoming), turned(self.outgoing))

    @staticmethod
    def joined(routes: Sequence["Route"]) -> "Route":
        """One all-to-all for buffers that lie end to end. Only this rank's own pieces are kept right."""
        outgoing, incoming, source_size, target_size = [], [], 0, 0
        for route in routes:
            outgoing += [Transfer(peer, source.shifted(source_size), target) for peer, source, target in route.outgoing]
            incoming += [Transfer(peer, source, target.shifted(target_size)) for peer, source, target in route.incoming]
            source_size, target_size = source_size + route.source.size, target_size + route.target.size
        return Route(
            routes[0].me,
            Buffer(source_size, 0, all(route.source.all_travel for route in routes)),
            Buffer(target_size, 0, all(route.target.all_travel for route in routes)),
            sorted(outgoing, key=lambda transfer: transfer.peer),
            sorted(incoming, key=lambda transfer: transfer.peer),
        )

    def _place(self, arrived: Tensor) -> Tensor:
        if self.target.all_travel and len(arrived) == self.target.size:
            return self._received.unpack(arrived)
        return self._received.add_up(arrived)

    def _counts(self, transfers: list[Transfer]) -> list[int]:
        counts = [0] * self.me.ranks
        for peer, piece, _ in transfers:
            counts[peer] += piece.size
        return counts

    def _of_source(self, transfers: list[Transfer]) -> Selection:
        return Selection([transfer.source for transfer in transfers], self.source.size, self.me.device)

    @cached_property
    def _sent(self) -> Selection:
        return self._of_source(self.outgoing)

    @cached_property
    def _kept(self) -> Selection:
        return self._of_source([transfer for transfer in self.outgoing if transfer.peer == self.me.rank])

    @cached_property
    def _sent_away(self) -> Selection:
        return self._of_source([transfer for transfer in self.outgoing if transfer.peer != self.me.rank])

    @cached_property
    def _received(self) -> Selection:
        return Selection([transfer.target for transfer in self.incoming], self.target.size, self.me.device)

    @cached_property
    def _among_gathered(self) -> Selection:
        pieces = [source.shifted(peer * self.source.largest) for peer, source, _ in self.incoming]
        return Selection(pieces, self.me.ranks * self.source.largest, self.me.device)


def gather_among(x: Tensor, peers: range, group: Group) -> Tensor:
    """[...] -> [peers, ...]. The whole group calls it, which saves a communicator: 400 MB on an NPU."""
    rank, size = rank_and_size(group)
    return _route_among(RankInGroup(rank, size, x.device, lacks_all_to_all(x, size)), peers).start(x[None], group)()


@lru_cache(maxsize=16)
def _route_among(me: RankInGroup, peers: range) -> Route:
    outgoing = [Transfer(peer, Piece(0), Piece(peers.index(me.rank))) for peer in peers]
    incoming = [Transfer(peer, Piece(0), Piece(nth)) for nth, peer in enumerate(peers)]
    return Route(me, Buffer(1, 1), Buffer(len(peers), len(peers)), outgoing, incoming)
