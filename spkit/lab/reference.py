"""Seeded attention inputs and their right answer: unsharded, float64, on the CPU, in memory linear in S.

The reference shares no code with the library's kernel or masks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spkit.lab.verdict import Convert, Truth, in_float64, largest, tolerance, yardstick
from spkit.layout.problem import Problem
from spkit.ops.transport import current_device

ALL_ROWS_UP_TO = 256
SAMPLED_ROWS = 64
DIRT = 1000.0  # what pad rows hold: large, so that a leak shows, and finite, since some chips turn NaN into 0


@dataclass(frozen=True)
class AttentionCase:
    """`values` is "random", or a probe with Q = K = 0, where V is each token's number or each K/V head's.

    `any_kernel` is for code whose kernel is unknown, and may keep its scores in the inputs' dtype as torch's does not.
    """

    problem: Problem
    seed: int = 0
    values: str = "random"
    any_kernel: bool = False

    @cached_property
    def rows(self) -> Tensor:
        """The query rows that are checked: all, or a seeded sample with each shard's edges and the last token."""
        padding = self.problem.padding
        if padding.seq_len <= ALL_ROWS_UP_TO:
            return torch.arange(padding.seq_len)
        edges = [at for rank in range(padding.world_size) for span in padding.spans(rank) for at in (span[0], span[-1])]
        sample = torch.randint(padding.seq_len, (SAMPLED_ROWS,), generator=torch.Generator().manual_seed(self.seed))
        return torch.cat([torch.tensor(edges), sample]).unique()

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The whole q, k and v, and the upstream gradient of the checked rows.

        The other rows' upstream gradient is zero, which makes every entry of dq, dk and dv checkable.
        """
        problem, generator = self.problem, torch.Generator().manual_seed(self.seed)
        geometry, seq_len = problem.geometry, problem.padding.seq_len
        q, k, v = (torch.randn(problem.batch, seq_len, *shape, generator=generator) for shape in geometry.shapes)
        upstream = torch.randn(problem.batch, len(self.rows), geometry.heads, geometry.v_dim, generator=generator)
        if self.values != "random":
            numbers = torch.arange(1, seq_len + 1)[:, None] if self.values == "tokens" else torch.arange(v.size(2))
            q, k, v, upstream = q * 0, k * 0, v * 0 + numbers[..., None], upstream * 0 + 1
        dtype = getattr(torch, problem.dtype)
        return q.to(dtype), k.to(dtype), v.to(dtype), upstream.to(dtype)

    def shards(self, rank: int, fill: float = DIRT) -> list[Tensor]:
        shards = (self.problem.padding.shard(x, rank, dim=1, fill=fill) for x in self.tensors[:3])
        return [x.to(current_device()).requires_grad_() for x in shards]

    def upstream(self, rank: int) -> Tensor:
        padding, sampled = self.problem.padding, self.tensors[3]
        shard = sampled.new_zeros(sampled.size(0), padding.shard_len, *sampled.shape[2:])
        in_shard, in_sample = self._checked_on(rank)
        shard[:, in_shard] = sampled[:, in_sample]
        return shard.to(current_device())

    def truth(self, rank: int) -> Truth:
        padding, answer = self.problem.padding, self._solve(_by_definition, in_float64)
        out, *grads = answer
        in_shard, in_sample = self._checked_on(rank)
        real = padding.positions(rank)[: padding.real_len(rank)]
        sampled_dq, dq = grads[0], grads[0].new_zeros(grads[0].size(0), len(real), *grads[0].shape[2:])
        dq[:, in_shard] = sampled_dq[:, in_sample]
        expected = [dq, grads[1][:, real], grads[2][:, real]]
        return Truth(in_shard, out[:, in_sample], expected, *self._tolerances(answer))

    def _tolerances(self, answer: list[Tensor]) -> list[float]:
        """For the output, and for the gradients."""
        parts, dtype = (slice(1), slice(1, None)), self.tensors[0].dtype
        if self.values != "random":  # a probe's few values may happen to round exactly, so it goes by random ones
            twin = replace(self, values="random")
            theirs = twin._solve(_by_definition, in_float64)
            limits = zip(twin._tolerances(theirs), parts)
            return [limit * largest(answer[part]) / largest(theirs[part]) for limit, part in limits]
        kernels = [_by_torch, _by_definition] if self.any_kernel else [_by_torch]
        plain = [yardstick(partial(self._solve, kernel), dtype, current_device()) for kernel in kernels]
        return [max(tolerance(result[part], answer[part], dtype) for result in plain) for part in parts]

    def _checked_on(self, rank: int) -> tuple[Tensor, Tensor]:
        """The checked rows that this rank holds, as rows of its shard and of the sample."""
        positions = self.problem.padding.positions(rank)
        in_shard = torch.isin(positions, self.rows).nonzero()[:, 0]
        return in_shard, torch.searchsorted(self.rows, positions[in_shard])

    def _solve(self, attend: Callable[..., Tensor], convert: Convert) -> list[Tensor]:
        """The checked rows' output and dq, and the whole dk and dv. One head at a time, to bound the scores."""
        mask, (q, k, v, upstream) = self.problem.mask, self.tensors
        i, j = self.rows[:, None], torch.arange(k.size(1))
        bounds = torch.tensor(mask.bounds)
        visible = torch.bucketize(i, bounds, right=True) == torch.bucketize(j, bounds, right=True)
        visible &= ((j <= i) | (not mask.causal)) & ((i - j).abs() < (mask.window or k.size(1)))

        q, k, v, upstream = (convert(x.detach()) for x in (q[:, self.rows], k, v, upstream))
        out, dq, dk, dv = (torch.zeros_like(x) for x in (upstream, q, k, v))
        per_kv = q.size(2) // k.size(2)
        for head in range(q.size(2)):
            kv = head // per_kv
            inputs = [x.clone().requires_grad_() for x in (q[:, :, head], k[:, :, kv], v[:, :, kv])]
            with torch.enable_grad():
                result = attend(*inputs, visible.to(q.device))
            grads = torch.autograd.grad(result, inputs, upstream[:, :, head])
            out[:, :, head], dq[:, :, head] = result.detach(), grads[0]
            dk[:, :, kv] += grads[1]
            dv[:, :, kv] += grads[2]
        return [out, dq, dk, dv]


def _by_definition(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    scores = q @ k.mT / q.size(-1) ** 0.5
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) @ v


def _by_torch(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    return scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], attn_mask=visible)[:, 0]


@lru_cache(maxsize=1)
def solved(problem: Problem, seed: int, rank: int) -> tuple[AttentionCase, Truth]:
    """Kept from one method of a sweep to the next."""
    case = AttentionCase(problem, seed)
    return case, case.truth(rank)
