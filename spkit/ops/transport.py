"""The transport: pieces of each rank's buffer go to other ranks by all-to-all, or by all-gather where there is none.

A buffer is a row of vectors along dimension 0. Attention's are [tokens * heads, batch, dim].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import first_supported
from spkit.layout.padding import extend
from spkit.ops.groups import Group, chip_of, place, stack_ranks, with_rows
from spkit.ops.selection import Piece, Selection

# Up to this size, the number of calls and operators decides the time. Above it, copies and fresh buffers do.
SMALL_BYTES = 1 << 20


class Transfer(NamedTuple):
    peer: int
    source: Piece  # in the sender's buffer
    target: Piece  # in the receiver's


class Buffer(NamedTuple):
    """In vectors."""

    size: int  # on this rank
    largest: int  # on any rank. An all-gather pads every rank's to this.
    all_travel: bool = True  # each vector is in some transfer


class Link(NamedTuple):
    """This rank, in its group."""

    rank: int
    ranks: int
    device: torch.device
    by_gather: bool


@dataclass(frozen=True, eq=False)
class Route:
    """What this rank sends and receives in one exchange, in order of peer. It is its own peer for what it keeps."""

    link: Link
    source: Buffer
    target: Buffer
    outgoing: list[Transfer]
    incoming: list[Transfer]

    def start(self, source: Tensor, group: Group) -> Callable[[], Tensor]:
        """Begin to send, and return the function that waits for the target buffer."""
        if self.link.by_gather:
            everyone = stack_ranks(extend(source, self.source.largest), group).flatten(0, 1)
            arrived = self._among_gathered.pack(everyone)
            return lambda: self._place(arrived)

        rank, send, receive = self.link.rank, self._counts(self.outgoing), self._counts(self.incoming)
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

        return Route(self.link, self.target, self.source, turned(self.incoming), turned(self.outgoing))

    @staticmethod
    def joined(routes: Sequence["Route"]) -> "Route":
        """One all-to-all for buffers that lie end to end. Only this rank's own pieces are kept right."""
        outgoing, incoming, source_size, target_size = [], [], 0, 0
        for route in routes:
            outgoing += [Transfer(peer, source.shifted(source_size), target) for peer, source, target in route.outgoing]
            incoming += [Transfer(peer, source, target.shifted(target_size)) for peer, source, target in route.incoming]
            source_size, target_size = source_size + route.source.size, target_size + route.target.size
        return Route(
            routes[0].link,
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
        counts = [0] * self.link.ranks
        for peer, piece, _ in transfers:
            counts[peer] += piece.size
        return counts

    def _of_source(self, transfers: list[Transfer]) -> Selection:
        return Selection([transfer.source for transfer in transfers], self.source.size, self.link.device)

    @cached_property
    def _sent(self) -> Selection:
        return self._of_source(self.outgoing)

    @cached_property
    def _kept(self) -> Selection:
        return self._of_source([transfer for transfer in self.outgoing if transfer.peer == self.link.rank])

    @cached_property
    def _sent_away(self) -> Selection:
        return self._of_source([transfer for transfer in self.outgoing if transfer.peer != self.link.rank])

    @cached_property
    def _received(self) -> Selection:
        return Selection([transfer.target for transfer in self.incoming], self.target.size, self.link.device)

    @cached_property
    def _among_gathered(self) -> Selection:
        pieces = [source.shifted(peer * self.source.largest) for peer, source, _ in self.incoming]
        return Selection(pieces, self.link.ranks * self.source.largest, self.link.device)


def swap_parts(parts: Tensor, group: Group) -> Tensor:
    """[P, ...] -> [P, ...]: part r goes to rank r, and part r of the result comes from it."""
    return _swap_route(_link(parts, group)).start(parts, group)()


def gather_among(x: Tensor, peers: range, group: Group) -> Tensor:
    """[...] -> [peers, ...]. The whole group calls it, which saves a communicator: 400 MB on an NPU."""
    return _team_route(_link(x, group), peers).start(x[None], group)()


def _link(x: Tensor, group: Group) -> Link:
    rank, ranks = place(group)
    way = first_supported(chip_of(x.device.type), ("all_to_all", "all_gather"), x.dtype, ranks)
    return Link(rank, ranks, x.device, way == "all_gather")


@lru_cache(maxsize=16)
def _swap_route(link: Link) -> Route:
    outgoing = [Transfer(peer, Piece(peer), Piece(link.rank)) for peer in range(link.ranks)]
    incoming = [Transfer(peer, Piece(link.rank), Piece(peer)) for peer in range(link.ranks)]
    return Route(link, Buffer(link.ranks, link.ranks), Buffer(link.ranks, link.ranks), outgoing, incoming)


@lru_cache(maxsize=16)
def _team_route(link: Link, peers: range) -> Route:
    outgoing = [Transfer(peer, Piece(0), Piece(peers.index(link.rank))) for peer in peers]
    incoming = [Transfer(peer, Piece(0), Piece(nth)) for nth, peer in enumerate(peers)]
    return Route(link, Buffer(1, 1), Buffer(len(peers), len(peers)), outgoing, incoming)
