"""From a failing case to the smallest one like it, and by experiment to its likely cause."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from spkit.checks.difficulties import PROBES, STATE, Case, Decode, Prefill
from spkit.checks.verdict import FAILING, factor_text
from spkit.oracle.comparison import Comparison
from spkit.oracle.crash import Site
from spkit.oracle.harness import Attempt

_EXPERIMENTS_S = 20  # in all, after the first failure, which is always followed to its end
_BLOCK_SIZED = 32  # a fault that starts above this length is about the length itself
_SLIGHT = (
    "The error is slight beside the largest rows, so any experiment may have passed by chance. See whether it is "
    "rounding that spreads to small rows, as when the keys are centred."
)

Run = Callable[[Any], Attempt | None]  # of a case. None where it was not tried.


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
    site: Site | None = None  # of a crash: the exception, phase, file and line


class _Symptom(NamedTuple):
    status: str
    part: str
    site: Site | None = None


class _Experiments:
    """Runs each case once, for as long as there is time."""

    def __init__(self, run: Run, known: Mapping[Any, Attempt], on_shards: bool) -> None:
        self._run, self.known, self._on_shards, self._stop = run, dict(known), on_shards, math.inf

    def start_clock(self) -> None:
        self._stop = min(self._stop, time.monotonic() + _EXPERIMENTS_S)

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._stop

    def symptom(self, case: Case) -> _Symptom:
        if case not in self.known and self.has_time and (found := self._run(case)):
            self.known[case] = found
        if case not in self.known:
            return _Symptom("not tried", "")
        found = self.known[case]
        bad, site = found.first_bad, found.crash.site if found.crash else None
        return _Symptom(found.status, bad.flaw or bad.part.kind if bad else "", site)

    def passes(self, case: Case) -> bool:
        return self.symptom(case).status == "ok"

    def fails_like(self, case: Case, other: Case) -> bool:
        """Not by a second fault, which needs the pad rows that only `other` has."""
        if self.symptom(other) != self.symptom(case):
            return False
        if isinstance(case, Prefill) and isinstance(other, Prefill) and other.padded and not case.padded:
            return not self.passes(replace(other, seq_len=other.padding.padded_len))
        return True

    def skips_the_exchange(self, case: Case) -> bool:
        return self._on_shards and case.world_size > 1 and self.known[case].bytes_sent == 0

    def cures(self, case: Case, other: Case) -> bool:
        """Whether `other` passes where `case` fails. One pass may be luck, so it is repeated with other values."""
        if case.earlier and not other.earlier:
            return self.passes(other)  # a repeat would be a second call too
        return self.passes(other) and self.passes(_redrawn(other))


def _redrawn(case: Case) -> Case:
    return replace(case, draw=case.draw + 1)


def _alone(case: Case) -> Case:
    """With no call before it."""
    return replace(case, again="", second=False) if isinstance(case, Prefill) else replace(case, again="")


def _in_a_new_shape(case: Case) -> Case:
    """As much padding, and longer shards, for which nothing has been kept yet."""
    if isinstance(case, Decode):
        return replace(case, cache_lens=tuple(length + 20 * case.turn for length in case.cache_lens))
    assert isinstance(case, Prefill)
    return replace(case, seq_len=case.seq_len + 20 * case.multiple)


def diagnose(
    results: Mapping[Any, Attempt], run: Run, run_afresh: Callable[[Any], Attempt], dtype: str, on_shards: bool
) -> list[Failure]:
    experiments = _Experiments(run, results, on_shards)
    failing = [case for case, found in results.items() if found.status in FAILING]
    after_others = [case for case in failing if case.earlier]
    explained = [case for case in after_others if experiments.passes(_alone(case))]
    keeps_state = explained or any(experiments.passes(_in_a_new_shape(_alone(case))) for case in after_others)

    failures: list[Failure] = []
    for case in failing:
        # What a process remembers spoils every experiment in it, so that is ruled out first.
        if keeps_state and case not in explained and experiments.has_time and run_afresh(_alone(case)).status == "ok":
            smallest, cause = case, f"Right in a new process, and wrong after other calls: {STATE}."
        elif (crash := results[case].crash) and crash.is_slip and len(results) == 1:
            smallest, cause = case, ""
        else:
            lengths = [failure.smallest.seq_len for failure in failures]
            smallest = (
                _shrink(case, experiments) if isinstance(case, Decode) else _shrink_prefill(case, experiments, lengths)
            )
            cause = _cause(case, smallest, experiments, dtype)
            if cause and keeps_state and STATE not in cause:
                cause += " Some cases fail after another call and pass alone, by kept state or by their other values."
        if _is_slight(experiments.known[smallest].first_bad):
            cause = f"{cause} {_SLIGHT}".lstrip()
        failures.append(_failure(case, smallest, experiments, cause))
        experiments.start_clock()
    return failures


def _is_slight(bad: Comparison | None) -> bool:
    """Too large for its own row, and yet hardly more than the larger rows may err by."""
    return bool(bad and bad.tolerance and bad.error <= 2 * bad.tolerance)


def _failure(case: Case, smallest: Case, experiments: _Experiments, cause: str) -> Failure:
    found, part = experiments.known[smallest], experiments.symptom(smallest).part
    if bad := found.first_bad:
        return Failure(case, "wrong", smallest, found.reason, bad.expected, bad.got, cause, part, bad.row, bad.rank)
    site = experiments.symptom(smallest).site
    return Failure(case, found.status, smallest, found.reason, (), (), cause, rank=found.rank, site=site)


def _cause(case: Any, smallest: Any, experiments: _Experiments, dtype: str) -> str:
    """Of the smallest input if that shows one, and otherwise of the case as it was found."""
    if experiments.passes(_redrawn(smallest)):  # so any change might cure it
        if experiments.passes(_redrawn(case)):
            return "It passes with other random values, so it depends on the values, rounding, timing or earlier calls."
        larger = _cause_at(case, experiments, dtype)
    elif cause := _cause_at(smallest, experiments, dtype):
        return cause
    elif isinstance(case, Decode) or case == smallest or _cause_among_difficulties(case, experiments):
        return ""  # a difficulty of the case is no cause, since the smallest fails without it
    else:  # the smallest input usually has pad rows, and a fault with those may hide the evidence
        larger = _prefill_cause(case, experiments, dtype)
    return larger and f"This is from a larger input than the smallest, and may not hold of the one shown. {larger}"


def _cause_at(case: Any, experiments: _Experiments, dtype: str) -> str:
    if cause := _dtype_cause(case, experiments, dtype):
        return cause
    return _decode_cause(case, experiments) if isinstance(case, Decode) else _prefill_cause(case, experiments, dtype)


def _dtype_cause(case: Case, experiments: _Experiments, dtype: str) -> str:
    """A pass in another dtype tells something only if this error would have shown there."""
    bad = experiments.known[case].first_bad
    if not bad or bad.flaw:
        return ""
    if getattr(case, "values", "") in PROBES and experiments.symptom(plain := replace(case, values="random")).part:
        case, bad = plain, experiments.known[plain].first_bad or bad
    other = replace(case, dtype="float32" if dtype in ("float16", "bfloat16") else "float16")
    if not experiments.cures(case, other):
        return ""
    tolerance = max(found.row_tolerance for found in experiments.known[other].errors.comparisons)
    if bad.row_error < 4 * tolerance:
        return ""
    return (
        f"It passes in {other.dtype}, so the fault depends on the dtype. Look for a step that overflows or rounds, or "
        "for a cast that copies in one dtype and aliases in the other."
    )


def _shrink(case: Case, experiments: _Experiments) -> Any:
    """Take one difficulty away after another, for as long as the case fails in the same way."""
    fails_alike, seen = partial(experiments.fails_like, case), {case}
    while True:
        untried = (other for other in _neighbours(case) if other not in seen)
        if not (simpler := next(filter(fails_alike, untried), None)):
            return case
        case = simpler
        seen.add(case)


def _neighbours(case: Case) -> Iterator[Case]:
    if isinstance(case, Prefill):
        lengths = {1, 2, 3, case.world_size, case.world_size + 1, 2 * case.world_size}
        yield from (replace(case, seq_len=length) for length in sorted(lengths) if length < case.seq_len)
    yield from (other for _, other in case.simpler())


def _cause_among_difficulties(case: Case, experiments: _Experiments) -> str:
    """The first whose removal makes the case pass."""
    for difficulty, other in case.simpler():
        if experiments.cures(case, other):
            if difficulty.advice and experiments.symptom(case).part == "output":
                return f"{difficulty.finding}. {difficulty.advice}."
            return f"{difficulty.finding}."
    return ""


# Decode


def _decode_cause(case: Decode, experiments: _Experiments) -> str:
    for mistaken, finding in _known_mistakes(case):
        if experiments.cures(case, mistaken):
            return finding
    if cause := _cause_among_difficulties(case, experiments):
        return cause
    if experiments.skips_the_exchange(case):
        return "Nothing was sent: each rank attends to its own keys alone."
    return ""


def _known_mistakes(case: Decode) -> Iterator[tuple[Decode, str]]:
    """The case with each mistake made in its expected answer."""
    if case.interleave > 1 or case.window:  # it fails only with these, so a match would be by chance
        return
    if case.tokens > 1:
        yield replace(case, causal=False), "The causal mask is missing: each query token sees the ones after it too."
    by_factor = {
        1 / math.log(2): "The LSE is in base 2, and is merged as base e. Multiply it by ln 2.",
        math.log(2): "The LSE is in base e, and is merged as base 2. Use exp, not exp2.",
        0: "The ranks' outputs are averaged. Weigh each by exp(LSE).",
    }
    yield from ((replace(case, lse_factor=factor), finding) for factor, finding in by_factor.items())


# Prefill


def _shrink_prefill(case: Prefill, experiments: _Experiments, known_lengths: list[int]) -> Prefill:
    """A prefill also has a length to bisect, and probes."""
    # A probe's values are so regular that a wrong forward pass may show only in the gradients.
    if case.values in PROBES and experiments.symptom(case).part == "gradient":
        plain = replace(case, values="random")
        if experiments.symptom(plain).status == "wrong":
            case = plain
    symptom, fails_alike = experiments.symptom(case), partial(experiments.fails_like, case)
    case = _shortest(_shrink(case, experiments), fails_alike, known_lengths)
    probe = replace(case, values="tokens")
    return probe if case.values == "random" and symptom.part == "output" and fails_alike(probe) else case


def _step(case: Prefill) -> int:
    """Between lengths that are worth comparing. A function that was given no padding may well refuse it."""
    return 1 if case.padded else case.multiple


def _shortest(case: Prefill, fails_alike: Callable[[Prefill], bool], known_lengths: list[int]) -> Prefill:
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


def _prefill_cause(case: Prefill, experiments: _Experiments, dtype: str) -> str:
    """Which one change to a failing input makes it pass?"""
    found, symptom = experiments.known[case], experiments.symptom(case)
    # A probe passes by luck too often to clear anything.
    if case.values in PROBES and experiments.symptom(replace(case, values="random")) == symptom:
        case = replace(case, values="random")
    cured_by = partial(experiments.cures, case)

    if symptom.part == "no gradient":
        return "It is not differentiable. Look for a detach, or a torch.distributed call, which autograd does not see."
    opening = "The output is within tolerance, and a gradient is not. " if symptom.part == "gradient" else ""
    if cause := _cause_among_difficulties(case, experiments):
        return opening + cause
    if cured_by(replace(case, seq_len=case.padding.padded_len)):
        return opening + _padding_cause(case, symptom, cured_by)

    other_mask = replace(case, causal=not case.causal)
    only = f"{'Causal' if case.causal else 'Non-causal'} only" if cured_by(other_mask) else ""
    lengths = [case.seq_len - _step(case), case.padding.padded_len // 2] if case.seq_len > _BLOCK_SIZED else []
    if shorter := next(filter(cured_by, (replace(case, seq_len=length) for length in lengths)), None):
        return (
            f"{opening}{only + ', and only' if only else 'Only'} in long sequences: it is right at S = "
            f"{shorter.seq_len}, in shards of {shorter.padding.shard_len} rows. "
            "Look for a block size or a fixed window."
        )
    if symptom.part == "gradient":
        advice = "See whether the fault is in backward, or is too slight in forward to show."
        return opening + (_gradient_cause(found, case.world_size) or (f"{only}." if only else advice))
    if symptom.part != "output":
        return f"{only}." if only else ""
    if experiments.skips_the_exchange(case):
        return "Nothing was sent: each rank attends within its own shard."
    return _output_cause(case, experiments.known[case], only, cured_by, dtype)


def _padding_cause(case: Prefill, symptom: _Symptom, cured_by: Callable[[Prefill], bool]) -> str:
    where = "where 2P does not divide S" if case.multiple > case.world_size else "where P does not divide S"
    if case.packed and case.padding.name == "thd":
        where = "where 2P does not divide some document"
    if symptom.part == "shape":
        return f"Only {where}: the output must keep the shard's length, pad rows included."
    if symptom.part != "output":
        return f"Only {where}, so that some ranks have pad rows."
    if not case.causal and cured_by(replace(case, causal=True)):
        return f"Non-causal only, and only {where}. See whether pad keys are being attended, or real ones dropped."
    return f"Only {where}. See whether the last tokens are dropped or misplaced, or pad keys are being attended."


def _gradient_cause(found: Attempt, ranks: int) -> str:
    bad = found.first_bad
    if not bad or bad.factor is None:
        return ""
    if bad.factor == 0:
        return (
            f"That of {bad.part.name} is 0 in real rows. See whether it is not differentiable in {bad.part.name}, or "
            "leaves that gradient on another rank."
        )
    cause = f"At this input, that of {bad.part.name} is {factor_text(bad.factor)}."
    if any(math.isclose(bad.factor, factor, rel_tol=0.02) for factor in (ranks, 1 / ranks)):
        return f"{cause} The ranks' losses add up: no average, and no repeats."
    return cause


def _output_cause(case: Prefill, found: Attempt, only: str, cured_by: Callable[[Prefill], bool], dtype: str) -> str:
    bad = found.first_bad
    assert bad
    for narrow in () if case.values in PROBES else ("bfloat16", "float16", "float32"):  # a probe's answers are round
        is_narrower = torch.finfo(getattr(torch, narrow)).eps > torch.finfo(getattr(torch, dtype)).eps
        if is_narrower and narrow in bad.fits and bad.row_error < 32 * torch.finfo(getattr(torch, narrow)).eps:
            return f'Every output is a {narrow} number, as with dtype="{narrow}": something inside casts to that.'
    if only and case.causal:
        return f"{only}. See whether the mask is there, and goes by the tokens' positions in {case.padding.name} order."
    if only:
        return f"{only}. See whether keys are masked or left out that every query should see."
    if cured_by(replace(case, values="tokens")):
        return (
            "Right where Q = K = 0 and all of a token's V is one number. Look at the scale, which must be 1 / sqrt(d), "
            "at where q and k go, at how blocks of keys are merged, and at the order of heads and channels."
        )
    return ""
