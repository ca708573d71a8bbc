"""Attention within one rank's tile, in memory that is linear in the sequence length.

The mask is cut into blocks, a kernel attends to each, and the blocks' results are merged.
Tensors are [batch, rows, heads, dim]. `kv` is [k, v], or [k] alone where the values are its first channels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spkit.ops.blocks import Block, Visible, within_limits
from spkit.ops.groups import sum_dtype
from spkit.ops.kernels import Kernel, KernelInputs, no_weight, without_autocast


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


@dataclass(frozen=True)
class TileAttention:
    kernel: Kernel
    scale: float
    v_dim: int

    def forward(self, q: Tensor, kv: Sequence[Tensor], blocks: list[Block], so_far: Partial | None = None) -> Partial:
        """The result for these keys, merged into that for the keys so far."""
        for block in self._calls(q, blocks):
            is_only_call = so_far is None and len(blocks) == 1 and block is blocks[0]
            if is_only_call and q[:, block.rows, block.heads].shape == q.shape:
                return self._of_block(q, kv, block)
            so_far = so_far or Partial.of_no_keys(q, self.v_dim)
            Partial(*(x[:, block.rows, block.heads] for x in so_far)).absorb(self._of_block(q, kv, block))
        return so_far or Partial.of_no_keys(q, self.v_dim)

    def _calls(self, q: Tensor, blocks: list[Block]) -> Iterator[Block]:
        for block in blocks:
            yield from within_limits(block, q, self.v_dim, self.kernel)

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
        for block in self._calls(q, blocks):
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
    with without_autocast(q):
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)
