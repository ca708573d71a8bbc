"""How S tokens lie on P ranks. All padding arithmetic is here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from spkit.layout.display import html_table, spans_text
from spkit.layout.errors import one_of, whole

if TYPE_CHECKING:
    from torch import Tensor

ORDERS = ("contiguous", "zigzag")


@dataclass(frozen=True)
class Padding:
    """`seq_len` tokens, padded at the end and cut into equal chunks for `world_size` ranks.

    In contiguous order rank r holds chunk r of P. In zigzag order it holds chunks r and 2P-1-r of 2P, which evens
    out causal work. Either way a shard's real rows come before its pad rows.
    """

    seq_len: int
    world_size: int
    order: str = "contiguous"

    def __post_init__(self) -> None:
        object.__setattr__(self, "seq_len", whole("seq_len", self.seq_len))
        object.__setattr__(self, "world_size", whole("world_size", self.world_size))
        one_of("order", self.order, ORDERS)

    @property
    def padded_len(self) -> int:
        return self.shard_len * self.world_size

    @property
    def pad_len(self) -> int:
        return self.padded_len - self.seq_len

    @property
    def shard_len(self) -> int:
        return self._chunk_len * len(self._chunks(0))

    @property
    def _chunk_len(self) -> int:
        chunks = self.world_size * len(self._chunks(0))
        return (self.seq_len + chunks - 1) // chunks

    def _chunks(self, rank: int) -> tuple[int, ...]:
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}.")
        return (rank,) if self.order == "contiguous" else (rank, 2 * self.world_size - 1 - rank)

    def spans(self, rank: int) -> tuple[range, ...]:
        """The real tokens that `rank` holds, as runs of global positions."""
        size = self._chunk_len
        runs = (range(chunk * size, min((chunk + 1) * size, self.seq_len)) for chunk in self._chunks(rank))
        return tuple(run for run in runs if run)

    def real_len(self, rank: int) -> int:
        return sum(map(len, self.spans(rank)))

    def holder(self, token: int) -> tuple[int, int]:
        """The rank that holds a token, and its row in that rank's shard."""
        chunk, offset = divmod(token, self._chunk_len)
        return divmod(self._chunks_by_rank().index(chunk) * self._chunk_len + offset, self.shard_len)

    def positions(self, rank: int) -> Tensor:
        """The global index of each row of `rank`'s shard. Pad rows run on from `seq_len`."""
        import torch

        return torch.cat([torch.arange(self._chunk_len) + chunk * self._chunk_len for chunk in self._chunks(rank)])

    def is_padding(self, rank: int | None = None) -> Tensor:
        """True on the pad rows of `rank`'s shard, or of the whole padded sequence."""
        import torch

        return (torch.arange(self.padded_len) if rank is None else self.positions(rank)) >= self.seq_len

    def pad(self, x: Tensor, dim: int = 0, fill: float = 0) -> Tensor:
        """[seq, ...] -> [padded, ...]"""
        self.require_full(x.size(dim))
        return extend(x, self.padded_len, dim, fill)

    def shard(self, x: Tensor, rank: int, dim: int = 0, fill: float = 0) -> Tensor:
        """[seq, ...] -> [seq/P, ...], a copy of `rank`'s rows."""
        return self._take(self.pad(x, dim, fill), self._chunks(rank), dim)

    def to_rank_order(self, x: Tensor, dim: int = 0) -> Tensor:
        """[seq, ...] -> [padded, ...]: all the shards, one after another."""
        x = self.pad(x, dim)
        return x if self.order == "contiguous" else self._take(x, self._chunks_by_rank(), dim)

    def from_rank_order(self, x: Tensor, dim: int = 0) -> Tensor:
        """[padded, ...] -> [seq, ...], the reverse of `to_rank_order`."""
        if x.size(dim) != self.padded_len:
            raise ValueError(f"Got {x.size(dim)} rows, but all the shards of {self} have {self.padded_len}.")
        if self.order != "contiguous":
            chunks = self._chunks_by_rank()
            x = self._take(x, tuple(sorted(range(len(chunks)), key=chunks.__getitem__)), dim)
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
            f"The sequence has {self.seq_len} tokens, so a {self.order} shard on {self.world_size} ranks has "
            f"{self.shard_len} rows."
        )

    def _chunks_by_rank(self) -> tuple[int, ...]:
        return tuple(chunk for rank in range(self.world_size) for chunk in self._chunks(rank))

    def _take(self, x: Tensor, chunks: tuple[int, ...], dim: int) -> Tensor:
        import torch

        return torch.cat([x.narrow(dim, chunk * self._chunk_len, self._chunk_len) for chunk in chunks], dim)

    def _repr_html_(self) -> str:
        return html_table(
            f"{self.seq_len} tokens, padded to {self.padded_len}, in {self.order} shards of {self.shard_len} rows",
            ("rank", "tokens", "pad rows"),
            ((r, spans_text(*self.spans(r)), self.shard_len - self.real_len(r)) for r in range(self.world_size)),
        )


def extend(x: Tensor, rows: int, dim: int = 0, fill: float = 0) -> Tensor:
    """`x`, filled up to `rows` rows along `dim`."""
    import torch

    if x.size(dim) == rows:
        return x
    shape = list(x.shape)
    shape[dim] = rows - x.size(dim)
    return torch.cat([x, x.new_full(shape, fill)], dim)
