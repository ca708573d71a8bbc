"""Inner SP, xtuner's way to head counts that P does not divide, and the baseline that the plans are set against.

With g = P / gcd(H, P), each run of g neighbouring ranks shares H·g/P heads. An all-to-all hands each of them a g-th of
those heads' channels, and a gather among the g makes the heads whole, so all g compute the same attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spkit.layout.padding import Layout, Padding, concat
from spkit.layout.plan import InnerSP, Plan
from spkit.layout.problem import Problem, inner_size
from spkit.models import Geometry
from spkit.ops.executor import Executor, LocalAttention, repeat_heads
from spkit.ops.groups import Group, differentiate, name_of, named, rank_and_size
from spkit.ops.schedule import Schedule
from spkit.ops.transport import gather_among
from spkit.ops.ulysses import HEADS, TOKENS, all_to_all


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
        return all_to_all(x, HEADS, TOKENS, group=group)
    # [batch, seq/P, inner group, head, member, channel] -> [rank, batch, seq/P, head, channel]
    parts = x.unflatten(3, (size, -1)).unflatten(2, (ranks // size, -1)).permute(2, 4, 0, 1, 3, 5).flatten(0, 1)
    slices = all_to_all(parts, scatter_dim=0, gather_dim=2, group=group)[0]
    return _join_channels(slices, size, name_of(group))


def to_tokens(x: Tensor, heads: int, group: Group) -> Tensor:
    """[batch, padded seq, heads·g/P, dim] -> [batch, seq/P, heads, dim]"""
    ranks = rank_and_size(group)[1]
    size = inner_size(heads, ranks, x.size(3))
    if size == 1:
        return all_to_all(x, TOKENS, HEADS, group=group)
    mine = _my_channels(x, size, name_of(group))
    slices = all_to_all(mine[None], scatter_dim=2, gather_dim=0, group=group).unflatten(0, (-1, size))
    return slices.permute(2, 3, 0, 4, 1, 5).flatten(4, 5).flatten(2, 3)


@torch.library.custom_op("spkit::join_channels", mutates_args=())
def _join_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    group = named(group_name)
    first = rank_and_size(group)[0] // size * size
    return concat(gather_among(x, range(first, first + size), group).unbind(), -1).contiguous()


@torch.library.custom_op("spkit::my_channels", mutates_args=())
def _my_channels(x: Tensor, size: int, group_name: str) -> Tensor:
    return x.chunk(size, -1)[rank_and_size(named(group_name))[0] % size].clone(memory_format=torch.contiguous_format)


_join_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) * size)))
_my_channels.register_fake(lambda x, size, _: x.new_empty((*x.shape[:-1], x.size(-1) // size)))
# The g ranks compute the same thing, so the gather's gradient is a slice, not a sum, and the slice's is a gather.
differentiate(_join_channels, lambda grad, shape, *args: _my_channels(grad, *args))
differentiate(_my_channels, lambda grad, shape, *args: _join_channels(grad, *args))
