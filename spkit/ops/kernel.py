"""Attention on one rank's rows, in memory that is linear in the sequence length."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spkit.layout.mask import Mask
from spkit.ops.transport import chip_of, sum_dtype

BLOCK_ROWS = 256
_CPU_KERNEL_GROUPS_HEADS = torch.__version__ >= "2.9"  # before that, grouped heads take the quadratic path


class _Block(NamedTuple):
    """Queries of one document and the keys that they see: as global positions, and as this rank's rows."""

    queries: range
    keys: range
    query_rows: slice
    key_rows: slice
    whole: bool  # the kernel needs no mask tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequence[range], keys: Sequence[range], mask: Mask, scale: float | None
) -> Tensor:
    """[batch, rows, heads, dim] throughout. `queries` and `keys` are the global positions of the rows."""
    if q.is_meta:  # there are no values to mask, and a million tokens are thousands of blocks
        queries, keys, mask = [range(q.size(1))], [range(k.size(1))], Mask.of(k.size(1))
    fused = q.is_meta or _is_fused(q, v)
    blocks = list(_blocks(queries, keys, mask, fused))
    if len(blocks) == 1:
        return _attend_block(q, k, v, blocks[0], mask, scale, fused)
    return _Blockwise.apply(q, k, v, blocks, mask, scale, fused)


def repeat_heads(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Head j of x, `counts[j]` times. Its gradient is a sum of an expansion, which torch makes in fp32."""
    if max(counts, default=1) == 1:
        return x
    return torch.cat([head.expand(-1, -1, count, -1) for head, count in zip(x.split(1, 2), counts)], 2)


def _is_fused(q: Tensor, v: Tensor) -> bool:
    """Whether torch's kernel takes these without building the score matrix."""
    if q.size(3) != v.size(3):
        return False
    if chip := chip_of(q.device.type):
        return chip.fused_attention and q.size(3) <= 512
    if q.device.type == "cuda":
        return q.dtype != torch.float64 and q.size(3) % 8 == 0
    return q.device.type == "cpu"


def _blocks(queries: Sequence[range], keys: Sequence[range], mask: Mask, fused: bool) -> Iterator[_Block]:
    for span in queries:
        for document, rows in mask.by_document(span):
            unwindowed = mask.behind >= len(document) - 1
            whole = fused and unwindowed and (not mask.causal or rows.start == document.start)
            step = len(rows) if whole else BLOCK_ROWS
            for start in range(0, len(rows), step):
                part = rows[start : start + step]
                seen = mask.keys(part)
                yield _Block(part, seen, _rows(part, queries), _rows(seen, keys), whole)


def _rows(positions: range, spans: Sequence[range]) -> slice:
    start = sum(min(len(span), positions.start - span.start) for span in spans if span.start <= positions.start)
    return slice(start, start + len(positions))


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, block: _Block, mask: Mask, scale: float | None, fused: bool
) -> Tensor:
    dtype, on_cpu = q.dtype, q.device.type == "cpu"
    if on_cpu:  # most CPUs have no half-precision matmul, which makes torch's backward ten times slower
        q, k, v = (x.to(sum_dtype(dtype)) for x in (q, k, v))
    if not (on_cpu and _CPU_KERNEL_GROUPS_HEADS):
        k, v = (repeat_heads(x, [q.size(2) // x.size(2)] * x.size(2)) for x in (k, v))
    visible = None
    if not block.whole:
        i = torch.arange(block.queries.start, block.queries.stop, dtype=torch.int32, device=q.device)[:, None]
        j = torch.arange(block.keys.start, block.keys.stop, dtype=torch.int32, device=q.device)
        visible = (j >= i - mask.behind) & (j <= i + mask.ahead)
        if not fused:  # torch would turn a bool mask into -inf, and the 310P and 910A have no infinities
            visible = q.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(q.dtype).min / 2)
    q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in (q, k, v))
    causal, grouped = block.whole and mask.causal, q.size(1) != k.size(1)
    out = scaled_dot_product_attention(q, k, v, visible, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2).to(dtype)


class _Blockwise(torch.autograd.Function):
    """Backward computes each block again, since keeping all the masks or scores would be quadratic."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], *args: Any) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.blocks, ctx.args = blocks, args
        out = q.new_empty((*q.shape[:3], v.size(3)))
        for block in blocks:
            rows, keys = block.query_rows, block.key_rows
            out[:, rows] = _attend_block(q[:, rows], k[:, keys], v[:, keys], block, *args)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in inputs]
        for block in ctx.blocks:
            slices = (block.query_rows, block.key_rows, block.key_rows)
            parts = [x[:, rows].detach().requires_grad_() for x, rows in zip(inputs, slices)]
            with torch.enable_grad():
                out = _attend_block(parts[0], parts[1], parts[2], block, *ctx.args)
            for total, rows, part in zip(totals, slices, torch.autograd.grad(out, parts, grad[:, slices[0]])):
                total[:, rows] += part
        return *(total.to(grad.dtype) for total in totals), None, *[None] * len(ctx.args)
