"""Inner SP, xtuner's way to head counts that P does not divide, and the baseline that the plans are set against.

With g = P / gcd(H, P), each run of g neighbouring ranks shares H·g/P heads. An all-to-all hands each of them a g-th of
those heads' channels, and a gather among the g makes the heads whole, so all g compute the same attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spkit.layout.padding import Layout, Padding
from spkit.layout.plan import InnerSP, Plan
from spkit.layout.problem import Problem, inner_size
from spkit.models import Geometry
from spkit.ops.collectives import differentiate
from spkit.ops.executor import Executor, LocalAttention, repeat_heads
from spkit.ops.groups import Group, name_of, named, rank_and_size
from spkit.ops.schedule import Schedule
from spkit.ops.transport import gather_among, swap_parts


@dataclass(frozen=True)
class InnerExecutor:
    """Like `Executor`, whose plan for a single rank it runs between its own exchanges."""

    layout: Layout
    alone: Executor

    @classmethod
    def of(cls, problem: Problem, strategy: InnerSP, device: torch.device) -> "InnerExecutor":
        geometry, layout = problem.geometry, problem.padding
        heads, whole = geometry.heads * strategy.size // layout.world_size, Padding(layout.seq_len, 1)
        mine = replace(problem, geometry=Geometry(heads, heads, geometry.head_dim, geometry.v_dim), padding=whole)
        return cls(layout, Executor(Schedule(mine, Plan(whole, problem.mask, heads, heads, 1), 0, device)))

    def attend(self, q: Tensor, kv: Sequence[Tensor], scale: float, group: Group) -> Tensor:
        whole_q, *whole_kv = self._spread(q, kv, group)
        return self._collect(self.alone.attend(whole_q, whole_kv, scale, None), q.size(2), group)

    def attend_by(self, local_attn: LocalAttention, q: Tensor, kv: Sequence[Tensor], group: Group) -> Tensor:
        whole_q, *whole_kv = self._spread(q, kv, group)
        return self._collect(self.alone.attend_by(local_attn, whole_q, whole_kv, None), q.size(2), group)

    def _spread(self, q: Tensor, kv: Sequence[Tensor], group: Group) -> list[Tensor]:
        shards = [q, *(repeat_heads(x, [q.size(2) // x.size(2)] * x.size(2)) for x in kv)]
        if self.layout.world_size > 1:
            shards = [to_heads(x, group) for x in shards]
        return [self.layout.from_rank_order(x, dim=1) for x in shards]

    def _collect(self, out: Tensor, heads: int, group: Group) -> Tensor:
        out = self.layout.to_rank_order(out, dim=1)
        return (to_tokens(out, heads, group) if self.layout.world_size > 1 else out).contiguous()


def to_heads(x: Tensor, group: Group) -> Tensor:
    """[batch, seq/P, heads, dim] -> [batch, padded seq, heads·g/P, dim]"""
    ranks = rank_and_size(group)[1]
    size = inner_size(x.size(2), ranks, x.size(3))
    if size == 1:
        return swap(x, 2, 1, group)
    # [batch, seq/P, team, head, member, channel] -> [rank, batch, seq/P, head, channel]
    parts = x.unflatten(3, (size, -1)).unflatten(2, (ranks // size, -1)).permute(2, 4, 0, 1, 3, 5).flatten(0, 1)
    slices = _all_to_all(parts, name_of(group)).movedim(0, 1).flatten(1, 2)
    return _join_channels(slices, size, name_of(group))


def to_tokens(x: Tensor, heads: int, group: Group) -> Tensor:
    """[batch, padded seq, heads·g/P, dim] -> [batch, seq/P, heads, dim]"""
    ranks = rank_and_size(group)[1]
    size = inner_size(heads, ranks, x.size(3))
    if size == 1:
        return swap(x, 1, 2, group)
    parts = _my_channels(x, size, name_of(group)).unflatten(1, (ranks, -1)).movedim(1, 0)
    slices = _all_to_all(parts, name_of(group)).unflatten(0, (-1, size))
    return slices.permute(2, 3, 0, 4, 1, 5).flatten(4, 5).flatten(2, 3)


def swap(x: Tensor, scatter_dim: int, gather_dim: int, group: Group) -> Tensor:
    """The plain all-to-all: cut one dimension P ways, and join what arrives along another."""
    parts = x.unflatten(scatter_dim, (rank_and_size(group)[1], -1)).movedim(scatter_dim, 0)
    return _all_to_all(parts, name_of(group)).movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)


@torch.library.custom_op("spkit::all_to_all", mutates_args=())
def _all_to_all(parts: Tensor, group_name: str) -> Tensor:
    return swap_parts(parts, named(group_name))


@torch.library.custom_op("spkit::join_channels", mutates_args=())
def _join_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    group = named(group_name)
    first = rank_and_size(group)[0] // size * size
    return torch.cat(gather_among(x, range(first, first + size), group).unbind(), -1).contiguous()


@torch.library.custom_op("spkit::my_channels", mutates_args=())
def _my_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    return x.chunk(size, -1)[rank_and_size(named(group_name))[0] % size].clone(memory_format=torch.contiguous_format)


_all_to_all.register_fake(lambda parts, _: parts.new_empty(parts.shape))
_join_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) * size)))
_my_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) // size)))
differentiate(_all_to_all, lambda grad, shape, *args: _all_to_all(grad, *args))
# A team's members compute the same thing, so the gather's gradient is a slice, not a sum, and the slice's a gather.
differentiate(_join_channels, lambda grad, shape, *args: _my_channels(grad, *args))
differentiate(_my_channels, lambda grad, shape, *args: _join_channels(grad, *args))
