"""SP attention as methods of a sweep: spkit's strategies, your own function, and the controls."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from spkit.lab.measure import Method, Point, Trial
from spkit.lab.reference import solved
from spkit.lab.results import Row
from spkit.layout.cost import STRATEGIES, Cost, divisors, predict
from spkit.layout.errors import Unsupported, one_of
from spkit.layout.padding import Padding, extend
from spkit.ops.attention import attention
from spkit.ops.kernel import attend
from spkit.ops.transport import Group

Call = Callable[[Tensor, Tensor, Tensor, Point, Group], Tensor]


def _prepare(call: Call, point: Point, group: Group, with_backward: bool = True) -> Trial:
    rank = dist.get_rank(group)
    case, truth = solved(point.problem, point.seed, rank)
    (q, k, v), upstream = case.shards(rank), case.upstream(rank)

    def backward(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (q, k, v), upstream, materialize_grads=True)

    return Trial(lambda: call(q, k, v, point, group), truth.judge, backward if with_backward else None)


def head_ranks(strategy: str, world_size: int) -> int | None:
    """Left to choose, "hybrid" would be "auto" again. The studies show the split nearest to half and half."""
    return min(divisors(world_size)[::-1], key=lambda n: n + world_size // n) if strategy == "hybrid" else None


def cost_of(strategy: str, point: Point) -> Cost:
    return predict(point.problem, strategy, head_ranks(strategy, point.world_size))


def predicted(strategy: str, point: Point) -> Row:
    cost = cost_of(strategy, point)
    return {"bytes_predicted": cost.bytes_total, "plan": cost.name, "work_imbalance": cost.imbalance}


def _strategy(strategy: str, q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
    return attention(
        q, k, v, seq_len=point.seq_len, group=group, causal=point.causal, order=point.order,
        strategy=strategy, head_ranks=head_ranks(strategy, point.world_size),
    )  # fmt: skip


def methods(strategies: Iterable[str] = ("ulysses",)) -> list[Method]:
    names = [
        one_of("strategy", name, STRATEGIES) for name in ([strategies] if isinstance(strategies, str) else strategies)
    ]
    return [Method(name, partial(_prepare, partial(_strategy, name)), partial(predicted, name)) for name in names]


def method(
    fn: Callable[..., Tensor], name: str | None = None, *, control: bool = False, backward: bool = True
) -> Method:
    """Your own `fn(q, k, v, *, seq_len, group, causal)`, as `spkit.check` takes it, as a method of a sweep."""

    def call(q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
        if torch.is_grad_enabled():  # copies, as a model's activations are, so that writing to them is allowed
            q, k, v = q.clone(), k.clone(), v.clone()
        return fn(q, k, v, seq_len=point.seq_len, group=group or dist.group.WORLD, causal=point.causal)

    return Method(
        name or str(getattr(fn, "__name__", "yours")),
        partial(_prepare, call, with_backward=backward),
        control=control,
        fixed={"order": "contiguous"},
        refusals=(ValueError, AssertionError, NotImplementedError),
        editable=True,
    )


def _zero_padded_keys(q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
    """Pad with zeros and forget the mask. A zero key still scores 0, and takes its share of the softmax."""
    real = point.padding.real_len(dist.get_rank(group))
    q, k, v = (extend(x[:, :real], x.size(1), dim=1) for x in (q, k, v))
    return attention(q, k, v, group=group, causal=point.causal, order=point.order)


def _dropped_tail(q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
    """Keep S // P tokens a rank. The rest are neither attended nor computed."""
    kept = point.seq_len - point.seq_len % point.world_size
    bounds = [0, kept, point.seq_len]
    out = attention(
        q, k, v, seq_len=point.seq_len, group=group, causal=point.causal, order=point.order, cu_seqlens=bounds
    )
    return out * (point.padding.positions(dist.get_rank(group)) < kept).to(out)[:, None, None]


def _local_shard_only(q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
    """Shard the input and call the ordinary attention."""
    if not (real := point.padding.real_len(dist.get_rank(group))):
        return q.new_zeros((*q.shape[:3], v.size(3)))
    mask = replace(point.problem.mask, bounds=(0, real))
    return attend(q[:, :real], k[:, :real], v[:, :real], [range(real)], [range(real)], mask, None)


def _zigzag_as_contiguous(q: Tensor, k: Tensor, v: Tensor, point: Point, group: Group) -> Tensor:
    """Cut zigzag shards, and mask them as if they were contiguous."""
    if Padding(point.seq_len, point.world_size).shard_len != q.size(1):
        raise Unsupported("At this length the two orders' shards differ in size, which gives the mistake away.")
    return attention(q, k, v, seq_len=point.seq_len, group=group, causal=True)


CONTROLS = [
    Method("zero-padded keys", partial(_prepare, _zero_padded_keys), control=True, fixed={"causal": False}),
    Method("dropped tail", partial(_prepare, _dropped_tail), control=True),
    Method("local shard only", partial(_prepare, _local_shard_only), control=True),
]
ORDER_CONTROL = Method(
    "zigzag as contiguous",
    partial(_prepare, _zigzag_as_contiguous),
    control=True,
    fixed={"causal": True, "order": "zigzag"},
)


def compare(table: pd.DataFrame, method: str, baseline: str) -> str:
    """One sentence on two methods' bytes, at the longest length at which both were right."""
    keys = ["seq_len", "world_size", "model", "dtype", "causal", "order", "chip"]
    right = table[(table.status == "ok") & (table.bytes_metered.fillna(0) > 0)]
    both = right[right.method == method].merge(right[right.method == baseline], on=keys)
    if both.empty:
        return ""
    row = both.sort_values(keys[:2]).iloc[-1]
    return (
        f"For {row.model} at S = {row.seq_len} on {row.world_size} ranks, {method} sends "
        f"{row.bytes_metered_x / row.bytes_metered_y:.2f} times the bytes of {baseline}."
    )
