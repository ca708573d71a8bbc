"""Unsharded attention on a whole, short sequence, for the oracle. It shares no code with the library's."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from spkit.layout.problem import Problem
from spkit.oracle.comparison import OUTPUT, Part
from spkit.oracle.inputs import Inputs
from spkit.oracle.runs import Convert, Results
from spkit.oracle.tolerance import wide

DQ, DK, DV = (Part("gradient", name) for name in "qkv")
PARTS = (OUTPUT, DQ, DK, DV)
_SCORES_AT_ONCE = 2**20
# The operators themselves, since a port may have put its own in the place of torch's functions.
softmax, scaled_dot_product_attention = torch.ops.aten.softmax, torch.ops.aten.scaled_dot_product_attention

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]  # q, k, v, which keys are visible, and the scale
Shape = list[int] | str  # of a rank's output, or the name of what it returned in a tensor's place


def shape_of(out: object) -> Shape:
    return list(out.shape) if isinstance(out, Tensor) else type(out).__name__


def shape_fault(problem: Problem, by_rank: Sequence[Shape]) -> tuple[str, int] | None:
    """In words and by number, the first rank whose output is not a shard."""
    shard = [problem.batch, problem.padding.shard_len, problem.geometry.heads, problem.geometry.v_dim]
    for rank, shape in enumerate(by_rank):
        if shape != shard:
            return f"Rank {rank} returned {shape}, and its shard is {shard}.", rank
    return None


class Reference:
    def __init__(self, inputs: Inputs) -> None:
        self.problem, self.scale = inputs.problem, inputs.scale
        tokens = np.arange(self.problem.padding.seq_len)
        self.by_head = [inputs.draw(name, tokens).transpose(1, 2) for name in ("q", "k", "v", "upstream")]

    def _visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        mask, bounds = self.problem.mask, torch.tensor(self.problem.mask.bounds)
        i, j = queries[:, None], keys
        visible = torch.bucketize(i, bounds, right=True) == torch.bucketize(j, bounds, right=True)
        if mask.causal:
            visible &= j <= i
        if mask.window:
            visible &= (i - mask.window < j) & (j < i + mask.window)
        return visible

    def _pieces(self) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        """Few scores at a time: some queries, the keys in reach, query heads, K/V heads, and who sees what."""
        geometry, keys = self.problem.geometry, torch.arange(self.problem.padding.seq_len)
        rows = min(max(_SCORES_AT_ONCE // (self.problem.batch * len(keys)), 1), len(keys))
        heads = max(_SCORES_AT_ONCE // (self.problem.batch * len(keys) * rows), 1)
        for start in range(0, len(keys), rows):
            visible = self._visible(keys[start : start + rows], keys)
            seen = visible.any(0).nonzero()
            reach = slice(int(seen[0]), int(seen[-1]) + 1)
            for some in torch.arange(geometry.heads).split(heads):
                kv_heads = some // (geometry.heads // geometry.kv_heads)
                yield slice(start, start + rows), reach, some, kv_heads, visible[:, reach]

    def solve(self, attend: Kernel, convert: Convert) -> Results:
        q, k, v, upstream = map(convert, self.by_head)
        out, dq = torch.zeros_like(upstream), torch.zeros_like(q)
        dk, dv = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (k, v))
        for rows, keys, heads, kv_heads, visible in self._pieces():
            inputs = [x.requires_grad_() for x in (q[:, heads, rows], k[:, kv_heads, keys], v[:, kv_heads, keys])]
            with torch.enable_grad():
                result = attend(inputs[0], inputs[1], inputs[2], visible.to(q.device), self.scale)
            grads = torch.autograd.grad(result, inputs, upstream[:, heads, rows])
            out[:, heads, rows], dq[:, heads, rows] = result.detach(), grads[0]
            for total, grad in ((dk, grads[1]), (dv, grads[2])):
                total[:, :, keys].index_add_(1, kv_heads.to(q.device), grad.to(total.dtype))
        return {part: x.to(q.dtype).movedim(2, 0) for part, x in zip(PARTS, (out, dq, dk, dv))}

    def sizes_of_terms(self) -> dict[Part, Tensor]:
        """By row, the size that each gradient would have if none of its terms cancelled: their root sum of squares.

        The terms of dq and dk are differences, which come to nothing wherever one key takes all the weight.
        """
        q, k, v, upstream = (x.float() for x in self.by_head)
        q2, k2, v2, upstream2 = (x.square().mean(-1, keepdim=True) for x in (q, k, v, upstream))
        score_gain = self.scale**2 * v.size(-1)
        dq2, dk2, dv2 = torch.zeros_like(q2), torch.zeros_like(k2), torch.zeros_like(v2)
        for rows, keys, heads, kv_heads, visible in self._pieces():
            scores = q[:, heads, rows] @ k[:, kv_heads, keys].mT * self.scale
            weights2 = softmax(scores.masked_fill_(~visible, -torch.inf), -1).square_()
            g2 = upstream2[:, heads, rows]
            dq2[:, heads, rows] = score_gain * g2 * (weights2 @ (v2 * k2)[:, kv_heads, keys])
            by_query = weights2.mT @ (g2 * q2[:, heads, rows])
            dk2[:, :, keys].index_add_(1, kv_heads, score_gain * v2[:, kv_heads, keys] * by_query)
            dv2[:, :, keys].index_add_(1, kv_heads, weights2.mT @ g2)
        return {part: x.mean((0, 1, 3)).sqrt().double() for part, x in ((DQ, dq2), (DK, dk2), (DV, dv2))}


def by_definition(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    return matmul(softmax(masked_scores(q, k, visible, scale), -1), v)


def by_scaled_inputs(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """q and k each take the scale's square root, and so are rounded before they meet."""
    return by_definition(q * scale**0.5, k * scale**0.5, v, visible, 1)


def masked_scores(q: Tensor, k: Tensor, visible: Tensor, scale: float) -> Tensor:
    """In the inputs' dtype."""
    return (matmul(q, k.mT) * scale).masked_fill(~visible, torch.finfo(q.dtype).min)


def by_merging(blocks: int, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """As a ring does it: blocks of keys merge by their log-sum-exp, whose rounding is large where the scores are."""
    dtype, lowest = q.dtype, torch.finfo(wide(q.dtype)).min / 2
    q, k, v = (x.to(wide(dtype)) for x in (q, k, v))
    scores = (q @ k.mT * scale).masked_fill(~visible, lowest)
    out, lse = q.new_zeros(()), q.new_full((), lowest)
    for block, values in zip(scores.detach().chunk(blocks, -1), v.detach().chunk(blocks, -2)):
        block_lse = block.logsumexp(-1, keepdim=True)
        total = lse.logaddexp(block_lse)
        out, lse = out * (lse - total).exp() + (block - block_lse).exp() @ values * (block_lse - total).exp(), total
    # This is 0, and its gradient is flash attention's backward, which works from the merged output and log-sum-exp.
    weights = (scores - lse).exp()
    zero = weights @ v - weights.sum(-1, keepdim=True) * out
    return (out + (zero - zero.detach())).to(dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Summed in float32 and then rounded, as accelerators do. Most CPUs have no quick half-precision matmul."""
    return (a.to(wide(a.dtype)) @ b.to(wide(b.dtype))).to(a.dtype)


def by_torch(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
