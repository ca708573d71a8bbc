"""Attention within one rank's tile, in memory that is linear in the sequence length.

The mask is cut into blocks, a kernel attends to each, and the blocks' results are merged.
Tensors are [batch, rows, heads, dim]. `kv` is [k, v], or [k] alone where the values are its first channels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spkit.layout.mask import Mask
from spkit.layout.spans import Spans
from spkit.ops.groups import sum_dtype
from spkit.ops.kernels import Kernel, KernelInputs, no_weight

MOST_MASKED_ROWS = 256  # which keeps masks and scores linear in the sequence length


class Partial(NamedTuple):
    """The result for some of each query's keys. Attention over some keys and over others merge to attention over both.

    A result's log-sum-exp (LSE) is the log of its softmax's denominator, so results are averaged with weights exp(LSE).
    Outputs of 0 and 10, with denominators 2 and 8, merge to 8.
    """

    out: Tensor  # [batch, rows, heads, dv]
    lse: Tensor  # [batch, rows, heads, 1], in base e, and in fp32 at least

    @classmethod
    def of_no_keys(cls, q: Tensor, v_dim: int) -> "Partial":
        wide = sum_dtype(q.dtype)
        return cls(
            q.new_zeros((*q.shape[:3], v_dim), dtype=wide), q.new_full((*q.shape[:3], 1), no_weight(wide), dtype=wide)
        )

    def absorb(self, other: "Partial") -> None:
        """Merge in place."""
        self.out.lerp_(other.out.to(self.out.dtype), torch.sigmoid(other.lse - self.lse))
        self.lse.copy_(torch.logaddexp(self.lse, other.lse))

    def merged(self, dim: int) -> "Partial":
        """Of results that are stacked along `dim`."""
        return Partial((self.out * self.lse.softmax(dim)).sum(dim), self.lse.logsumexp(dim))

    def packed(self, dtype: torch.dtype) -> Tensor:
        """As bytes, so that the output in `dtype` and the wider LSE travel in one call."""
        return torch.cat([_bits(self.out.to(dtype), torch.uint8), _bits(self.lse, torch.uint8)], -1)

    @classmethod
    def unpacked(cls, packed: Tensor, dtype: torch.dtype) -> "Partial":
        wide = sum_dtype(dtype)
        return cls(_bits(packed[..., : -wide.itemsize], dtype), _bits(packed[..., -wide.itemsize :], wide))


def _bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype. A view needs them aligned and in a row, which only a copy makes sure of."""
    copy = x.new_empty(x.numel())
    copy.view(x.shape).copy_(x)
    return copy.view(dtype).view(*x.shape[:-1], x.size(-1) * x.itemsize // dtype.itemsize)


class Visible(NamedTuple):
    """Query row i sees the key rows from `first[i]` up to `stop[i]`.

    Rows are in the order of their positions, so whatever the mask and layout, a query sees one run of a tile's keys.
    Long stretches of queries in which that run stands still, or grows by one key a row, need no mask tensor.
    """

    first: np.ndarray
    stop: np.ndarray

    def hidden(self, keys: int, device: torch.device) -> Tensor:
        """[rows, keys], True where the query does not see the key."""
        first, stop = torch.from_numpy(np.array(self, dtype=np.int32)).to(device)[..., None]
        key_rows = torch.arange(keys, dtype=torch.int32, device=device)
        return (key_rows < first) | (key_rows >= stop)


@dataclass(frozen=True)
class Block:
    """One call of a kernel. Each of its queries sees at least one of its keys."""

    rows: slice
    keys: slice
    causal: bool = False  # there are as many rows as keys, and row i sees the first i + 1
    visible: Visible | None = None  # counted from the block's first key. None where there is nothing more to mask.
    heads: slice = field(default_factory=lambda: slice(None))
    kv_heads: slice = field(default_factory=lambda: slice(None))


def visible_keys(queries: Spans, keys: Spans, mask: Mask) -> Visible:
    queries_at, keys_at, bounds = _positions(queries), _positions(keys), np.array(mask.bounds)
    document = np.searchsorted(bounds, queries_at, side="right")
    first = np.maximum(bounds[document - 1], queries_at - mask.behind)
    stop = np.minimum(bounds[document], queries_at + mask.ahead + 1)
    return Visible(np.searchsorted(keys_at, first), np.searchsorted(keys_at, stop))


def _positions(spans: Spans) -> np.ndarray:
    return np.concatenate([np.arange(span.start, span.stop) for span in spans or [range(0)]])


def blocks_for(visible: Visible, queries_per_kv_head: Sequence[int], kernel: Kernel) -> list[Block]:
    """Kernels want as many query heads on each K/V head. Where a tile cuts a group short, that has calls of its own."""
    blocks, head, kv_head = [], 0, 0
    by_rows = [block for rows in _runs(visible.stop > visible.first) for block in _cut(visible, rows, kernel)]
    for size, groups in groupby(queries_per_kv_head):
        kv_heads = slice(kv_head, kv_head + len(list(groups)))
        heads = slice(head, head + size * (kv_heads.stop - kv_head))
        blocks += [Block(b.rows, b.keys, b.causal, b.visible, heads, kv_heads) for b in by_rows]
        head, kv_head = heads.stop, kv_heads.stop
    return blocks


def _runs(flags: np.ndarray) -> list[range]:
    """Where the flags are True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]


def _cut(visible: Visible, rows: range, kernel: Kernel) -> Iterator[Block]:
    first, stop = (edge[rows.start : rows.stop] for edge in visible)
    stretches = []
    if kernel.is_fused:
        same_start, growth = np.diff(first) == 0, np.diff(stop)
        stretches = [(run, causal) for causal in (False, True) for run in _runs(same_start & (growth == int(causal)))]

    done = rows.start
    for steps, causal in sorted(stretches, key=lambda stretch: stretch[0].start):
        stretch = range(max(rows.start + steps.start, done), rows.start + steps.stop + 1)
        if len(stretch) >= min(kernel.fewest_rows, len(rows)):
            yield from _masked(visible, range(done, stretch.start), kernel)
            yield from _unmasked(visible, stretch, causal, kernel)
            done = stretch.stop
    yield from _masked(visible, range(done, rows.stop), kernel)


def _unmasked(visible: Visible, rows: range, causal: bool, kernel: Kernel) -> Iterator[Block]:
    """A rectangle, and under a causal mask the triangle to the right of it."""
    first, stop = int(visible.first[rows[-1]]), int(visible.stop[rows[-1]])
    corner = stop - len(rows) if causal else stop
    if first < corner:
        yield Block(slice(rows.start, rows.stop), slice(first, corner))
    if causal:
        yield from _triangle(rows, corner, kernel)


def _triangle(rows: range, first_key: int, kernel: Kernel) -> Iterator[Block]:
    """Whole, or as two of half the height and the square between them."""
    if len(rows) not in kernel.wasteful_triangles:
        yield Block(slice(rows.start, rows.stop), slice(first_key, first_key + len(rows)), causal=True)
        return
    half = len(rows) // 2
    yield from _triangle(rows[:half], first_key, kernel)
    yield Block(slice(rows.start + half, rows.stop), slice(first_key, first_key + half))
    yield from _triangle(rows[half:], first_key + half, kernel)


def _masked(visible: Visible, rows: range, kernel: Kernel) -> Iterator[Block]:
    """Windows, and short documents, which share a call. Where queries see few keys, a tall block is mostly mask."""
    if not rows:
        return
    keys_seen = np.mean(visible.stop[rows.start : rows.stop] - visible.first[rows.start : rows.stop])
    height = int(np.clip(keys_seen, kernel.fewest_rows, MOST_MASKED_ROWS))
    for start in range(rows.start, rows.stop, height):
        some = slice(start, min(start + height, rows.stop))
        first, stop = visible.first[some], visible.stop[some]
        sees_all = first[0] == first[-1] and stop[0] == stop[-1]
        within = None if sees_all else Visible(first - first[0], stop - first[0])
        yield Block(some, slice(int(first[0]), int(stop[-1])), visible=within)


@dataclass(frozen=True)
class TileAttention:
    kernel: Kernel
    scale: float
    v_dim: int

    def forward(self, q: Tensor, kv: Sequence[Tensor], blocks: list[Block], so_far: Partial | None = None) -> Partial:
        """The result for these keys, merged into that for the keys so far."""
        if so_far is None and len(blocks) == 1 and q[:, blocks[0].rows, blocks[0].heads].shape == q.shape:
            return self._of_block(q, kv, blocks[0])
        so_far = so_far or Partial.of_no_keys(q, self.v_dim)
        for block in blocks:
            Partial(*(x[:, block.rows, block.heads] for x in so_far)).absorb(self._of_block(q, kv, block))
        return so_far

    def _of_block(self, q: Tensor, kv: Sequence[Tensor], block: Block) -> Partial:
        """It must not be written to, since selective checkpointing may have kept it."""
        out, lse = self.kernel.forward(self._call(q, kv, block))
        return Partial(out.transpose(1, 2), lse.transpose(1, 2)[..., None])

    def backward(
        self,
        q: Tensor,
        kv: Sequence[Tensor],
        blocks: list[Block],
        result: Partial,
        grad: Tensor,
        dq: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """These keys' part of dq, added to `dq`, and their own gradients. `result` is that over all keys."""
        dkv: list[Tensor | None] = [None] * len(kv)
        for block in blocks:
            out, lse, block_grad = (_by_head(x, block.rows, block.heads) for x in (*result, grad))
            block_dq, dk, dv = self.kernel.backward(self._call(q, kv, block), out, lse[..., 0], block_grad)
            dq = _added(dq, q, block.rows, block.heads, block_dq)
            dkv[0] = _added(dkv[0], kv[0], block.keys, block.kv_heads, dk)
            dkv[-1] = _added(dkv[-1], kv[-1], block.keys, block.kv_heads, dv)
        dq, *totals = (torch.zeros_like(x) if total is None else total for total, x in zip([dq, *dkv], [q, *kv]))
        return dq, totals

    def _call(self, q: Tensor, kv: Sequence[Tensor], block: Block) -> KernelInputs:
        k, v = (_by_head(x, block.keys, block.kv_heads) for x in (kv[0], kv[-1][..., : self.v_dim]))
        hidden = block.visible.hidden(k.size(2), q.device) if block.visible else None
        return KernelInputs(_by_head(q, block.rows, block.heads), k, v, self.scale, block.causal, hidden)


def _by_head(x: Tensor, rows: slice, heads: slice) -> Tensor:
    """[batch, all rows, all heads, dim] -> [batch, heads, rows, dim], with each vector in a row, as kernels assume."""
    x = x[:, rows, heads]
    return (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2)


def _added(total: Tensor | None, like: Tensor, rows: slice, heads: slice, part: Tensor) -> Tensor:
    """Sums are made in fp32. A part that is the first and the whole is not copied."""
    part, wide = part.transpose(1, 2), sum_dtype(like.dtype)
    if total is None and part.shape == like.shape:
        return part
    total = like.new_zeros(like.shape, dtype=wide) if total is None else total.to(wide)
    total[:, rows, heads, : part.size(3)].add_(part)
    return total


def attend_by_torch(q: Tensor, k: Tensor, v: Tensor, visible: Visible, scale: float) -> Tensor:
    """The whole tile in one call of torch's attention, which torch can differentiate and transform as it pleases."""
    keys, from_the_first = k.size(1), not visible.first.any()
    is_causal = from_the_first and np.array_equal(visible.stop, np.arange(keys) + 1)
    mask = None
    if not is_causal and not (from_the_first and (visible.stop == keys).all()):
        mask = ~visible.hidden(keys, q.device)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).to(q.dtype)
