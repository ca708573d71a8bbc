"""Differentiable reduce-scatter, all-gather and all-reduce over a padded sequence.

Each is a custom operator, so a compiled graph holds it whole, gradient included. The group's size is an argument
even where the name would do, because torch's compile cache outlives the process and tells graphs by their arguments.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import first_supported
from spkit.layout.padding import Layout, Padding, PadRows, find_layout
from spkit.ops.groups import (
    Group,
    chip_of,
    differentiate,
    name_of,
    named,
    rank_and_size,
    stack_ranks,
    sum_dtype,
    with_rows,
)
from spkit.ops.ulysses import swap_parts


def reduce_scatter(x: Tensor, *, group: Group = None, dim: int = 0, order: str | Layout = "contiguous") -> Tensor:
    """[seq, ...] -> [seq/P, ...]: pad, sum over the ranks, and keep this rank's rows."""
    layout = find_layout(order, x.size(dim), rank_and_size(group)[1])
    return reduce_scatter_op(x, layout.shard_len, layout.world_size, name_of(group), dim, *as_operands(layout))


def all_gather(
    x: Tensor, seq_len: int, *, group: Group = None, dim: int = 0, order: str | Layout = "contiguous"
) -> Tensor:
    """[seq/P, ...] -> [seq, ...]: join the shards and drop the pad rows."""
    layout = find_layout(order, seq_len, rank_and_size(group)[1])
    return all_gather_op(x, layout.seq_len, layout.world_size, name_of(group), dim, *as_operands(layout))


def as_operands(layout: Layout) -> tuple[str, Tensor | None]:
    """An operator takes a layout as a name or a tensor of spans, so that a new layout needs no new compilation."""
    return (layout.order, None) if isinstance(layout, Padding) else ("", torch.from_numpy(layout.table))


def from_operands(order: str, spans: Tensor | None, seq_len: int, world_size: int) -> Layout:
    if spans is None:
        return Padding(seq_len, world_size, order)
    return _of_spans(spans.numpy().tobytes(), seq_len, world_size)


@lru_cache(maxsize=16)
def _of_spans(table: bytes, seq_len: int, world_size: int) -> Layout:
    spans_by_rank: list[list[range | PadRows]] = [[] for _ in range(world_size)]
    for start, stop, rank in np.frombuffer(table, np.int64).reshape(-1, 3).tolist():
        spans_by_rank[rank].append(range(start, stop) if start < seq_len else PadRows(stop - start))
    return Layout(spans_by_rank)


def all_reduce(x: Tensor, *, group: Group = None) -> Tensor:
    """The sum of x over the ranks, as a new tensor."""
    return all_reduce_op(x, rank_and_size(group)[1], name_of(group))


def _sum_ranks(stacked: Tensor) -> Tensor:
    return stacked.sum(0, dtype=sum_dtype(stacked.dtype)).to(stacked.dtype)


@torch.library.custom_op("spkit::reduce_scatter", mutates_args=())
def reduce_scatter_op(
    x: Tensor, shard_len: int, world_size: int, group_name: str, dim: int, order: str, spans: Tensor | None
) -> Tensor:
    group, layout = named(group_name), from_operands(order, spans, x.size(dim), world_size)
    parts = layout.to_rank_order(x.movedim(dim, 0)).unflatten(0, (world_size, shard_len))
    # gloo's own reduce-scatter puts twice the ideal bytes on the wire.
    ways = ["all_to_all", "reduce_scatter"] if x.device.type == "cpu" else ["reduce_scatter", "all_to_all"]
    way = world_size > 1 and first_supported(chip_of(x.device.type), [*ways, "all_gather"], x.dtype, world_size)
    if way == "reduce_scatter":
        mine = x.new_empty(parts.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed in torch 2.13
        scatter(mine, parts.contiguous().flatten(0, 1), group=group)
    else:
        mine = _sum_ranks(swap_parts(parts, group) if way else parts)
    return mine.movedim(0, dim).contiguous()


@torch.library.custom_op("spkit::all_gather", mutates_args=())
def all_gather_op(
    x: Tensor, seq_len: int, world_size: int, group_name: str, dim: int, order: str, spans: Tensor | None
) -> Tensor:
    layout = from_operands(order, spans, seq_len, world_size)
    layout.require_shard(x.size(dim))
    if world_size == 1:
        shards = x.movedim(dim, 0).clone()
    else:
        first_supported(chip_of(x.device.type), ["all_gather"], x.dtype, world_size)
        shards = stack_ranks(x.movedim(dim, 0), named(group_name)).flatten(0, 1)
    return layout.from_rank_order(shards).movedim(0, dim).contiguous()


@torch.library.custom_op("spkit::all_reduce", mutates_args=())
def all_reduce_op(x: Tensor, world_size: int, group_name: str) -> Tensor:
    way = world_size > 1 and first_supported(chip_of(x.device.type), ["all_reduce", "all_gather"], x.dtype, world_size)
    if way == "all_gather":
        return _sum_ranks(stack_ranks(x, named(group_name)))
    total = x.clone(memory_format=torch.contiguous_format)
    if way:
        dist.all_reduce(total, group=named(group_name))
    return total


reduce_scatter_op.register_fake(lambda x, shard_len, size, group, dim, *_: with_rows(x, shard_len, dim))
all_gather_op.register_fake(lambda x, seq_len, size, group, dim, *_: with_rows(x, seq_len, dim))
all_reduce_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def _transposed(op: Any) -> Any:
    """Reduce-scatter and all-gather are each other's gradient, which has the input's rows."""
    return lambda grad, shape, rows, size, group, dim, *layout: op(grad, shape[dim], size, group, dim, *layout)


differentiate(reduce_scatter_op, _transposed(all_gather_op))
differentiate(all_gather_op, _transposed(reduce_scatter_op))
differentiate(all_reduce_op, lambda grad, shape, *args: all_reduce_op(grad, *args))
