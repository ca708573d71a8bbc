"""Differentiable reduce-scatter, all-gather and all-reduce over a padded sequence.

Each is a custom operator, so a compiled graph holds it whole, gradient included. The group's size is an argument
even where the name would do, because torch's compile cache outlives the process and tells graphs by their arguments.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import first_supported
from spkit.layout.padding import Padding
from spkit.ops.transport import Group, all_to_all, chip_of, name_of, named, place, stack_ranks, sum_dtype, with_rows


def reduce_scatter(x: Tensor, *, group: Group = None, dim: int = 0, order: str = "contiguous") -> Tensor:
    """[seq, ...] -> [seq/P, ...]: pad, sum over the ranks, and keep this rank's rows."""
    return reduce_scatter_op(x, place(group)[1], name_of(group), dim, order)


def all_gather(x: Tensor, seq_len: int, *, group: Group = None, dim: int = 0, order: str = "contiguous") -> Tensor:
    """[seq/P, ...] -> [seq, ...]: join the shards and drop the pad rows."""
    padding = Padding(seq_len, place(group)[1], order)
    return all_gather_op(x, padding.seq_len, padding.world_size, name_of(group), dim, order)


def all_reduce(x: Tensor, *, group: Group = None) -> Tensor:
    """The sum of x over the ranks, as a new tensor."""
    return all_reduce_op(x, place(group)[1], name_of(group))


def _sum_ranks(stacked: Tensor) -> Tensor:
    return stacked.sum(0, dtype=sum_dtype(stacked.dtype)).to(stacked.dtype)


@torch.library.custom_op("spkit::reduce_scatter", mutates_args=())
def reduce_scatter_op(x: Tensor, world_size: int, group_name: str, dim: int, order: str) -> Tensor:
    group = named(group_name)
    parts = Padding(x.size(dim), world_size, order).to_rank_order(x.movedim(dim, 0)).unflatten(0, (world_size, -1))
    # gloo's own reduce-scatter puts twice the ideal bytes on the wire.
    ways = ["all_to_all", "reduce_scatter"] if x.device.type == "cpu" else ["reduce_scatter", "all_to_all"]
    way = world_size > 1 and first_supported(chip_of(x.device.type), [*ways, "all_gather"], x.dtype, world_size)
    if way == "reduce_scatter":
        mine = x.new_empty(parts.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed in torch 2.13
        scatter(mine, parts.contiguous().flatten(0, 1), group=group)
    elif way == "all_gather":
        mine = _sum_ranks(stack_ranks(parts, group)[:, place(group)[0]])
    else:
        mine = _sum_ranks(all_to_all(parts, group) if way else parts)
    return mine.movedim(0, dim).contiguous()


@torch.library.custom_op("spkit::all_gather", mutates_args=())
def all_gather_op(x: Tensor, seq_len: int, world_size: int, group_name: str, dim: int, order: str) -> Tensor:
    padding = Padding(seq_len, world_size, order)
    padding.require_shard(x.size(dim))
    if world_size == 1:
        shards = x.movedim(dim, 0).clone()
    else:
        first_supported(chip_of(x.device.type), ["all_gather"], x.dtype, world_size)
        shards = stack_ranks(x.movedim(dim, 0), named(group_name)).flatten(0, 1)
    return padding.from_rank_order(shards).movedim(0, dim).contiguous()


@torch.library.custom_op("spkit::all_reduce", mutates_args=())
def all_reduce_op(x: Tensor, world_size: int, group_name: str) -> Tensor:
    way = world_size > 1 and first_supported(chip_of(x.device.type), ["all_reduce", "all_gather"], x.dtype, world_size)
    if way == "all_gather":
        return _sum_ranks(stack_ranks(x, named(group_name)))
    total = x.clone(memory_format=torch.contiguous_format)
    if way:
        dist.all_reduce(total, group=named(group_name))
    return total


@reduce_scatter_op.register_fake
def _(x: Tensor, world_size: int, group_name: str, dim: int, order: str) -> Tensor:
    return with_rows(x, Padding(x.size(dim), world_size, order).shard_len, dim)


@all_gather_op.register_fake
def _(x: Tensor, seq_len: int, world_size: int, group_name: str, dim: int, order: str) -> Tensor:
    return with_rows(x, seq_len, dim)


all_reduce_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def differentiate(op: Any, backward: Any) -> None:
    """Give `op(x, *args)` the gradient `backward(grad, x.shape, *args)`."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.args = inputs[0].shape, inputs[1:]

    op.register_autograd(
        lambda ctx, grad: (backward(grad, ctx.shape, *ctx.args), *[None] * len(ctx.args)), setup_context=keep
    )


differentiate(
    reduce_scatter_op,
    lambda grad, shape, size, group, dim, order: all_gather_op(grad, shape[dim], size, group, dim, order),
)
differentiate(all_gather_op, lambda grad, shape, seq_len, *args: reduce_scatter_op(grad, *args))
differentiate(all_reduce_op, lambda grad, shape, *args: all_reduce_op(grad, *args))
