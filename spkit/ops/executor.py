"""The executor: any plan, forward and backward. docs/executor.md follows one call through it.

Ulysses and gather_kv have one step, and a ring has one for each team. Key tiles have one, and merge at the end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor

from spkit.layout.padding import extend
from spkit.ops.groups import Group, sum_dtype
from spkit.ops.schedule import Exchange, Schedule
from spkit.ops.tile import Partial, TileAttention

LocalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Executor:
    """q and each of kv are [batch, seq/P, heads, dim], and so is the output, with zeros in its pad rows."""

    schedule: Schedule

    def attend(self, q: Tensor, kv: Sequence[Tensor], scale: float, group: Group) -> Tensor:
        tile = TileAttention(self.schedule.kernel, scale, self.schedule.problem.geometry.v_dim)
        out, _ = PlannedAttention.apply(self.schedule, tile, group, *self._real_rows(q, *kv))
        return self._padded(out)

    def attend_by(self, local_attn: LocalAttention, q: Tensor, kv: Sequence[Tensor], group: Group) -> Tensor:
        """A kernel of the user's has no LSE, so it takes one step, and autograd finds its backward."""
        schedule = self.schedule
        q, *kv = _send(schedule.spread, group, *self._real_rows(q, *kv))
        k, v = kv[0], kv[1] if len(kv) > 1 else kv[0][..., : schedule.problem.geometry.v_dim]
        if q.size(1):
            counts = schedule.plan.queries_per_kv_head(schedule.rank)
            repeats = [count // gcd(*counts) for count in counts]  # so that each K/V head has as many query heads
            out = local_attn(q, repeat_heads(k, repeats), repeat_heads(v, repeats))
        else:  # nothing to do, but backward must still lead through the exchange
            out = (q.sum() + k.sum() + v.sum()).expand(*q.shape[:3], v.size(3))
        del q, k, v, kv
        return self._padded(*_send(schedule.like_queries.back, group, out))

    def _real_rows(self, *shards: Tensor) -> Sequence[Tensor]:
        rows = self.schedule.real_len
        return shards if rows == shards[0].size(1) else [x[:, :rows] for x in shards]

    def _padded(self, out: Tensor) -> Tensor:
        return extend(out, self.schedule.plan.padding.shard_len, dim=1).contiguous()


class PlannedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Schedule, tile: TileAttention, group: Group, q: Tensor, *kv: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype, key_ranks = q.dtype, schedule.plan.key_ranks
        q, *first_kv = schedule.spread.send([q, *kv], group)

        result = Partial.of_no_keys(q, tile.v_dim) if schedule.later_keys else None
        for blocks, step_kv in zip(schedule.blocks, _kv_by_step(schedule, first_kv, kv, group)):
            result = tile.forward(q, step_kv, blocks, result)
        assert result

        if key_ranks > 1:  # a query's partial results meet on the rank that holds it
            (packed,) = schedule.partial_results.send([result.packed(dtype)], group)
            result = Partial.unpacked(packed.unflatten(1, (key_ranks, schedule.real_len)), dtype).merged(1)
        result = Partial(result.out.to(dtype), result.lse)
        if key_ranks == 1 and schedule.plan.moves_queries:
            out = schedule.like_queries.back.send([result.out], group)[0].detach()  # a view could not be written to
        else:
            out = result.out.clone(memory_format=torch.contiguous_format)  # nor could what backward reads

        link = q.new_empty(0)  # by which a second derivative finds its way here, to be refused
        ctx.schedule, ctx.tile, ctx.group, ctx.kv_tensors = schedule, tile, group, len(kv)
        ctx.save_for_backward(link, q, *result, *first_kv, *(kv if schedule.later_keys else ()))
        return out, link

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        link, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that the tiles can be freed before their gradients travel
        with torch.no_grad():
            tile_grads, later_dkv = _backward_in_tile(ctx, saved, grad)
            del saved
            dq, *dkv = ctx.schedule.spread.back.send([x.to(grad.dtype) for x in tile_grads], ctx.group)
            if later_dkv:
                dkv = [later.add_(first).to(grad.dtype) for first, later in zip(dkv, later_dkv)]
        if torch.is_grad_enabled():
            dq, *dkv = (_Final.apply(x, link, grad) for x in (dq, *dkv))
        return None, None, None, dq, *dkv


def _backward_in_tile(ctx: Any, saved: list[Tensor], grad: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of what `spread` brought; and for a ring, what its later steps add to those of this rank's kv."""
    schedule, tile, group, dtype = ctx.schedule, ctx.tile, ctx.group, grad.dtype
    q, out, lse, *saved_kv = saved
    result, first_kv, kv = Partial(out, lse), saved_kv[: ctx.kv_tensors], saved_kv[ctx.kv_tensors :]

    (grad,) = schedule.like_queries.send([grad], group)
    if schedule.plan.key_ranks > 1:  # each tile needs the merged result
        (packed,) = schedule.like_queries.send([result.packed(dtype)], group)
        result = Partial.unpacked(packed, dtype)

    kv_by_step = _kv_by_step(schedule, first_kv, kv, group)
    dq, first_dkv = tile.backward(q, next(kv_by_step), schedule.blocks[0], result, grad)
    later_dkv = [torch.zeros_like(x, dtype=sum_dtype(dtype)) for x in kv]
    returning = None
    for exchange, blocks, step_kv in zip(schedule.later_keys, schedule.blocks[1:], kv_by_step):
        dq, step_dkv = tile.backward(q, step_kv, blocks, result, grad, dq)
        _add_arrivals(later_dkv, returning)  # the last step's have travelled meanwhile
        returning = exchange.back.start([x.to(dtype) for x in step_dkv], group)
    _add_arrivals(later_dkv, returning)
    return [dq, *first_dkv], later_dkv


class _Final(torch.autograd.Function):
    """Marks a gradient that has no gradient. `once_differentiable` would sometimes let that pass for 0."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *depends_on: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("spkit's attention kernels have no second derivative. Pass a local_attn that has one.")


def _kv_by_step(
    schedule: Schedule, step_kv: Sequence[Tensor], shard_kv: Sequence[Tensor], group: Group
) -> Iterator[Sequence[Tensor]]:
    """While the caller computes with one step's K and V, the next step's travel."""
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
    return torch.cat([head.expand(-1, -1, count, -1) for head, count in zip(x.split(1, 2), counts)], 2)


def _send(exchange: Exchange, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
    if any(exchange.tensor_routes) and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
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
