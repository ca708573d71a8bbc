"""vllm-ascend's FlashComm v1: a reduce-scatter and an all-gather in place of a tensor-parallel all-reduce.

A compiled graph does not notice ambient state, so the functions hand the context to their operators as arguments.
"""

from typing import Any

import torch
from torch import Tensor

from spkit.compat.context import current
from spkit.layout.padding import Padding, concat
from spkit.ops.collectives import all_gather_op, all_reduce_op, reduce_scatter
from spkit.ops.groups import differentiate, name_of, named, rank_and_size, with_rows


def maybe_chunk_residual(x: Tensor, residual: Tensor) -> Tensor:
    """With FlashComm on, this rank's shard of the residual. One that is a shard already passes through."""
    context = current()
    if not context.flashcomm_v1_enabled or not context.padding:
        return residual
    context.padding.is_full(x.size(0), "x")
    if not context.padding.is_full(residual.size(0), "The residual"):
        return residual
    return _chunk_residual(residual, *rank_and_size(context.group))


def maybe_all_gather_and_maybe_unpad(x: Tensor, label: bool) -> Tensor:
    """With FlashComm on and `label` true, [tokens/P, ...] -> [tokens, ...]."""
    context = current()
    if not context.flashcomm_v1_enabled or not context.padding:
        return x
    if not label:
        context.padding.is_full(x.size(0), "x")
        return x
    return _gather_and_unpad(x, context.padding.seq_len, context.padding.world_size, name_of(context.group))


def maybe_pad_and_reduce(x: Tensor) -> Tensor:
    """The sum over ranks: this rank's shard of it with FlashComm on, and all of it with FlashComm off."""
    context = current()
    if context.flashcomm_v1_enabled and context.padding:
        context.padding.require_full(x.size(0), "x")
    elif context.padding:
        context.padding.is_full(x.size(0), "x")
    return _pad_and_reduce(x, context.flashcomm_v1_enabled, rank_and_size(context.group)[1], name_of(context.group))


@torch.library.custom_op("spkit::maybe_chunk_residual", mutates_args=())
def _chunk_residual(residual: Tensor, rank: int, world_size: int) -> Tensor:
    return Padding(residual.size(0), world_size).shard(residual, rank).contiguous()


@torch.library.custom_op("spkit::maybe_all_gather_and_maybe_unpad", mutates_args=())
def _gather_and_unpad(x: Tensor, num_tokens: int, world_size: int, group_name: str) -> Tensor:
    return all_gather_op(x, num_tokens, world_size, group_name, 0, "contiguous", None)


@torch.library.custom_op("spkit::maybe_pad_and_reduce", mutates_args=())
def _pad_and_reduce(x: Tensor, enabled: bool, world_size: int, group_name: str) -> Tensor:
    if enabled:
        return reduce_scatter(x, group=named(group_name))
    return all_reduce_op(x, world_size, group_name)


def _shard_like(x: Tensor, world_size: int) -> Tensor:
    return with_rows(x, Padding(x.size(0), world_size).shard_len)


def _unchunk(grad: Tensor, shape: Any, rank: int, world_size: int) -> Tensor:
    shards = [grad if other == rank else torch.zeros_like(grad) for other in range(world_size)]
    return Padding(shape[0], world_size).from_rank_order(concat(shards))


def _unreduce(grad: Tensor, shape: Any, enabled: bool, world_size: int, group_name: str) -> Tensor:
    if enabled:
        return _gather_and_unpad(grad, shape[0], world_size, group_name)
    return all_reduce_op(grad, world_size, group_name)


_chunk_residual.register_fake(lambda residual, rank, world_size: _shard_like(residual, world_size))
_gather_and_unpad.register_fake(lambda x, num_tokens, *_: with_rows(x, num_tokens))
_pad_and_reduce.register_fake(lambda x, enabled, size, _: _shard_like(x, size) if enabled else x.new_empty(x.shape))
differentiate(_chunk_residual, _unchunk)
differentiate(_gather_and_unpad, lambda grad, shape, num_tokens, *args: _pad_and_reduce(grad, True, *args))
differentiate(_pad_and_reduce, _unreduce)
