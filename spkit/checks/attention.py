"""`spkit.check`: a verdict on someone's own sequence-parallel attention."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from spkit.checks import never_tried
from spkit.checks.calling import OwnAttention
from spkit.checks.cases import decode_cases, prefill_cases
from spkit.checks.diagnosis import Failure, diagnose
from spkit.checks.difficulties import DIFFICULTIES, Decode, Prefill
from spkit.checks.neighbours import try_neighbours
from spkit.checks.runner import WHOLE, Prepare, Runner, Where
from spkit.checks.verdict import Finding, Verdict, case_row, cases_table
from spkit.checks.whole import whole_inputs, whole_trial
from spkit.errors import Unsupported
from spkit.layout.chips import Chip
from spkit.layout.cost import decode_cost, predict
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, rank_and_size
from spkit.oracle import conventions
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.conventions import Settled
from spkit.oracle.harness import Attempt, Trial
from spkit.oracle.inputs import DIRT
from spkit.oracle.leaves import is_same
from spkit.ranks.ranks import Ranks
from spkit.text.display import count_text, some_text


@dataclass(frozen=True, repr=False)
class Check(Verdict):
    """`table` has a row for each case."""

    failures: list[Failure]
    baseline: str = "Ulysses"  # of spkit's, for the bytes

    @property
    def bytes_ratio(self) -> float | None:
        """Forward bytes as a multiple of spkit's Ulysses or decode, over the cases that were right."""
        right = self.table[self.table.status == "ok"].dropna(subset=["bytes_sent", "bytes_spkit"])
        return float(right.bytes_sent.sum() / right.bytes_spkit.sum()) if right.bytes_spkit.sum() else None

    def _remarks(self) -> Iterator[str]:
        if len({failure.cause for failure in self.failures if failure.cause}) > 1:
            yield "Each cause holds of its own input alone, and one fault may lie behind several."
        if self.bytes_ratio:
            yield f"Where right, it sent {self.bytes_ratio:.2f} times the bytes of spkit's {self.baseline}."

    def _faults(self) -> Iterator[Finding]:
        alike = defaultdict(list)
        for failure in self.failures:
            if failure.status != "unsupported":
                alike[failure.status, failure.site or failure.cause or failure.part].append(failure)
        for failures in alike.values():
            first = min(failures, key=lambda failure: failure.smallest.seq_len)
            values = f" Expected {list(first.expected)}, got {list(first.got)}." if first.expected else ""
            yield Finding(first.status, len(failures), str(first.smallest), first.message + values, first.cause)


def check(
    fn: Callable[..., Tensor],
    ranks: Ranks,
    *,
    phase: str = "prefill",
    order: str | Layout = "contiguous",
    chip: str | Chip | None = None,
    dtype: object = "float32",
    seed: int = 0,
    timeout: float = 10,
    backward: bool = True,
    where: Where = None,
    strict: bool = False,
) -> Check:
    """Put `fn(q, k, v, *, seq_len, group, causal)` through awkward inputs, forward and backward.

    `fn` gets padded shards, [batch, seq/P, heads, dim], and returns one, whose pad rows may hold anything. Where it
    also names `cu_seqlens`, `window` or `scale`, it gets cases with those, and where it names `order` it is told that.
    An exception that every rank raises before any communication makes a case unsupported, which is no failure.
    The nearest case that it takes is then tried in its place.

    Args:
        phase: With "decode", it judges `fn(q, k_cache, v_cache, *, cache_lens, group, interleave)` against what
            `spkit.decode_attention` promises. That may also name `window`, `scale` and `v_dim`.
        order: How the shards are cut. Under "per_document", "thd" and "balanced", `fn` is told each case's `Layout`.
            Given a `Layout`, all cases have its length. Under "whole", `fn` gets and returns whole tensors.
        chip: Adds that chip's limits.
        timeout: The seconds after which a case whose ranks are only waiting counts as hung.
        backward: False for inference code, which is judged by its outputs alone.
        where: `where(case)` says whether `fn` is meant for a case, from its seq_len, world_size, heads, kv_heads,
            head_dim, v_dim, batch, causal, cu_seqlens, window and scale.
        strict: A case within `where` that is refused fails the check.
    """
    own = OwnAttention(fn, phase, order)
    if phase == "decode" and order != "contiguous":
        raise ValueError(f'order={order!r} goes with phase="prefill". In decode, each case has its own interleave.')
    runner = Runner(
        ranks, chip=chip, dtype=dtype, order=order, seed=seed, timeout=timeout, refusals=(Exception,),
        backward=backward if phase == "prefill" else False, where=where, strict=strict,
    )  # fmt: skip
    runner.require_sendable(fn, "the function")
    return _Checker(own, runner).verdict()


class _Setting(NamedTuple):
    dtype: str
    chip: Chip | None
    seed: int
    backward: bool
    settled: Settled


class _Checker:
    def __init__(self, own: OwnAttention, runner: Runner) -> None:
        self.own, self.runner, ranks = own, runner, runner.ranks.world_size
        self.is_prefill = own.phase == "prefill"
        self.every: list[Any] = (
            prefill_cases(ranks, runner.seed, runner.order) if self.is_prefill else decode_cases(ranks)
        )
        self.cases: list[Any] = [case for case in self.every if all(map(own.takes, case.needs))]
        self.settled: Settled = {}

    def verdict(self) -> Check:
        runner = self.runner
        results, left_out = self._run_cases()
        if not results:
            raise ValueError("where excludes every case, and every one near them.")
        self.settled = conventions.hold_throughout(results, self._run)
        failures = diagnose(results, self._run, self._run_afresh, runner.dtype, on_shards=not runner.cuts_itself)
        refused = {case: found for case, found in results.items() if found.was_refused and runner.strict}
        failures += [Failure(case, found.status, case, found.reason, (), (), "") for case, found in refused.items()]

        rows = []
        for case, found in results.items():
            rows.append({"case": case.name, **case_row(str(case), case.seq_len, found), "bytes_spkit": None})
            with suppress(Unsupported):  # the function may cast its way round a limit that stops spkit
                rows[-1]["bytes_spkit"] = _our_bytes(case, runner.dtype, runner.chip)
        right = [sample for found in results.values() if found.status == "ok" for sample in found.samples]
        unjudged = list(dict.fromkeys(words for sample in right for words in sample.errors.not_compared))
        table, not_tried = cases_table(rows), [*runner.not_tried, *(left_out or self._not_tried(results)), *unjudged]
        readings = conventions.readings_of(results.values())
        baseline = "Ulysses" if self.is_prefill else "decode_attention"
        return Check(table, failures, str(runner), table, not_tried, unjudged, readings, baseline)

    def _run_cases(self) -> tuple[dict[Any, Attempt], list[str]]:
        """With them comes why the check stopped early, if it did."""
        results: dict[Any, Attempt] = {}
        for case in self.cases:
            if found := self._run(case):
                results[case] = found
                if found.crash and found.crash.is_slip and len(results) == 1:
                    return results, ["the other cases, since the first one crashed"]
        if self.is_prefill:
            near = try_neighbours(self.cases, results, self._is_meant_for, self._run)
            # spkit's guesses at what it takes are not held against it, unless `where` has said that it takes them.
            for case, found in near.items():
                if self.runner.strict or found.looks_like_a_bug or not found.was_refused:
                    results[case] = found
        return results, []

    def _not_tried(self, results: dict[Any, Attempt]) -> Iterator[str]:
        needed = {name for case in self.every for name in case.needs}
        optional = [difficulty.parameter for difficulty in DIFFICULTIES if difficulty.parameter in needed]
        if unnamed := [name for name in optional if not self.own.takes(name)]:
            yield f"{', '.join(unnamed)}, which the function does not name"
        yield from self.own.never_set()
        if sizes := sorted({case.head_dim for case, found in results.items() if found.samples}):
            yield f"head sizes other than {' or '.join(map(str, sizes))}, and dv above d"
        if self.is_prefill and self.own.takes("cu_seqlens"):
            yield "empty documents, or more than four"
        if self.own.takes("window"):
            yield "a window as wide as the sequence"
        yield from never_tried.OF_ATTENTION
        yield from never_tried.OF_PREFILL if self.is_prefill else never_tried.OF_DECODE
        if self.runner.ranks.world_size < 3:
            yield "a subgroup of several ranks, which takes three or more"
        if self.runner.ranks.world_size < 4:
            yield "a group whose ranks are not adjacent, which takes four or more"
        if len(unnamed) < len(optional):
            yield "options with large scores"
        ran = {name for case, found in results.items() if found.status != "unsupported" for name in case.difficulties}
        if never := dict.fromkeys(name for case in self.cases for name in case.difficulties if name not in ran):
            yield f"{', '.join(never)}, with which no case ran"
        if skipped := sum(case not in results and self._is_meant_for(case) for case in self.cases):
            yield f"{count_text(skipped, 'case')} like those that hung"
        blunt = [case.name for case, found in results.items() if found.status == "ok" and found.errors.is_blunt]
        if blunt:
            yield f"small faults in {some_text([repr(name) for name in blunt])}, since this dtype is too noisy there"

    def _is_meant_for(self, case: Prefill | Decode) -> bool:
        if isinstance(case, Prefill) and not case.fits_layout:
            return False
        return all(self.runner.where(call) for call in (case, case.earlier) if call)

    def _prepare(self, case: Prefill | Decode, settled: Settled, dtype: str) -> Prepare:
        runner = self.runner
        seed = runner.seed + 1000 * case.draw
        return partial(_prepare, self.own, case, _Setting(dtype, runner.chip, seed, runner.backward, settled))

    def _run(self, case: Prefill | Decode, settled: Settled | None = None) -> Attempt | None:
        if not self._is_meant_for(case):
            return None
        traits = set(case.traits)
        if isinstance(case, Prefill):
            traits |= {f"S={case.seq_len}", *(["padded"] if case.padded else [])}
        prepare = partial(self._prepare, case, settled or self.settled)
        return self.runner.run(prepare, case.members, traits, case.dtype or self.runner.dtype)

    def _run_afresh(self, case: Prefill | Decode) -> Attempt:
        return self.runner.run_afresh(self._prepare(case, self.settled, self.runner.dtype), case.members)


def _our_bytes(case: Prefill | Decode, dtype: str, chip: Chip | None) -> int:
    if isinstance(case, Prefill):
        return predict(case.problem(dtype, chip)).bytes_total
    cost = decode_cost(case.geometry, case.world_size, len(case.cache_lens), case.tokens, dtype, chip)
    return case.world_size * cost.bytes_sent


@lru_cache(maxsize=256)
def _data(case: Prefill, dtype: str, chip: Chip | None, seed: int) -> AttentionCase:
    """Kept on the ranks with its right answers, since a function is usually checked again after each edit."""
    seed += bool(case.again)  # values that no earlier case has had
    return AttentionCase(case.problem(dtype, chip), seed, case.values, True, case.scale)


def _prepare(own: OwnAttention, case: Prefill | Decode, setting: _Setting, group: Group) -> Trial:
    dtype, chip, seed, backward, settled = setting
    writes: list[str] = []
    if isinstance(case, Decode):
        step = case.data(dtype, seed)
        trial = step.trial(own.bound_to(step, group, writes=writes), group).with_not_compared(writes)
        if not case.earlier:
            return trial
        step_before = case.earlier.data(dtype, seed + 1)
        return _after(step_before.trial(own.bound_to(step_before, group), group).forward, trial, writes)

    data = _data(case, dtype, chip, seed)
    call = own.bound_to(data, group, writes=writes, is_packed=case.packed)
    if own.order == WHOLE:
        trial = whole_trial(data, call, group, backward, settled)
    else:
        trial = data.trial(call, group, backward=backward, fill=DIRT if case.dirty else 0)
    trial = trial.with_not_compared(writes)
    if not case.earlier:
        return trial
    earlier = _data(case.earlier, dtype, chip, seed)
    inputs = whole_inputs(earlier) if own.order == WHOLE else earlier.shards(rank_and_size(group)[0], fill=0)
    earlier_call = own.bound_to(earlier, group, is_packed=case.packed)
    other_call = partial(earlier_call, *(x.requires_grad_(backward) for x in inputs))

    def backward_after_the_next_layer(out: Tensor) -> Any:
        assert trial.backward
        other_call()
        return trial.backward(out)

    return _after(other_call, replace(trial, backward=backward_after_the_next_layer if backward else None), writes)


def _after(earlier_call: Callable[[], Any], trial: Trial, writes: list[str]) -> Trial:
    """The trial as a second call. If it overwrites the output of the first, it adds that to `writes`."""
    kept: list[tuple[Tensor, Tensor]] = []

    def setup() -> None:
        if isinstance(out := earlier_call(), Tensor):
            kept.append((out.detach(), out.detach().clone()))

    def forward() -> Any:
        out = trial.forward()
        if not all(is_same(now, at_first) for now, at_first in kept):
            writes.append("an output after the next call, which overwrites it")
        return out

    return replace(trial, setup=setup, forward=forward)
