"""The executor: any plan, forward and backward. docs/executor.md follows one call through it.

It has the steps of ulysses.py: shards travel to tiles, each rank attends within its tile, and outputs travel back.
A ring fetches more keys as it attends. Where keys are split, a query's partial results meet and merge.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spkit.layout.padding import concat
from spkit.ops.groups import Group, sum_dtype
from spkit.ops.schedule import Exchange, Schedule
from spkit.ops.tile import Partial, TileAttention, attend_by_torch

LocalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Executor:
    """q and each of kv are [batch, seq/P, heads, dim], and so is the output, with zeros in its pad rows."""

    schedule: Schedule

    def attend(self, q: Tensor, kv: Sequence[Tensor], scale: float, group: Group) -> Tensor:
        schedule = self.schedule
        if schedule.suits_torch or (schedule.has_whole_rows and _is_transformed()):
            return self.attend_by(_torchs_kernel(schedule, scale), q, kv, group)
        q, *kv = self._real_rows(q, *kv)
        q, *tile_kv = _send(schedule.spread, group, q, *kv)
        tile = TileAttention(schedule.kernel, scale, schedule.problem.geometry.v_dim)
        out = PlannedAttention.apply(schedule, tile, group, q, *tile_kv, *(kv if schedule.later_keys else ()))
        del q, tile_kv
        if schedule.plan.key_ranks == 1:  # or it has come back already, to be merged
            (out,) = _send(schedule.like_queries.back, group, out)
        return self._padded(out)

    def attend_by(self, local_attn: LocalAttention, q: Tensor, kv: Sequence[Tensor], group: Group) -> Tensor:
        """A kernel of the user's has no LSE, so it takes one step, and autograd finds its backward."""
        schedule = self.schedule
        out = _in_tile(schedule, local_attn, *_send(schedule.spread, group, *self._real_rows(q, *kv)))
        return self._padded(*_send(schedule.like_queries.back, group, out))

    def _real_rows(self, *shards: Tensor) -> Sequence[Tensor]:
        if self.schedule.real_len == shards[0].size(1):
            return shards
        return [x[:, self.schedule.real_rows] for x in shards]

    def _padded(self, out: Tensor) -> Tensor:
        batch, rows, heads, dim = out.shape
        shard_len = self.schedule.plan.padding.shard_len
        if rows == shard_len:
            return out.contiguous()
        shard = out.new_zeros(batch, shard_len, heads, dim)
        shard[:, self.schedule.real_rows] = out
        return shard


class PlannedAttention(torch.autograd.Function):
    """Attention within a tile. `kv` is the tile's for the first step, followed in a ring by this rank's shard of it."""

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, tile: TileAttention, group: Group, q: Tensor, *kv: Tensor) -> Tensor:
        dtype, key_ranks = q.dtype, schedule.plan.key_ranks
        result = Partial.of_no_keys(q, tile.v_dim) if schedule.later_keys else None
        for blocks, step_kv in zip(schedule.blocks, _kv_by_step(schedule, kv, group)):
            result = tile.forward(q, step_kv, blocks, result)
        assert result

        if key_ranks > 1:  # a query's partial results meet on the rank that holds it
            (packed,) = schedule.partial_results.send([result.packed(dtype)], group)
            result = Partial.unpacked(packed.unflatten(1, (key_ranks, schedule.real_len)), dtype).merged(1)
        result = Partial(result.out.to(dtype), result.lse)

        ctx.schedule, ctx.tile, ctx.group = schedule, tile, group
        ctx.save_for_backward(*result, q, *kv)
        if key_ranks == 1 and schedule.plan.moves_queries:
            return result.out.detach()
        return result.out.clone(memory_format=torch.contiguous_format)  # the caller may write to this one

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, *kv = ctx.saved_tensors
        with torch.no_grad():
            gradients = _gradients(ctx.schedule, ctx.tile, ctx.group, q, kv, Partial(out, lse), grad)
        if torch.is_grad_enabled():
            gradients = _SecondDerivative.apply(ctx.schedule, ctx.tile.scale, gradients, grad, q, *kv)
        return None, None, None, *gradients


def _gradients(
    schedule: Schedule, tile: TileAttention, group: Group, q: Tensor, kv: list[Tensor], result: Partial, grad: Tensor
) -> list[Tensor]:
    """Of q and of each of kv."""
    dtype = grad.dtype
    if schedule.plan.key_ranks > 1:  # each tile needs the merged result, and its gradient
        (grad,) = schedule.like_queries.send([grad], group)
        (packed,) = schedule.like_queries.send([result.packed(dtype)], group)
        result = Partial.unpacked(packed, dtype)

    kv_by_step = _kv_by_step(schedule, kv, group)
    dq, first_dkv = tile.backward(q, next(kv_by_step), schedule.blocks[0], result, grad)
    shard_dkv = [torch.zeros_like(x, dtype=sum_dtype(dtype)) for x in kv[schedule.kv_tensors :]]
    returning = None
    for exchange, blocks, step_kv in zip(schedule.later_keys, schedule.blocks[1:], kv_by_step):
        dq, step_dkv = tile.backward(q, step_kv, blocks, result, grad, dq)
        _add_arrivals(shard_dkv, returning)  # the last step's have travelled meanwhile
        returning = exchange.back.start([x.to(dtype) for x in step_dkv], group)
    _add_arrivals(shard_dkv, returning)
    return [x.to(dtype) for x in (dq, *first_dkv, *shard_dkv)]


def _kv_by_step(schedule: Schedule, kv: Sequence[Tensor], group: Group) -> Iterator[Sequence[Tensor]]:
    """While the caller computes with one step's K and V, the next step's travel."""
    step_kv, shard_kv = kv[: schedule.kv_tensors], kv[schedule.kv_tensors :]
    for exchange in schedule.later_keys:
        arriving = exchange.start(shard_kv, group)
        yield step_kv
        step_kv = arriving()
    yield step_kv


def _add_arrivals(totals: list[Tensor], arriving: Callable[[], list[Tensor]] | None) -> None:
    if arriving:
        for total, part in zip(totals, arriving()):
            total.add_(part)


def repeat_heads(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Head j of x, `counts[j]` times. Its gradient is a sum of an expansion, which torch makes in fp32."""
    if max(counts, default=1) == 1:
        return x
    if len(set(counts)) == 1:
        return x[:, :, :, None].expand(-1, -1, -1, counts[0], -1).flatten(2, 3)
    return concat([head.expand(-1, -1, count, -1) for head, count in zip(x.split(1, 2), counts)], 2)


def _send(exchange: Exchange, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
    if any(exchange.moves) and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _Send.apply(exchange, group, *tensors)
    return exchange.send(tensors, group)


class _Send(torch.autograd.Function):
    """One node for all the tensors, so that every rank makes the same calls in backward whatever its kernel used."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange, ctx.group = exchange, group
        return tuple(x.detach() for x in exchange.send(tensors, group))  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_send(ctx.exchange.back, ctx.group, *grads)


def _in_tile(schedule: Schedule, local_attn: LocalAttention, q: Tensor, *kv: Tensor) -> Tensor:
    """`local_attn` on a tile's q and kv, with as many query heads for each K/V head."""
    k, v = kv[0], kv[-1]
    if schedule.problem.latent:
        v = k[..., : schedule.problem.geometry.v_dim]
    if not q.size(1):  # nothing to do, but backward must still lead through the exchange
        return (q.sum() + k.sum() + v.sum()).expand(*q.shape[:3], v.size(3))
    counts = schedule.plan.queries_per_kv_head(schedule.rank)
    repeats = [count // gcd(*counts) for count in counts]
    return local_attn(q, repeat_heads(k, repeats), repeat_heads(v, repeats))


# spkit's kernels have a first derivative alone. For anything more, torch's own attention takes their place.


def _is_transformed() -> bool:
    """Whether this call is under torch.func or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _torchs_kernel(schedule: Schedule, scale: float) -> LocalAttention:
    return partial(attend_by_torch, visible=schedule.visible(step=0), scale=scale)


class _SecondDerivative(torch.autograd.Function):
    """Hands on the kernels' gradients. The score matrix is built only if those are differentiated in their turn."""

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, scale: float, gradients: list[Tensor], *grad_q_kv: Tensor) -> Any:
        ctx.schedule, ctx.scale = schedule, scale
        ctx.save_for_backward(*grad_q_kv)
        return tuple(x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.schedule.has_whole_rows:
            raise RuntimeError('A ring, or a plan that splits the keys, has no second derivative. Use "ulysses".')
        attend = partial(_in_tile, ctx.schedule, _torchs_kernel(ctx.schedule, ctx.scale))

        def gradients(grad: Tensor, *q_kv: Tensor) -> Any:
            return torch.func.vjp(attend, *q_kv)[1](grad)

        with sdpa_kernel(SDPBackend.MATH):
            return None, None, None, *torch.func.vjp(gradients, *ctx.saved_tensors)[1](grads)
