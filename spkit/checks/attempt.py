"""Someone's own attention on one case: what came back, and how it differs from the right answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.checks.cases import Case
from spkit.lab.measure import metered, on_chip, refusal_of
from spkit.lab.reference import DIRT, AttentionCase
from spkit.lab.verdict import distance, in_float64
from spkit.layout.chips import Chip
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

Attention = Callable[..., Tensor]
_PARTS = ("output", "dq", "dk", "dv")
_SHOWN = 8


@dataclass(frozen=True)
class Setting:
    """What all the cases of one check share."""

    dtype: str
    chip: Chip | None
    emulated: bool
    seed: int
    backward: bool


@dataclass(frozen=True)
class Attempt:
    status: str  # ok, unsupported, wrong, hung or crashed
    message: str = ""
    part: str = ""  # what is wrong: shape, output, no gradient, dq, dk or dv
    expected: tuple[float, ...] = ()
    got: tuple[float, ...] = ()
    factor: float | None = None  # where all of that part is one multiple of the right answer
    bytes_sent: int | None = None
    relative_error: float = float("inf")  # of that part, over its largest right value


def attempt(ranks: Ranks, fn: Attention, case: Case, setting: Setting) -> Attempt:
    try:
        found = [result for result in ranks.run(_on_rank, fn, case, setting) if result]
    except RankError as error:
        if message := refusal_of(error, case.members):
            return Attempt("unsupported", message)
        summary = error.summary.replace("raised Refused: ", "raised ")
        summary += " It may have waited for a rank that skipped a collective." * ("past the deadline" in summary)
        return Attempt("hung" if error.kind == "stuck" else "crashed", f"Rank {error.rank} {summary}"[:600])
    sent = sum(result["bytes_sent"] for result in found)
    if wrong_shape := next((result["wrong_shape"] for result in found if "wrong_shape" in result), None):
        return Attempt("wrong", wrong_shape, "shape", bytes_sent=sent)
    for index, part in enumerate(_PARTS if setting.backward else _PARTS[:1]):
        if any(len(result["got"]) <= index for result in found):
            return Attempt("wrong", "The output is right, but has no gradient.", "no gradient", bytes_sent=sent)
        got, expected = (torch.cat([result[side][index] for result in found], 1) for side in ("got", "expected"))
        limit = max(result["tolerances"][index > 0] for result in found)
        if distance([got], [expected]) > limit:
            return _difference(part, got, expected, limit, sent)
    return Attempt("ok", bytes_sent=sent)


def _difference(part: str, got: Tensor, expected: Tensor, limit: float, sent: int) -> Attempt:
    gap = (got - expected).abs().nan_to_num(torch.inf, torch.inf)
    row, token, head, channel = (int(i) for i in torch.unravel_index(gap.argmax(), gap.shape))
    tokens = range(got.size(1))[max(0, token - _SHOWN + 1) :][:_SHOWN]
    shown = [tuple(float(f"{x[row, t, head, channel]:.5g}") for t in tokens) for x in (expected, got)]
    factor = float((got * expected).sum() / expected.square().sum())
    scaled = distance([got], [factor * expected]) <= limit * max(factor, 1)
    where = f"{part}[{row}, {tokens.start}:{tokens.stop}, {head}, {channel}]"
    message = f"{where} is off by up to {gap.max():.3g}, and the tolerance is {limit:.3g}."
    relative = float(gap.max() / expected.abs().max())
    return Attempt("wrong", message, part, shown[0], shown[1], factor if scaled else None, sent, relative)


def _on_rank(fn: Attention, case: Case, setting: Setting) -> Any:
    group = devices.subgroup(case.members)
    if dist.get_rank() not in case.members:
        return None
    rank, dtype, chip = case.members.index(dist.get_rank()), setting.dtype, setting.chip

    def call(case: Case, inputs: list[Tensor]) -> Tensor:
        # Copies, as a model's activations are, so that writing to them is allowed.
        return fn(
            *(x.clone() for x in inputs), seq_len=case.seq_len, group=group or dist.group.WORLD, causal=case.causal
        )

    data = AttentionCase(case.problem(dtype, chip), setting.seed, case.values, any_kernel=True)
    inputs, upstream, truth = data.shards(rank, DIRT if case.dirty else 0), data.upstream(rank), data.truth(rank)
    with on_chip(chip, setting.emulated), torch.set_grad_enabled(setting.backward):
        if case.second:
            with metered((Exception,)):
                call(case.earlier, AttentionCase(case.earlier.problem(dtype, chip)).shards(rank, 0))
        with metered((Exception,)) as meter:
            out = call(case, inputs)
        result = {"bytes_sent": meter.bytes_sent, "tolerances": (truth.tolerance, truth.grad_tolerance)}
        shape = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        if shape != list(upstream.shape):
            result["wrong_shape"] = f"Rank {dist.get_rank()} returned {shape}, and its shard is {list(upstream.shape)}."
        # Backward communicates, so it is for all ranks or for none.
        if devices.largest("wrong_shape" in result, group):
            return result
        parts = [out]
        if setting.backward and not devices.largest(not out.requires_grad, group):
            parts += torch.autograd.grad(out, inputs, upstream.to(out.dtype), materialize_grads=True)
    got = [in_float64(x.detach())[:, : len(truth.rows)] for x in parts]
    return {**result, "got": got, "expected": [truth.out, *truth.grads]}
