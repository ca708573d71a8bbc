"""From a failing case to the smallest one like it, and to its likely cause."""

from collections.abc import Callable
from dataclasses import replace
from math import isclose
from typing import Any

import torch

from spkit.checks.attempt import Attempt
from spkit.checks.cases import Case
from spkit.lab.verdict import SLACK
from spkit.layout.padding import Padding


def shrink(case: Case, found: Attempt, run: Callable[[Case], Attempt | None]) -> Case:
    seen = {case}
    while True:
        for simpler in case.simpler():
            if simpler not in seen:
                seen.add(simpler)
                if (again := run(simpler)) and (again.status, again.part) == (found.status, found.part):
                    case = simpler
                    break
        else:
            return case


def likely_cause(case: Case, found: Attempt, run: Callable[[Case], Attempt | None], dtype: str) -> str:
    """By experiment: which one change to the smallest failing input makes it pass?"""

    def cured(**changes: Any) -> bool:
        if replace(case, **changes) == case:
            return False
        again = run(replace(replace(case, values="random"), **changes))
        return again is not None and again.status == "ok"

    p = case.world_size
    if found.part == "no gradient" or (found.part != "output" and found.factor == 0):
        return (
            "It is not differentiable: torch.distributed's own calls are invisible to autograd. For code that only "
            "serves inference, pass backward=False."
        )
    if cured(second=False):
        return "Only after another geometry: state from the first call is being reused."
    if case.subgroup and cured(subgroup=False, world_size=p + 1, seq_len=2 * p + 2, heads=p + 1, kv_heads=p + 1):
        return "Only in a subgroup: the default group, or a global rank, is used in place of the group's."
    if cured(dirty=False):
        return "Only where pad rows are not zero: their contents reach real rows."
    if cured(batch=1):
        return "Only where B > 1: a reshape mixes the batch with another dimension."
    if cured(narrow_v=False):
        return "Only where dv differs from d, which also changes the kernel and its output's strides."
    if case.kv_heads < case.heads and cured(kv_heads=case.heads):
        return "Only with fewer K/V heads than query heads: query head h must use K/V head h // (H / K)."
    if case.heads % p and cured(heads=p, kv_heads=p):
        return "Only where P does not divide H: the heads are split as if it did."
    if case.padded and cured(seq_len=Padding(case.seq_len, p).padded_len):
        if found.status != "wrong":
            return "Only where P does not divide S: ranks with pad rows take another path than the rest."
        if found.part == "shape":
            return "Only where P does not divide S: the output must keep the shard's length, pad rows included."
        if not case.causal and cured(causal=True):
            return "Non-causal only, and only where P does not divide S: pad keys are being attended."
        return "Only where P does not divide S: the last tokens are dropped or misplaced."
    if found.status != "wrong" or found.part == "shape":
        return ""
    for narrow in ("float32", "float16", "bfloat16"):
        eps = torch.finfo(getattr(torch, narrow)).eps
        if eps > torch.finfo(getattr(torch, dtype)).eps and found.relative_error < SLACK * eps:
            return f'The error is as small as {narrow}\'s rounding. If you compute in that, pass dtype="{narrow}".'
    if found.bytes_sent == 0 and p > 1:
        return "Nothing was sent: each rank attends within its own shard."
    if found.part != "output":
        if found.factor and any(isclose(found.factor, n, rel_tol=0.05) for n in (p, 1 / p)):
            return f"{found.part} is {found.factor:.3g} times the right one: ranks' losses add, not average."
        return "The output is right, so backward is not the transpose of the forward exchange."
    if cured(causal=not case.causal):
        if case.causal:
            return "Causal only: the mask is missing, or goes by positions within the shard."
        return "Non-causal only: a causal mask is applied regardless."
    if cured(heads=p, kv_heads=p):
        return "Only with several heads a rank: heads come back in another order than they left."
    if cured(values="tokens"):
        return "Right where Q = K = 0, so the scores are wrong: the scale must be 1 / sqrt(d), or q or k is misplaced."
    return ""
