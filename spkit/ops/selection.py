"""Packing by index, so that it is one operator however many ranks there are."""

from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.ops.transport import sum_dtype, with_rows


class Block(NamedTuple):
    """`rows` runs of `width` cells, `stride` apart."""

    first: int
    rows: int
    width: int
    stride: int


class Selection:
    """Blocks of cells, in order, picked along dimension 0 of a buffer of `source` cells."""

    def __init__(self, blocks: list[Block], source: int, device: torch.device) -> None:
        self.blocks, self.source, self.device = blocks, source, device
        *self.starts, self.size = accumulate((block.rows * block.width for block in blocks), initial=0)
        self.is_everything = self.size == source and all(
            block.first == start and block.width == block.stride for block, start in zip(blocks, self.starts)
        )
        # Cells that always go together are indexed as one, which makes for longer copies and a shorter index.
        self.grain = gcd(source, *(n for first, _, width, stride in blocks for n in (first, width, stride))) or 1

    def take(self, cells: Tensor, out: Tensor | None = None) -> Tensor:
        if self.is_everything:
            return cells if out is None else out.copy_(cells)
        return self._pick(cells, self._index, out)

    def put(self, cells: Tensor) -> Tensor:
        """The transpose of `take`, for a selection that picks every cell. Those picked more than once are summed."""
        if self.size == self.source:
            return cells if self.is_everything else self._pick(cells, self._inverse, None)
        total = cells.new_zeros((self.source, *cells.shape[1:]), dtype=sum_dtype(cells.dtype))
        self._grains(total).index_add_(0, self._index, self._grains(cells).to(total.dtype))
        return total.to(cells.dtype)

    def _pick(self, cells: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
        out = with_rows(cells, self.size) if out is None else out
        torch.index_select(self._grains(cells), 0, index, out=self._grains(out))
        return out

    def _grains(self, cells: Tensor) -> Tensor:
        return cells.view(cells.size(0) // self.grain, self.grain, *cells.shape[1:])

    @cached_property
    def _index(self) -> Tensor:
        return self._build().to(self.device)

    @cached_property
    def _inverse(self) -> Tensor:
        index = self._build()
        return torch.empty_like(index).scatter_(0, index, torch.arange(len(index), device=index.device)).to(self.device)

    def _build(self) -> Tensor:
        if self.device.type == "meta" or not self.size:
            return torch.empty(self.size // self.grain, dtype=torch.int64, device=self.device)
        table = torch.tensor(
            [(b.first, b.width, b.stride, at) for b, at in zip(self.blocks, self.starts)], device="cpu"
        )
        counts = torch.tensor([block.rows * block.width // self.grain for block in self.blocks], device="cpu")
        first, width, stride, start = (table // self.grain).repeat_interleave(counts, 0).unbind(1)
        nth = torch.arange(len(start), device="cpu") - start
        return first + nth // width * stride + nth % width
