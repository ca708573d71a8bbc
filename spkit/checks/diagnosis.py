"""From a failing case to the smallest one like it, and by experiment to its likely cause."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from spkit.checks.cases import Case
from spkit.checks.verdict import FAILING, factor_text
from spkit.oracle.harness import Attempt

_EXPERIMENTS_S = 20  # in all, after the first failure, which is always followed to its end
_BLOCK_SIZED = 32  # a fault that starts above this length is about the length itself
_STATE = "state from the first call is being reused"

Input = TypeVar("Input")
Run = Callable[[Case], Attempt | None]  # None where the case was not tried


@dataclass(frozen=True)
class Failure:
    """The fields after `smallest`, the simplest input found that fails as `case` does, are about that input."""

    case: Any
    status: str
    smallest: Any
    message: str
    expected: tuple[float, ...]
    got: tuple[float, ...]
    cause: str  # empty where the evidence points to none
    part: str = ""  # what is wrong: output, gradient, shape or no gradient
    row: int | None = None  # the first bad one, as a position in the whole sequence
    rank: int | None = None  # that holds the row, or that hung or crashed


class Experiments(Generic[Input]):
    """Runs each input once, for as long as there is time."""

    def __init__(self, run: Callable[[Input], Attempt | None], known: dict[Input, Attempt]) -> None:
        self._run, self.known, self._stop = run, dict(known), float("inf")

    def start_clock(self) -> None:
        self._stop = min(self._stop, time.monotonic() + _EXPERIMENTS_S)

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._stop

    def run(self, case: Input) -> Attempt | None:
        if case not in self.known and self.has_time and (found := self._run(case)):
            self.known[case] = found
        return self.known.get(case)


def diagnose(results: dict[Case, Attempt], run: Run, run_afresh: Run, dtype: str) -> list[Failure]:
    failing = [case for case, found in results.items() if found.status in FAILING]
    keeps_state = any(case.earlier and passes(run(replace(case, second=False, again=False))) for case in failing)
    experiments = Experiments(run, results)
    known, run_in_time = experiments.known, experiments.run

    failures: list[Failure] = []
    for case in failing:
        # What a process remembers spoils every experiment in it, so that is ruled out first.
        if keeps_state and not case.earlier and experiments.has_time and passes(run_afresh(case)):
            smallest, cause = case, f"Right in a new process, and wrong after other calls: {_STATE}."
        else:
            smallest = _shrink(case, known[case], run_in_time, [failure.smallest.seq_len for failure in failures])
            # The smallest input usually has pad rows, and a fault with those may hide the evidence.
            causes = (_likely_cause(each, known[each], run_in_time, dtype) for each in (smallest, case))
            cause = next(filter(None, causes), "")
        failures.append(failure_of(case, smallest, known[smallest], cause))
        experiments.start_clock()
    return failures


def failure_of(case: Input, smallest: Input, found: Attempt, cause: str) -> Failure:
    if bad := found.first_bad:
        part = symptom_of(found).part
        return Failure(case, "wrong", smallest, found.reason, bad.expected, bad.got, cause, part, bad.row, bad.rank)
    return Failure(case, found.status, smallest, found.reason, (), (), cause, rank=found.rank)


class _Symptom(NamedTuple):
    status: str
    part: str


def symptom_of(found: Attempt | None) -> _Symptom:
    if not found:
        return _Symptom("not tried", "")
    bad = found.first_bad
    return _Symptom(found.status, bad.flaw or bad.part.kind if bad else "")


def passes(found: Attempt | None) -> bool:
    return found is not None and found.status == "ok"


def _shrink(case: Case, found: Attempt, run: Run, known_lengths: list[int]) -> Case:
    # A probe's values are so regular that a wrong forward pass may show only in the gradients.
    if case.values in ("tokens", "heads") and symptom_of(found).part == "gradient":
        plain = replace(case, values="random")
        if (again := run(plain)) and again.status == "wrong":
            case, found = plain, again

    def fails_alike(other: Case) -> bool:
        return symptom_of(run(other)) == symptom_of(found)

    seen = {case}
    while simpler := next((other for other in case.simpler() if other not in seen and fails_alike(other)), None):
        seen.add(case := simpler)
    case = _shortest(case, fails_alike, known_lengths)
    probe = replace(case, values="tokens")  # whose right answer can be worked out by hand
    return probe if case.values == "random" and symptom_of(found).part == "output" and fails_alike(probe) else case


def _step(case: Case) -> int:
    """Between lengths that are worth comparing. A function that was given no padding may well refuse it."""
    return 1 if case.padded else case.multiple


def _shortest(case: Case, fails_alike: Callable[[Case], bool], known_lengths: list[int]) -> Case:
    """By bisection, which starts at lengths where other cases were found to turn."""
    if case.seq_len <= _BLOCK_SIZED:
        return case
    for step in dict.fromkeys([case.multiple, 1]):
        passing = 0 if step > 1 else max(case.seq_len - case.multiple, 0)
        guesses = [n // step * step + shift for n in dict.fromkeys(known_lengths) for shift in (step, 0, -step)]
        while case.seq_len - passing > step:
            middle = max((passing + case.seq_len) // 2 // step * step, passing + step)
            length = next((n for n in guesses if passing < n < case.seq_len), middle)
            if fails_alike(shorter := replace(case, seq_len=length)):
                case = shorter
            else:
                passing = length
    return case


class _Experiment(NamedTuple):
    changed: Case
    finding: str  # what it shows, if the changed case passes
    forward_fault: str = ""  # the usual reason, where the output is what is wrong


def _experiments(case: Case) -> Iterator[_Experiment]:
    p = case.world_size
    yield _Experiment(replace(case, second=False), f"Only after another geometry: {_STATE}")
    yield _Experiment(replace(case, again=False), f"Only after other values of the same shape: {_STATE}")
    if case.subgroup:
        fault = "the default group, or a global rank, is used in place of the group's"
        yield _Experiment(case.on_all_ranks(), f"Only in a subgroup: {fault}")
    if case.values == "large":
        fault = "an exponential overflows, or a finite mask is too small. Take the largest score off before exp"
        yield _Experiment(replace(case, values="random"), f"Only with large scores: {fault}")
    yield _Experiment(
        replace(case, packed=False), "Only with cu_seqlens", "the documents' bounds are ignored or misplaced"
    )
    yield _Experiment(replace(case, window=None), "Only with a window", "i must see j just where |i - j| < window")
    yield _Experiment(replace(case, scale=None), "Only with a scale", "it must take the place of 1 / sqrt(d)")
    yield _Experiment(replace(case, dirty=False), "Only where pad rows are not zero: their contents reach real rows")
    yield _Experiment(replace(case, batch=1), "Only where B > 1", "the batch is mixed with another dimension")
    yield _Experiment(replace(case, narrow_v=False), "Only where dv differs from d")
    fault = "query head h must use K/V head h // (H / K)"
    yield _Experiment(replace(case, kv_heads=case.heads), "Only with fewer K/V heads than query heads", fault)
    one_head_each = replace(case, heads=p, kv_heads=p)
    if case.heads % p:
        yield _Experiment(one_head_each, "Only where P does not divide H", "the heads are split as if it did")
    else:
        yield _Experiment(one_head_each, "Only with several heads a rank", "heads come back in another order")


def _likely_cause(smallest: Case, found: Attempt, run: Run, dtype: str) -> str:
    """Which one change to the smallest failing input makes it pass?"""
    symptom, case = symptom_of(found), smallest
    # A probe passes by luck too often to clear anything.
    if case.values in ("tokens", "heads") and symptom_of(run(replace(case, values="random"))) == symptom:
        case = replace(case, values="random")

    def cured_by(changed: Case) -> bool:
        return changed != case and passes(run(changed))

    if symptom.part == "no gradient":
        return "It is not differentiable: torch.distributed's own calls are invisible to autograd."
    opening = "The output is right, and a gradient is not. " if symptom.part == "gradient" else ""
    for changed, finding, forward_fault in _experiments(case):
        if cured_by(changed):
            return (
                f"{finding}: {forward_fault}." if forward_fault and symptom.part == "output" else f"{opening}{finding}."
            )
    if cured_by(replace(case, seq_len=case.padding.padded_len)):
        return opening + _padding_cause(case, symptom, cured_by)

    other_mask = replace(case, causal=not case.causal)
    only = f"{'Causal' if case.causal else 'Non-causal'} only" if cured_by(other_mask) else ""
    if case.seq_len > _BLOCK_SIZED and cured_by(shorter := replace(case, seq_len=case.seq_len - _step(case))):
        return (
            f"{opening}{only + ', and only' if only else 'Only'} in long sequences: it is right at S = "
            f"{shorter.seq_len}, in shards of {shorter.padding.shard_len} rows. "
            "Look for a block size or a fixed window."
        )
    if symptom.part == "gradient":
        return opening + (_gradient_cause(found) or (f"{only}." if only else "The fault is in backward."))
    if symptom.part != "output":
        return f"{only}." if only else ""
    return _output_cause(case, found, only, cured_by, dtype)


def _padding_cause(case: Case, symptom: _Symptom, cured_by: Callable[[Case], bool]) -> str:
    where = "where 2P does not divide S" if case.order == "zigzag" else "where P does not divide S"
    if symptom.part == "shape":
        return f"Only {where}: the output must keep the shard's length, pad rows included."
    if symptom.part != "output":
        return f"Only {where}, so that some ranks have pad rows."
    if not case.causal and cured_by(replace(case, causal=True)):
        return f"Non-causal only, and only {where}: pad keys are being attended."
    return f"Only {where}: the last tokens are dropped or misplaced, or pad keys are being attended."


def _gradient_cause(found: Attempt) -> str:
    bad = found.first_bad
    if not bad or bad.factor is None:
        return ""
    if bad.factor == 0:
        return f"It is not differentiable in {bad.part.name}, whose gradient is 0."
    return (
        f"That of {bad.part.name} is {factor_text(bad.factor)}. The ranks' losses add up: no average, and no repeats."
    )


def _output_cause(case: Case, found: Attempt, only: str, cured_by: Callable[[Case], bool], dtype: str) -> str:
    bad = found.first_bad
    assert bad
    for narrow in ("bfloat16", "float16", "float32"):
        is_narrower = torch.finfo(getattr(torch, narrow)).eps > torch.finfo(getattr(torch, dtype)).eps
        if is_narrower and narrow in bad.fits and bad.row_error < 32 * torch.finfo(getattr(torch, narrow)).eps:
            return f'Every output is a {narrow} number, as with dtype="{narrow}": something inside casts to that.'
    if found.bytes_sent == 0 and case.world_size > 1:
        return "Nothing was sent: each rank attends within its own shard."
    if only and case.causal:
        return f"{only}: the mask is missing, or does not go by the tokens' positions in {case.padding.name} order."
    if only:
        return f"{only}: keys are masked or left out that every query should see."
    if cured_by(replace(case, values="tokens")):
        return (
            "Right where Q = K = 0, so the keys' weights are wrong. Look at the scale, which must be 1 / sqrt(d), at "
            "where q and k go, and at how blocks of keys are merged."
        )
    return ""
