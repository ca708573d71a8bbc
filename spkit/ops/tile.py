"""Attention within one rank's tile, block by block, in memory that is linear in the sequence length.

Tensors are [batch, rows, heads, dim]. `kv` is [k, v], or [k] alone where the values are its first channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spkit.ops.blocks import Block
from spkit.ops.groups import sum_dtype
from spkit.ops.kernels import Call, Kernel
from spkit.ops.merge import Partial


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

    def _call(self, q: Tensor, kv: Sequence[Tensor], block: Block) -> Call:
        k, v = (_by_head(x, block.keys, block.kv_heads) for x in (kv[0], kv[-1][..., : self.v_dim]))
        return Call(_by_head(q, block.rows, block.heads), k, v, self.scale, block.causal, block.hidden(q.device))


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
