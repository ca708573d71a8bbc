"""Packing by index, so that it is one operator however many ranks and spans there are."""

from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.ops.groups import sum_dtype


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
