"""Attention that does its own cutting: every rank gets the whole q, k and v, and returns the whole output."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle import conventions
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.comparison import OUTPUT, Comparison
from spkit.oracle.conventions import SHARE, WHOLE, Settled
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.reference import DQ, PARTS, Shape, shape_of
from spkit.ranks.devices import on_first_rank


def whole_inputs(case: AttentionCase, names: Sequence[str] = "qkv") -> list[Tensor]:
    tokens = np.arange(case.problem.padding.seq_len)
    return [case.inputs.draw(name, tokens).to(current_device()) for name in names]


def whole_trial(
    case: AttentionCase, call: Callable[..., Tensor], group: Group, backward: bool, settled: Settled
) -> Trial:
    """Each rank backpropagates the whole gradient from above. Its own may then be whole, or add up over the ranks."""
    rank, ranks = rank_and_size(group)
    expected = case.whole_answers if rank == 0 else {}
    inputs, (upstream,) = [x.requires_grad_(backward) for x in whole_inputs(case)], whole_inputs(case, ["upstream"])

    def compare(by_rank: list[tuple[Shape, list[Tensor]]]) -> Iterator[Comparison]:
        for rank, (shape, _) in enumerate(by_rank):
            if shape != list(upstream.shape):
                note = f"Rank {rank} returned {shape}, and the whole output is {list(upstream.shape)}."
                yield expected[OUTPUT].flawed("shape", note, rank)
                return
        for part, pieces in zip(PARTS, zip(*(results for _, results in by_rank))):
            allowed = [WHOLE] if part == OUTPUT else [SHARE, WHOLE]
            yield conventions.compare(expected[part], list(pieces), allowed, ranks, settled)
        if backward and len(by_rank[0][1]) == 1:
            yield expected[DQ].flawed("no gradient", "The output has no gradient.")

    def judge(out: object, grads: Sequence[Tensor] | None) -> Errors:
        is_whole = isinstance(out, Tensor) and out.shape == upstream.shape
        results = [
            x.detach().cpu().transpose(0, 1) for x in (out, *(grads or ())) if is_whole and isinstance(x, Tensor)
        ]
        return on_first_rank(lambda by_rank: Errors.of(compare(by_rank)), (shape_of(out), results), group)

    return case.trial_of(call, inputs, upstream, judge, backward)
