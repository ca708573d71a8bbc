"""How S tokens lie on P ranks. All padding arithmetic is here."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from spkit.errors import one_of, whole
from spkit.layout import balance
from spkit.layout.mask import Mask
from spkit.layout.spans import Spans, count
from spkit.text.display import html_table, spans_text

if TYPE_CHECKING:
    from torch import Tensor

ORDERS = ("contiguous", "zigzag")
DOCUMENT_ORDERS = ("per_document", "balanced", "thd")  # these depend on the documents' lengths
ALL_ORDERS = ORDERS + DOCUMENT_ORDERS


@dataclass(frozen=True)
class PadRows:
    """Among a rank's spans, so many pad rows."""

    rows: int

    def __len__(self) -> int:
        return self.rows


class Layout:
    """Any placement of tokens on ranks: for each rank, rising ranges of global positions.

    Shards are padded at the end to the longest. Pad rows may lie inside a shard too, as those of `thd` do. Wherever
    they lie, they count as positions from `seq_len` on. So the padded sequence is a row of chunks, first of tokens and
    then of pad rows, and a shard is a list of chunks.
    """

    seq_len: int
    world_size: int
    _padded_bounds: tuple[int, ...] = ()

    def __init__(
        self, spans_by_rank: Iterable[Iterable[Any]], seq_len: int | None = None, name: str = "custom"
    ) -> None:
        shards = [_rising(spans, rank) for rank, spans in enumerate(spans_by_rank)]
        real = [
            (run.start, run.stop, rank) for rank, runs in enumerate(shards) for run in runs if isinstance(run, range)
        ]
        self.seq_len, self.world_size, self._name = _covered(sorted(real), seq_len), len(shards), name
        self._shard_len = max(sum(map(len, runs)) for runs in shards)

        chunks, padded_len = [], self.seq_len  # the start, stop and rank of each, shard after shard
        for rank, runs in enumerate(shards):
            for run in (*runs, PadRows(self._shard_len - sum(map(len, runs)))):
                if isinstance(run, range):
                    chunks.append((run.start, run.stop, rank))
                elif run.rows:
                    chunks.append((padded_len, padded_len + run.rows, rank))
                    padded_len += run.rows
        # What a custom operator takes in the layout's place. torch.compile reads an array as a tensor.
        self.table = np.array(chunks, dtype=np.int64)
        self._key = (self.seq_len, self.table.tobytes())

        self._edges = [*sorted(start for start, _, _ in chunks), padded_len]
        chunk_at = {start: chunk for chunk, start in enumerate(self._edges)}
        self._ranks = {chunk_at[start]: rank for start, _, rank in chunks}
        self._chunks_held: list[list[int]] = [[] for _ in shards]
        for start, _, rank in chunks:
            self._chunks_held[rank].append(chunk_at[start])

    @staticmethod
    def per_document(cu_seqlens: Iterable[int], world_size: int) -> Layout:
        """Zigzag within each document. Remainders are dealt out, so no document is padded."""
        spans = balance.per_document(_bounds(cu_seqlens), whole("world_size", world_size))
        return Layout(spans, name="per_document")

    @staticmethod
    def balanced(cu_seqlens: Iterable[int], world_size: int, causal: bool = True) -> Layout:
        """At most ceil(S/P) tokens a rank, even attention work, and then few K/V rows to send. It is deterministic."""
        spans = balance.balanced(_bounds(cu_seqlens), whole("world_size", world_size), bool(causal))
        return Layout(spans, name="balanced")

    @staticmethod
    def thd(cu_seqlens: Iterable[int], world_size: int) -> Layout:
        """Megatron's packed format. Each document is padded to a multiple of 2P, and rank r holds its chunks r, 2P-1-r.

        `cu_seqlens` are the bounds without padding. A shard holds its two chunks of one document after another, so
        pad rows lie inside it.
        """
        bounds, chunk_count = _bounds(cu_seqlens, keep_empty=True), 2 * whole("world_size", world_size)
        shards: list[list[range | PadRows]] = [[] for _ in range(chunk_count // 2)]
        padded_lens = []
        for start, stop in pairwise(bounds):
            chunk_len = (stop - start + chunk_count - 1) // chunk_count
            padded_lens.append(chunk_len * chunk_count)
            for chunk in range(chunk_count):
                tokens = range(start, stop)[chunk * chunk_len : (chunk + 1) * chunk_len]
                shards[min(chunk, chunk_count - 1 - chunk)] += [tokens, PadRows(chunk_len - len(tokens))]
        layout = Layout(shards, name="thd")
        layout._padded_bounds = (0, *accumulate(padded_lens))
        return layout

    @property
    def cu_seqlens_padded(self) -> list[int] | None:
        """Of a `thd` layout, the documents' global bounds with each one's pad rows counted in. Of any other, None."""
        return list(self._padded_bounds) or None

    @property
    def order(self) -> str | Layout:
        """What to pass as `order=` for this layout."""
        return self

    @property
    def name(self) -> str:
        return self._name

    @property
    def shard_len(self) -> int:
        return self._shard_len

    @property
    def padded_len(self) -> int:
        return self.shard_len * self.world_size

    @property
    def pad_len(self) -> int:
        return self.padded_len - self.seq_len

    def _edge(self, chunk: int) -> int:
        """The position at which a chunk starts, and the one before it stops."""
        return self._edges[chunk]

    def _chunks_of(self, rank: int) -> Sequence[int]:
        return self._chunks_held[rank]

    def _rank_with(self, chunk: int) -> int:
        return self._ranks[chunk]

    @property
    def _chunk_count(self) -> int:
        return len(self._edges) - 1

    def _chunks(self, rank: int) -> Sequence[int]:
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}.")
        return self._chunks_of(rank)

    def spans(self, rank: int) -> Spans:
        """The real tokens that `rank` holds, as runs of global positions."""
        runs = (range(self._edge(chunk), min(self._edge(chunk + 1), self.seq_len)) for chunk in self._chunks(rank))
        return tuple(run for run in runs if run)

    def real_len(self, rank: int) -> int:
        return count(self.spans(rank))

    def real_rows(self, rank: int) -> slice | Tensor:
        """The index of the real rows of `rank`'s shard. Where they come first it is a slice, which copies nothing."""
        import torch

        chunks = self._chunks(rank)
        if list(chunks) == sorted(chunks):
            return slice(0, self.real_len(rank))
        is_real = np.repeat([self._edge(chunk) < self.seq_len for chunk in chunks], self._lengths(chunks))
        return torch.from_numpy(np.flatnonzero(is_real))

    def holder(self, token: int) -> tuple[int, int]:
        """The rank that holds a token, and its row in that rank's shard. Pad rows count as tokens from `seq_len` on."""
        if not 0 <= token < self.padded_len:
            raise ValueError(f"token must be from 0 to {self.padded_len - 1}, pad rows included, not {token}.")
        chunk = bisect_right(range(self._chunk_count), token, key=self._edge) - 1
        rank = self._rank_with(chunk)
        chunks = self._chunks_of(rank)
        rows_before = sum(self._lengths(chunks[: chunks.index(chunk)]))
        return rank, rows_before + token - self._edge(chunk)

    def positions(self, rank: int) -> Tensor:
        """The global index of each row of `rank`'s shard. Pad rows run on from `seq_len`."""
        import torch

        return torch.cat([torch.arange(self._edge(chunk), self._edge(chunk + 1)) for chunk in self._chunks(rank)])

    def is_padding(self, rank: int | None = None) -> Tensor:
        """True on the pad rows of `rank`'s shard, or of the whole sequence as `pad` gives it."""
        import torch

        return (torch.arange(self.padded_len) if rank is None else self.positions(rank)) >= self.seq_len

    def pad(self, x: Tensor, dim: int = 0, fill: float = 0) -> Tensor:
        """[seq, ...] -> [padded, ...], which `positions` index. So all pad rows come last, in every layout."""
        self.require_full(x.size(dim))
        return extend(x, self.padded_len, dim, fill)

    def shard(self, x: Tensor, rank: int, dim: int = 0, fill: float = 0) -> Tensor:
        """[seq, ...] -> [seq/P, ...], a copy of `rank`'s rows."""
        rising = sorted(self._chunks(rank))
        sizes, reached = [], 0  # in turn, of the rows before a chunk and of the chunk
        for chunk in rising:
            sizes += [self._edge(chunk) - reached, self._edge(chunk + 1) - self._edge(chunk)]
            reached = self._edge(chunk + 1)
        # One split, since the gradient of a slice for each chunk would be a whole tensor for each.
        pieces = dict(zip(rising, self.pad(x, dim, fill).split([*sizes, self.padded_len - reached], dim)[1::2]))
        return concat([pieces[chunk] for chunk in self._chunks(rank)], dim)

    def to_rank_order(self, x: Tensor, dim: int = 0) -> Tensor:
        """[seq, ...] -> [padded, ...]: all the shards, one after another."""
        x = self.pad(x, dim)
        if self._is_in_order():
            return x
        pieces = x.split(self._lengths(range(self._chunk_count)), dim)
        return concat([pieces[chunk] for chunk in self._chunks_by_rank()], dim)

    def from_rank_order(self, x: Tensor, dim: int = 0) -> Tensor:
        """[padded, ...] -> [seq, ...], the reverse of `to_rank_order`."""

        if x.size(dim) != self.padded_len:
            raise ValueError(f"Got {x.size(dim)} rows, but all the shards of {self} have {self.padded_len}.")
        if not self._is_in_order():
            chunks = self._chunks_by_rank()
            pieces = dict(zip(chunks, x.split(self._lengths(chunks), dim)))
            x = concat([pieces[chunk] for chunk in range(len(chunks))], dim)
        return x.narrow(dim, 0, self.seq_len)

    def require_full(self, rows: int, name: str = "The tensor") -> None:
        if rows != self.seq_len:
            raise ValueError(f"{name} has {rows} rows, but must be the whole sequence. {self._sizes()}")

    def require_shard(self, rows: int, name: str = "The tensor") -> None:
        if rows != self.shard_len:
            raise ValueError(f"{name} has {rows} rows, but must be a shard, with its pad rows. {self._sizes()}")

    def is_full(self, rows: int, name: str = "The tensor") -> bool:
        """True for the whole sequence's row count, False for a shard's, and an error for any other."""
        if rows != self.seq_len and rows != self.shard_len:
            raise ValueError(f"{name} has {rows} rows, which is neither the sequence nor a shard. {self._sizes()}")
        return rows == self.seq_len

    def _sizes(self) -> str:
        return (
            f"The sequence has {self.seq_len} tokens, so a {self.name} shard on {self.world_size} ranks has "
            f"{self.shard_len} rows."
        )

    def _chunks_by_rank(self) -> list[int]:
        return [chunk for rank in range(self.world_size) for chunk in self._chunks(rank)]

    def _is_in_order(self) -> bool:
        return all(chunk == index for index, chunk in enumerate(self._chunks_by_rank()))

    def _lengths(self, chunks: Iterable[int]) -> list[int]:
        return [self._edge(chunk + 1) - self._edge(chunk) for chunk in chunks]

    def __eq__(self, other: object) -> bool:
        return type(other) is Layout and (self._key, self._padded_bounds) == (other._key, other._padded_bounds)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<{self.name} Layout of {self.seq_len} tokens on {self.world_size} ranks>"

    def _repr_html_(self) -> str:
        return html_table(
            f"{self.seq_len} tokens, padded to {self.padded_len}, in {self.name} shards of {self.shard_len} rows",
            ("rank", "tokens", "pad rows"),
            ((r, spans_text(*self.spans(r)), self.shard_len - self.real_len(r)) for r in range(self.world_size)),
        )


@dataclass(frozen=True)
class Padding(Layout):
    """The two simplest layouts: `seq_len` tokens, padded at the end and cut into equal chunks.

    In contiguous order rank r holds chunk r of P. In zigzag order it holds chunks r and 2P-1-r of 2P, which evens
    out causal work. The chunks are worked out and not stored, so under torch.compile the length may be symbolic.
    """

    seq_len: int
    world_size: int
    order: str = "contiguous"

    def __post_init__(self) -> None:
        object.__setattr__(self, "seq_len", whole("seq_len", self.seq_len))
        object.__setattr__(self, "world_size", whole("world_size", self.world_size))
        if self.order in DOCUMENT_ORDERS:
            raise ValueError(
                f'The order "{self.order}" depends on the documents. Make it once, by '
                f"spkit.Layout.{self.order}(cu_seqlens, world_size), cut the shards with that, and pass it as order."
            )
        one_of("order", self.order, ORDERS)

    @property
    def name(self) -> str:
        return self.order

    @property
    def shard_len(self) -> int:
        return self._edge(len(self._chunks_of(0)))

    @property
    def _chunk_count(self) -> int:
        return self.world_size * len(self._chunks_of(0))

    def _edge(self, chunk: int) -> int:
        return chunk * ((self.seq_len + self._chunk_count - 1) // self._chunk_count)

    def _chunks_of(self, rank: int) -> Sequence[int]:
        return (rank,) if self.order == "contiguous" else (rank, 2 * self.world_size - 1 - rank)

    def _rank_with(self, chunk: int) -> int:
        return min(chunk, 2 * self.world_size - 1 - chunk)


def find_layout(order: str | Layout, seq_len: int, world_size: int, mask: Mask | None = None) -> Layout:
    """The layout that `order` names, or is. The names of `DOCUMENT_ORDERS` need the mask."""
    if isinstance(order, Layout):
        if order.world_size != world_size:
            raise ValueError(f"order is a layout for {order.world_size} ranks, but there are {world_size}.")
        if order.seq_len != seq_len:
            fault = "is past the end" if order.seq_len > seq_len else "is on no rank"
            hint = " Count real tokens only, and make Layout.thd from the bounds without padding."
            raise ValueError(
                f"order is a layout of {order.seq_len} tokens, but the sequence has {seq_len}: "
                f"token {min(order.seq_len, seq_len)} {fault}.{hint if order.cu_seqlens_padded else ''}"
            )
        return order
    if mask and one_of("order", order, ALL_ORDERS) == "per_document":
        return Layout.per_document(mask.bounds, world_size)
    if mask and order == "balanced":
        return Layout.balanced(mask.bounds, world_size, mask.causal)
    if mask and order == "thd":
        return Layout.thd(mask.bounds, world_size)
    return Padding(seq_len, world_size, order)


def _bounds(cu_seqlens: Any, keep_empty: bool = False) -> tuple[int, ...]:
    bounds = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else list(cu_seqlens)
    mask = Mask.of(whole("The last of cu_seqlens", bounds[-1] if bounds else 0), cu_seqlens=bounds)
    return tuple(map(int, bounds)) if keep_empty else mask.bounds


def _rising(spans: Iterable[Any], rank: int) -> list[range | PadRows]:
    """One rank's spans, each a range, a pair of start and stop, or pad rows, without the empty ranges."""
    runs: list[range | PadRows] = []
    for span in spans:
        if isinstance(span, PadRows):
            runs.append(span)
            continue
        ends = (span.start, span.stop) if isinstance(span, range) and span.step == 1 else span
        if not isinstance(ends, tuple | list | np.ndarray) or len(ends) != 2:
            raise ValueError(
                f"Rank {rank} has the span {span!r}. Give each rank a list of range(start, stop) or (start, stop)."
            )
        start = whole(f"The start of a span of rank {rank}", ends[0], 0)
        if run := range(start, whole(f"The stop of rank {rank}'s span from {start}", ends[1], start)):
            runs.append(run)
    for before, span in pairwise(run for run in runs if isinstance(run, range)):
        if span.start < before.start:
            raise ValueError(f"Rank {rank}'s spans must rise, but token {span.start} follows {before.stop - 1}.")
    return runs


def _covered(chunks: list[tuple[int, int, int]], seq_len: int | None) -> int:
    """The sequence's length, given sorted (start, stop, rank) that hold each of its tokens just once."""
    if not chunks:
        raise ValueError("A layout needs at least one token.")
    seq_len = max(stop for _, stop, _ in chunks) if seq_len is None else whole("seq_len", seq_len)
    reached, last_rank = 0, 0
    for start, stop, rank in chunks:
        if start < reached:
            raise ValueError(f"Spans overlap: token {start} is on rank {last_rank}, and again on rank {rank}.")
        if reached < min(start, seq_len):
            break
        if stop > seq_len:
            raise ValueError(f"Rank {rank} has token {max(start, seq_len)}, past the end of {seq_len} tokens.")
        reached, last_rank = stop, rank
    if reached < seq_len:
        raise ValueError(f"Spans leave a gap: token {reached} is on no rank.")
    return seq_len


def extend(x: Tensor, rows: int, dim: int = 0, fill: float = 0) -> Tensor:
    """`x`, filled up to `rows` rows along `dim`."""

    if x.size(dim) == rows:
        return x
    shape = list(x.shape)
    shape[dim] = rows - x.size(dim)
    return concat([x, x.new_full(shape, fill)], dim)


def concat(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which under autocast to one half-precision dtype would refuse the other."""
    import torch

    device_type = pieces[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return torch.cat(tuple(pieces), dim)
    with torch.autocast(device_type, enabled=False):
        return torch.cat(tuple(pieces), dim)
