"""SP attention as methods of a sweep: spkit's strategies, your own function, and the controls."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from math import ceil
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from spkit.checks.calling import OwnAttention
from spkit.errors import Unsupported, one_of
from spkit.lab.columns import own_axes
from spkit.lab.study import AXES, OPTIONAL_AXES, STUDIED, Memory, Method, Point, Row
from spkit.layout.cost import Cost, divisors, predict
from spkit.layout.padding import ALL_ORDERS, Padding, extend
from spkit.layout.problem import Problem
from spkit.meter.memory import TensorMemory
from spkit.ops.attention import attention
from spkit.ops.groups import Group, assume
from spkit.ops.ulysses import ulysses_attention
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.crash import LIMITS
from spkit.oracle.harness import Trial
from spkit.ranks.devices import largest

_PARAMETER_OF = {"batch": "", "window": "window", "documents": "cu_seqlens"}  # of a user's function, by axis
_LONGEST_UNFUSED = 1024  # tokens

# q, k, v, the point, and the keywords of `spkit.attention`
AttentionCall = Callable[[Tensor, Tensor, Tensor, Point, dict[str, Any]], Tensor]


@lru_cache(maxsize=2)
def _case(problem: Problem, seed: int, any_kernel: bool) -> AttentionCase:
    """Kept, with its right answers, from one method of a sweep to the next."""
    return AttentionCase(problem, seed, any_kernel=any_kernel)


def _prepare(call: AttentionCall, any_kernel: bool, point: Point, group: Group) -> Trial:
    mask = {"causal": point.causal, "cu_seqlens": point.cu_seqlens, "window": point.window}
    settings = {"seq_len": point.seq_len, "group": group, "order": point.padding.order, **mask}
    case = _case(point.problem, point.seed, any_kernel)
    return case.trial(lambda q, k, v: call(q, k, v, point, settings), group)


def head_ranks(strategy: str, world_size: int) -> int | None:
    """Left to choose, "hybrid" would be "auto" again. The studies show the split nearest to half and half."""
    return min(divisors(world_size)[::-1], key=lambda n: n + world_size // n) if strategy == "hybrid" else None


def options(strategy: str, world_size: int) -> dict[str, Any]:
    """The keywords of `spkit.attention`. "tiles" splits the keys about P^(1/3) ways, and the heads as is best."""
    if strategy == "tiles":
        key_ranks = min(divisors(world_size)[1:] or [1], key=lambda n: abs(n**3 - world_size))
        return {"strategy": "hybrid", "key_ranks": key_ranks}
    return {"strategy": strategy, "head_ranks": head_ranks(strategy, world_size)}


def cost_of(strategy: str, point: Point) -> Cost:
    return predict(point.problem, **options(strategy, point.world_size))


def predicted(strategy: str, point: Point) -> Row:
    cost = cost_of(strategy, point)
    sent = {"bytes_predicted": cost.bytes_total, "bytes_backward_predicted": cost.bytes_backward}
    return sent | {"plan": cost.name, "work_imbalance": cost.imbalance}


def _memory(strategy: str | None, point: Point) -> Memory:
    """The device holds the inputs, and a tile with its gradients. The host holds the right answers, in float32."""
    model = point.model
    values = point.batch * point.padding.shard_len * (model.heads + model.kv_heads) * (model.head_dim + model.v_dim)
    shard_bytes = values * point.element_bytes  # of q, k, v and the output
    tile_bytes = cost_of(strategy, point).buffer_bytes if strategy else shard_bytes
    return Memory(host_bytes=4 * values, device_bytes=shard_bytes + 2 * tile_bytes)


def _strategy(strategy: str, q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    return attention(q, k, v, **options(strategy, point.world_size), **settings)


def _method(
    name: str, call: AttentionCall, strategy: str | None = None, any_kernel: bool = False, **fields: Any
) -> Method:
    prepare = partial(_prepare, call, any_kernel)
    return Method(name, prepare, applies=OPTIONAL_AXES, memory=partial(_memory, strategy), **fields)


def _with_peak_memory(method: Method) -> Method:
    def prepare(point: Point, group: Group) -> Trial:
        trial = method.prepare(point, group)

        def extras(_: Tensor) -> Row:
            limits = assume(point.chip, on_cpu=True) if point.chip else nullcontext()
            with limits, torch.no_grad(), TensorMemory() as memory:
                trial.forward()
            return {"peak_tensor_bytes": int(largest(memory.peak_bytes, group))}

        return replace(trial, extras=extras)

    return replace(method, prepare=prepare)


def methods(strategies: Iterable[str] = ("ulysses",), *, peak_memory: bool = False) -> list[Method]:
    """`peak_memory` adds the column `peak_tensor_bytes`: the most that a rank's new tensors take in a forward pass."""
    names = [
        one_of("strategy", name, STUDIED) for name in ([strategies] if isinstance(strategies, str) else strategies)
    ]
    plain = [_method(name, partial(_strategy, name), name, predict=partial(predicted, name)) for name in names]
    return list(map(_with_peak_memory, plain)) if peak_memory else plain


def method(
    fn: Callable[..., Tensor],
    name: str | None = None,
    *,
    control: bool = False,
    backward: bool = True,
    order: str = "contiguous",
) -> Method:
    """Your own `fn(q, k, v, *, seq_len, group, causal)`, as `spkit.check` takes it, as a method of a sweep.

    It gets `window`, the documents as `cu_seqlens`, and the value of any of the run's own axes, where it names them.
    """
    own = OwnAttention(fn, order=order)

    def prepare(point: Point, group: Group) -> Trial:
        case = _case(point.problem, point.seed, True)
        trial = case.trial(own.bound_to(case, group, point.axes), group, backward=backward)
        return trial.with_not_compared(own.never_set(point.axes))

    return Method(
        name or str(getattr(fn, "__name__", "yours")),
        prepare,
        control=control,
        fixed={"order": one_of("order", order, ALL_ORDERS)},
        refusals=LIMITS,
        editable=True,
        applies=[axis for axis, parameter in _PARAMETER_OF.items() if not parameter or own.takes(parameter)],
        memory=partial(_memory, None),
    )


def _plain(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    return ulysses_attention(q, k, v, **{name: settings[name] for name in ("seq_len", "group", "causal", "order")})


def _predict_plain(point: Point) -> Row:
    """Pad rows, copies of K and V and heads of zeros all travel."""
    model, ranks = point.model, point.world_size
    if point.window or point.documents:
        raise Unsupported("It has no mask but the causal one. spkit.attention takes windows and documents.")
    is_fused = model.head_dim == model.v_dim and (not point.chip or point.chip.fused_attention)
    if not is_fused and point.seq_len > _LONGEST_UNFUSED:
        raise Unsupported("torch has no fused kernel for these heads here, and would build the whole score matrix.")

    heads, kv_heads = model.heads, model.kv_heads
    if kv_heads % ranks:
        heads = kv_heads = ranks * ceil(heads / ranks)
    shard = point.batch * point.padding.shard_len * (heads + kv_heads) * (model.head_dim + model.v_dim)
    gatherings = ranks if point.problem.by_gather else 1
    sent = gatherings * (ranks - 1) * shard * point.element_bytes
    return {"bytes_predicted": sent, "bytes_backward_predicted": sent}


PLAIN = _method("plain ulysses", _plain, any_kernel=True, predict=_predict_plain)  # its kernel is torch's choice


def _rank(settings: dict[str, Any]) -> int:
    return dist.get_rank(settings["group"])


def _zero_padded_keys(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    """Pad with zeros and forget the mask. A zero key still scores 0, and takes its share of the softmax."""
    if not isinstance(point.padding, Padding):
        raise Unsupported("This mistake is made with padding at the end of the sequence.")
    real, padded_len = point.padding.real_len(_rank(settings)), point.padding.padded_len
    q, k, v = (extend(x[:, :real], x.size(1), dim=1) for x in (q, k, v))
    bounds = [*point.problem.mask.bounds[:-1], padded_len]
    settings = settings | {"seq_len": padded_len, "cu_seqlens": bounds}
    return attention(q, k, v, **settings)


def _dropped_tail(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    """Keep S // P tokens a rank. The rest are neither attended nor computed."""
    kept = point.seq_len - point.seq_len % point.world_size
    settings = settings | {"cu_seqlens": sorted([*point.problem.mask.bounds, kept])}
    out = attention(q, k, v, **settings)
    return out.masked_fill((point.padding.positions(_rank(settings)) >= kept).to(out.device)[:, None, None], 0)


def _local_shard_only(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    """Shard the input and call the ordinary attention."""
    layout, rows = point.padding, q.size(1)
    real_ends = (rank * rows + layout.real_len(rank) for rank in range(point.world_size))
    bounds = sorted([*range(0, layout.padded_len + 1, rows), *real_ends])  # each shard is a document of its own
    settings = settings | {"seq_len": layout.padded_len, "order": "contiguous", "cu_seqlens": bounds}
    real_first = layout.is_padding(_rank(settings)).int().argsort(stable=True)
    out = attention(*(x[:, real_first] for x in (q, k, v)), strategy="gather_kv", **settings)
    return out[:, real_first.argsort()]


def _zigzag_as_contiguous(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    """Cut zigzag shards, and mask them as if they were contiguous."""
    if Padding(point.seq_len, point.world_size).shard_len != q.size(1):
        raise Unsupported("At this length the two orders' shards differ in size, which gives the mistake away.")
    settings = settings | {"order": "contiguous"}
    return attention(q, k, v, **settings)


def _averaged_kv_gradients(q: Tensor, k: Tensor, v: Tensor, point: Point, settings: dict[str, Any]) -> Tensor:
    """Forward is right. Backward averages the ranks' gradients of K and V, as DDP does, where they should add up."""
    k, v = (x.detach() + (x - x.detach()) / point.world_size for x in (k, v))
    return attention(q, k, v, **settings)


BACKWARD_CONTROL = _method("averaged K/V gradients", _averaged_kv_gradients, control=True)
CONTROLS = [
    _method("zero-padded keys", _zero_padded_keys, control=True, fixed={"causal": False}),
    _method("dropped tail", _dropped_tail, control=True),
    _method("local shard only", _local_shard_only, control=True),
    BACKWARD_CONTROL,
]
ORDER_CONTROL = _method(
    "zigzag as contiguous", _zigzag_as_contiguous, control=True, fixed={"causal": True, "order": "zigzag"}
)


def points_shared(table: pd.DataFrame) -> list[str]:
    """The columns on which to join two methods' rows."""
    names = [*(axis.name for axis in AXES), *own_axes(table.get("axes", [])), "chip"]
    return [name for name in names if name in table]


def compare(table: pd.DataFrame, method: str, baseline: str) -> str:
    """One sentence on two methods' bytes, at the longest length at which both were right."""
    keys = points_shared(table)
    right = table[(table.status == "ok") & (table.bytes_metered.fillna(0) > 0)]
    both = right[right.method == method].merge(right[right.method == baseline], on=keys)
    if both.empty:
        return ""
    row = both.sort_values(["seq_len", "world_size"]).iloc[-1]
    return (
        f"For {row.model} at S = {row.seq_len:,} on {row.world_size} ranks, {method} sends "
        f"{row.bytes_metered_x / row.bytes_metered_y:.2f} times the bytes of {baseline}."
    )


def communication_shares(table: pd.DataFrame) -> pd.DataFrame:
    """The timed rows, with the column `communication_share`: the collectives' time alone, over the whole call's."""
    return table.assign(communication_share=table.exchange_ms / table.time_ms).dropna(subset="communication_share")
