"""Inner SP, xtuner's way to head counts that P does not divide, and the baseline that the plans are set against.

With g = P / gcd(H, P), each run of g neighbouring ranks shares H·g/P heads. An all-to-all hands each of them a g-th of
those heads' channels, and a gather among the g makes the heads whole, so all g compute the same attention.
"""

import torch
from torch import Tensor

from spkit.layout.chips import first_supported
from spkit.layout.problem import inner_size
from spkit.ops.collectives import differentiate
from spkit.ops.transport import Group, all_to_all, chip_of, name_of, named, place, stack_ranks


def to_heads(x: Tensor, group: Group) -> Tensor:
    """[batch, seq/P, heads, dim] -> [batch, padded seq, heads·g/P, dim]"""
    ranks = place(group)[1]
    size = inner_size(x.size(2), ranks, x.size(3))
    if size == 1:
        return swap(x, 2, 1, group)
    # [batch, seq/P, team, head, member, channel] -> [rank, batch, seq/P, head, channel]
    parts = x.unflatten(3, (size, -1)).unflatten(2, (ranks // size, -1)).permute(2, 4, 0, 1, 3, 5).flatten(0, 1)
    slices = _all_to_all(parts, name_of(group)).movedim(0, 1).flatten(1, 2)
    return _join_channels(slices, size, name_of(group))


def to_tokens(x: Tensor, heads: int, group: Group) -> Tensor:
    """[batch, padded seq, heads·g/P, dim] -> [batch, seq/P, heads, dim]"""
    ranks = place(group)[1]
    size = inner_size(heads, ranks, x.size(3))
    if size == 1:
        return swap(x, 1, 2, group)
    parts = _my_channels(x, size, name_of(group)).unflatten(1, (ranks, -1)).movedim(1, 0)
    slices = _all_to_all(parts, name_of(group)).unflatten(0, (-1, size))
    return slices.permute(2, 3, 0, 4, 1, 5).flatten(4, 5).flatten(2, 3)


def swap(x: Tensor, scatter_dim: int, gather_dim: int, group: Group) -> Tensor:
    """The plain all-to-all: cut one dimension P ways, and join what arrives along another."""
    parts = x.unflatten(scatter_dim, (place(group)[1], -1)).movedim(scatter_dim, 0)
    return _all_to_all(parts, name_of(group)).movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)


def _by_gather(x: Tensor, ranks: int) -> bool:
    return first_supported(chip_of(x.device.type), ("all_to_all", "all_gather"), x.dtype, ranks) == "all_gather"


@torch.library.custom_op("spkit::all_to_all", mutates_args=())
def _all_to_all(parts: Tensor, group_name: str) -> Tensor:
    group = named(group_name)
    rank, ranks = place(group)
    return stack_ranks(parts, group)[:, rank].clone() if _by_gather(parts, ranks) else all_to_all(parts, group)


@torch.library.custom_op("spkit::join_channels", mutates_args=())
def _join_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    group = named(group_name)
    rank, ranks = place(group)
    first = rank - rank % size
    if _by_gather(x, ranks):
        slices = stack_ranks(x, group)[first : first + size]
    else:  # zero splits outside the team save a communicator, which on an NPU is 400 MB
        splits = [int(first <= peer < first + size) for peer in range(ranks)]
        slices = all_to_all(x.expand(size, *x.shape), group, splits, splits)
    return torch.cat(slices.unbind(), -1).contiguous()


@torch.library.custom_op("spkit::my_channels", mutates_args=())
def _my_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    return x.chunk(size, -1)[place(named(group_name))[0] % size].clone(memory_format=torch.contiguous_format)


_all_to_all.register_fake(lambda parts, _: parts.new_empty(parts.shape))
_join_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) * size)))
_my_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) // size)))
differentiate(_all_to_all, lambda grad, shape, *args: _all_to_all(grad, *args))
# A team's members compute the same thing, so the gather's gradient is a slice, not a sum, and the slice's a gather.
differentiate(_join_channels, lambda grad, shape, *args: _my_channels(grad, *args))
differentiate(_my_channels, lambda grad, shape, *args: _join_channels(grad, *args))
