"""The padding interfaces at work: a stack of tensor-parallel blocks, and mixture-of-experts routing."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from types import SimpleNamespace
from typing import NamedTuple

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

from spkit import compat
from spkit.lab.study import Memory, Method, Point, Row
from spkit.layout.chips import DTYPE_BYTES, can
from spkit.layout.padding import Layout, Padding, extend
from spkit.ops.collectives import all_reduce
from spkit.ops.groups import Group, current_device, rank_and_size, sum_dtype
from spkit.oracle.comparison import OUTPUT, Expected, Part, row_gaps
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.runs import Convert, Results
from spkit.oracle.together import pass_on, solved_once, stacked, widest
from spkit.oracle.tolerance import expect
from spkit.ranks.devices import largest, on_first_rank

BLOCKS = 2
EXPERTS = 8
_CLEAR_LEAD = 0.1  # a smaller one comes and goes between runs
_DX = Part("gradient", "x")
_PREFILL = SimpleNamespace(is_only_prefill=True)


class Layer(NamedTuple):
    gain: Tensor  # the norm's
    up: Tensor  # column-parallel
    down: Tensor  # row-parallel


class Wiring(NamedTuple):
    """The three places where a tensor-parallel stack meets sequence parallelism."""

    reduce: Callable[[Tensor], Tensor] = lambda partial_sum: partial_sum
    cut: Callable[[Tensor, Tensor], Tensor] = lambda update, residual: residual  # to the update's rows
    gather: Callable[[Tensor], Tensor] = lambda x: x


def stack(x: Tensor, blocks: list[Layer], wiring: Wiring) -> Tensor:
    """[seq, hidden] -> [seq + 1, hidden]: the final states, and their mean as a last row."""
    residual = x
    for index, (gain, up, down) in enumerate(blocks):
        wide = residual.to(sum_dtype(x.dtype))
        normed = (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * gain
        if index:  # the first block's input is still whole
            normed = wiring.gather(normed)[: len(x)]
        update = wiring.reduce(silu(normed @ up) @ down)
        residual = wiring.cut(update, residual) + update
    states = wiring.gather(residual)
    return torch.cat([states[: len(x)], states.mean(0, keepdim=True)])


def _once(shard: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda update, residual: shard(residual) if residual is x else residual


def _all_reduce(x: Tensor) -> Wiring:
    return Wiring(reduce=compat.maybe_pad_and_reduce)  # with FlashComm off


def _flashcomm(x: Tensor) -> Wiring:
    gather = partial(compat.maybe_all_gather_and_maybe_unpad, label=True)
    return Wiring(compat.maybe_pad_and_reduce, compat.maybe_chunk_residual, gather)


def _helpers(x: Tensor) -> Wiring:
    is_padding = compat.sp_padding_mask(None, x)[:, None]
    return Wiring(
        lambda y: compat.sp_reduce_scatter(y).masked_fill(is_padding, 0),
        _once(compat.sp_shard, x),
        lambda y: compat.sp_all_gather(y)[: len(x)],
    )


def _metadata(x: Tensor) -> Wiring:
    step = compat.init_metadata_for_sp(x, True)
    return Wiring(step.padding_aligned_reduce_scatter, _once(step.padding_slice, x), step.allgather_unpadding_aligned)


def _pad_rows_in_mean(x: Tensor) -> Wiring:
    return _helpers(x)._replace(gather=compat.sp_all_gather)


def _residual_cut_twice(x: Tensor) -> Wiring:
    step = compat.init_metadata_for_sp(x, True)

    def cut(update: Tensor, residual: Tensor) -> Tensor:
        return extend(Padding(len(residual), step.tp_size).shard(residual, step.tp_rank_in_group), len(update))

    return _metadata(x)._replace(cut=cut)


def _wrong_polarity(x: Tensor) -> Wiring:
    is_real = _my_mc2_mask(compat.init_metadata_for_sp(x, True))[:, None]
    return _helpers(x)._replace(reduce=lambda y: compat.sp_reduce_scatter(y).masked_fill(is_real, 0))


def _gather_without_sum(x: Tensor) -> Wiring:
    """Forward is right. The gather's backward keeps this rank's rows of its own gradient, and adds no other rank's."""
    step, wiring = compat.init_metadata_for_sp(x, True), _metadata(x)

    def gather(shard: Tensor) -> Tensor:
        shards = list(compat.sp_all_gather(shard.detach()).chunk(step.tp_size))
        shards[step.tp_rank_in_group] = shard
        return torch.cat(shards)[: len(x)]

    return wiring._replace(gather=gather)


def _my_mc2_mask(step: compat.MetadataForPadding) -> Tensor:
    return step.mc2_mask.chunk(step.tp_size)[step.tp_rank_in_group]


class _Drawn(NamedTuple):
    x: Tensor
    blocks: list[Layer]
    upstream: Tensor
    kept: dict[int, list[Expected]]  # by rank, its right answers


@lru_cache(maxsize=1)
def _drawn(layout: Layout, hidden: int, dtype_name: str, seed: int) -> _Drawn:
    """Under tensor parallelism every rank holds the whole input, and so draws it."""
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, dtype_name)

    def draw(*shape: int, scale: float = 1, mean: float = 0) -> Tensor:
        return torch.randn(*shape, generator=generator).mul_(scale).add_(mean).to(current_device(), dtype)

    weight = partial(draw, hidden, hidden, scale=hidden**-0.5)
    blocks = [Layer(draw(hidden, scale=0.1, mean=1), weight(), weight()) for _ in range(BLOCKS)]
    return _Drawn(draw(layout.seq_len, hidden, mean=0.5), blocks, draw(layout.seq_len + 1, hidden), {})


def _judged_by(rank: int, layout: Layout) -> Tensor:
    """Rows of the output: the shard's, and the mean. Pad rows stand for early tokens, so all ranks have as many."""
    return torch.cat([layout.positions(rank) % layout.seq_len, torch.tensor([layout.seq_len])])


def _solve(data: _Drawn, layout: Layout, group: Group) -> list[Expected]:
    """This rank's rows of the output and of the gradient. Only the mean needs the other ranks'."""
    rank = dist.get_rank(group)
    rows = _judged_by(rank, layout)

    def unsharded(convert: Convert) -> Results:
        x, upstream = convert(data.x[rows[:-1]]).requires_grad_(), convert(data.upstream[rows])
        states = stack(x, [Layer(*map(convert, layer)) for layer in data.blocks], Wiring())[:-1]
        total = stacked(states[: layout.real_len(rank)].sum(0, dtype=sum_dtype(x.dtype)), group).sum(0, keepdim=True)
        (dx,) = torch.autograd.grad(states, x, upstream[:-1] + upstream[-1] / layout.seq_len)
        return {OUTPUT: torch.cat([states.detach(), (total / layout.seq_len).to(x)]), _DX: dx}

    return widest(list(expect(unsharded, data.x.dtype, current_device()).values()), group)


def _compare(expected: list[Expected], layout: Layout, group: Group, out: Tensor, grad: Tensor | None) -> Errors:
    """Every rank has a copy of the output, and a part of the gradient. It hands each rank the rows that are its."""
    (rank, size), (right_out, right_dx) = rank_and_size(group), expected
    shape, found = [layout.seq_len + 1, right_out.values.size(1)], []
    if list(out.shape) != shape:
        found.append(right_out.flawed("shape", f"The output is {list(out.shape)}, and should be {shape}.", rank))
    if not largest(len(found), group):
        dx = torch.zeros_like(right_dx.values)
        for step in range(size):
            rows = _judged_by((rank + step) % size, layout)
            found.append(right_out.compare(pass_on(out[rows], step, group)))
            if grad is not None:
                dx += pass_on(grad[rows[:-1]], step, group)
        if grad is not None:
            found.append(right_dx.compare(dx))
    tokens = _judged_by(rank, layout).tolist()
    found = [each if each.row is None else replace(each, row=tokens[each.row]) for each in found]
    return on_first_rank(lambda by_rank: Errors.of(chain(*by_rank)), found, group)


def _prepare_stack(wire: Callable[[Tensor], Wiring], point: Point, group: Group) -> Trial:
    rank, ranks = dist.get_rank(group), point.world_size
    data = _drawn(point.padding, point.model.hidden_size, point.dtype, point.seed)
    expected = solved_once(data.kept, partial(_solve, data, point.padding, group), group)
    x = data.x.detach().requires_grad_()
    blocks = [
        Layer(gain, up.tensor_split(ranks, 1)[rank].contiguous(), down.tensor_split(ranks, 0)[rank])
        for gain, up, down in data.blocks
    ]

    def forward() -> Tensor:
        settings = {"num_tokens": point.seq_len, "flashcomm_v1_enabled": wire is _flashcomm, "attn_metadata": _PREFILL}
        with compat.forward_context(group=group, **settings):  # type: ignore[arg-type]
            return stack(x, blocks, wire(x))

    # Every rank has the whole output, and the loss counts it once.
    upstream = data.upstream if rank == 0 else torch.zeros_like(data.upstream)
    judge = partial(_compare, expected, point.padding, group)
    return Trial(forward, judge, lambda out: torch.autograd.grad(out, x, upstream)[0])


def _stack_memory(point: Point) -> Memory:
    """The input and the output, their gradients, and what the first block keeps for backward are whole on each rank."""
    return Memory(device_bytes=8 * point.seq_len * point.model.hidden_size * point.element_bytes)


def _predict_stack(sharded: bool, point: Point) -> Row:
    ranks, rows = point.world_size, point.padding.padded_len if sharded else point.seq_len
    supports = partial(can, point.chip, dtype=point.dtype, world_size=ranks)
    if sharded:  # a reduce-scatter, by all-gather if it must be, and an all-gather
        units = (1 if supports("all_to_all") or supports("reduce_scatter", op="sum") else ranks) + 1
    else:
        units = 2 if supports("all_reduce", op="sum") else ranks
    return {"bytes_predicted": BLOCKS * units * (ranks - 1) * rows * point.model.hidden_size * point.element_bytes}


def _prepare_routing(masked: bool, point: Point, group: Group) -> Trial:
    """Top-1 routing. Small whole numbers make the scores exact, so no token's choice hangs on rounding."""
    generator, hidden = torch.Generator().manual_seed(point.seed), point.model.hidden_size
    router, x = (torch.randint(-2, 3, (rows, hidden), generator=generator).float() for rows in (EXPERTS, point.seq_len))

    def chosen(x: Tensor) -> Tensor:
        scores = x @ router.to(x).T * EXPERTS - torch.arange(EXPERTS).to(x)  # ties go to the lowest expert
        return (scores == scores.amax(1, keepdim=True)).to(x)

    expected, x = chosen(x).sum(0), x.to(current_device())

    def forward() -> Tensor:
        """Each expert's load, and last the count of pad rows among them."""
        with compat.forward_context(group=group, attn_metadata=_PREFILL):
            step = compat.init_metadata_for_sp(x, True)
        is_real = _my_mc2_mask(step)
        routed = chosen(step.padding_slice(x))
        if masked:
            routed = routed.masked_fill(~is_real[:, None], 0)
        pad_rows = routed.sum(1).masked_fill(is_real, 0).sum(0, keepdim=True)
        return all_reduce(torch.cat([routed.sum(0), pad_rows]), group=group)

    return Trial(
        forward,
        lambda out, _: Errors(float(row_gaps(out[:-1], expected).largest.max()), 0.0),
        extras=lambda out: {"expert_load": json.dumps(out[:-1].int().tolist()), "pad_rows_routed": int(out[-1])},
    )


def method(name: str, wire: Callable[[Tensor], Wiring], control: bool = False) -> Method:
    """The stack as a method. `wire(x)` runs on each rank within `compat.forward_context`, with the whole input."""
    predict = partial(_predict_stack, wire is not _all_reduce)
    return Method(
        name,
        partial(_prepare_stack, wire),
        predict,
        control,
        {"order": "contiguous"},
        editable=wire.__module__ != __name__,
        memory=_stack_memory,
    )


def _routing_method(name: str, masked: bool) -> Method:
    def predict(point: Point) -> Row:
        return {"bytes_predicted": 2 * (point.world_size - 1) * (EXPERTS + 1) * DTYPE_BYTES["float32"]}

    def memory(point: Point) -> Memory:
        return Memory(host_bytes=(8 + 4) * point.seq_len * point.model.hidden_size)  # whole numbers, and then floats

    prepare = partial(_prepare_routing, masked)
    return Method(name, prepare, predict, not masked, fixed={"dtype": "float32"}, memory=memory)


METHODS = [
    method("all-reduce", _all_reduce),
    method("FlashComm", _flashcomm),
    method("sp helpers", _helpers),
    method("MetadataForPadding", _metadata),
]
CONTROLS = [
    method("pad rows in a mean", _pad_rows_in_mean, control=True),
    method("residual cut twice", _residual_cut_twice, control=True),
    method("wrong mask polarity", _wrong_polarity, control=True),
    method("gather's gradient not summed", _gather_without_sum, control=True),
]
ROUTING = [_routing_method("with mc2_mask", True), _routing_method("without mc2_mask", False)]


def crossover(table: pd.DataFrame) -> Iterator[str]:
    """Where FlashComm starts to be faster than the all-reduce, and stays so. One rank has nothing to compare."""
    timed = table[table.method.isin(["all-reduce", "FlashComm"]) & (table.world_size > 1)].dropna(subset="time_ms")
    if timed.empty:
        yield "Nothing was timed on several ranks, so there is no crossover to give."
    for (model, ranks, dtype, device), rows in timed.groupby(["model", "world_size", "dtype", "device"]):
        times = rows.pivot_table(index="seq_len", columns="method", values="time_ms").dropna()
        if times.shape[1] == 2 and len(times):
            speed = times["all-reduce"] / times["FlashComm"]
            ahead = (speed > 1 + _CLEAR_LEAD)[::-1].cummin()[::-1]
            result = f"is faster from S = {ahead.idxmax()} on" if ahead.any() else "has no clear crossover here"
            yield (
                f"For {model} on {ranks} {device} ranks in {dtype}, FlashComm {result}: at S = {speed.index[-1]} it "
                f"runs at {speed.iloc[-1]:.2f} times the all-reduce's speed."
            )
