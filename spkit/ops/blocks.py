"""A tile's mask, cut into blocks that are each one call of a kernel. What is all hidden is in no block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spkit.layout.mask import Mask
from spkit.layout.spans import Spans
from spkit.ops.kernels import CallSize, Kernel

MOST_MASKED_ROWS = 256  # which keeps masks and scores linear in the sequence length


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
    if len(rows) not in kernel.halved_triangles:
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


def within_limits(block: Block, q: Tensor, v_dim: int, kernel: Kernel) -> Iterator[Block]:
    """The block, in pieces where it is more than the kernel should take. A long tile has too many to keep."""
    rows, keys, heads, kv_heads = (
        part.stop - part.start for part in (block.rows, block.keys, block.heads, block.kv_heads)
    )
    size = CallSize(rows, keys, heads, heads // kv_heads, q.size(0), q.size(3), v_dim, q.dtype)
    most = kernel.most_of(size)
    if most == size:
        yield block
        return
    for some_rows, some_keys in product(_steps(block.rows, most.rows), _steps(block.keys, most.keys)):
        if part := _part(block, some_rows, some_keys):
            yield from _by_heads(part, size.per_kv_head, most.heads)


def _steps(whole: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]


def _part(block: Block, rows: slice, keys: slice) -> Block | None:
    """Of those rows, the ones that see some of those keys. Neither a causal block nor a masked one's rows are cut."""
    if not block.visible:
        return replace(block, rows=rows, keys=keys)
    width = keys.stop - keys.start
    first, stop = (np.clip(edge - (keys.start - block.keys.start), 0, width) for edge in block.visible)
    if not len(seeing := np.flatnonzero(first < stop)):
        return None
    first, stop, rows = first[seeing], stop[seeing], slice(rows.start + seeing[0], rows.start + seeing[-1] + 1)
    sees_all = first[-1] == 0 and stop[0] == width
    return replace(block, rows=rows, keys=keys, visible=None if sees_all else Visible(first, stop))


def _by_heads(block: Block, per_kv_head: int, most_heads: int) -> Iterator[Block]:
    """Some K/V heads with all their query heads, or one with some of them."""
    for kv_heads in _steps(block.kv_heads, max(most_heads // per_kv_head, 1)):
        start, stop = (
            block.heads.start + (edge - block.kv_heads.start) * per_kv_head for edge in (kv_heads.start, kv_heads.stop)
        )
        yield from (replace(block, heads=heads, kv_heads=kv_heads) for heads in _steps(slice(start, stop), most_heads))
