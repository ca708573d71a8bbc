"""`spkit.check`: a verdict on someone's own sequence-parallel attention."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from torch import Tensor

from spkit.checks.calling import OwnAttention
from spkit.checks.cases import decode_cases, prefill_cases
from spkit.checks.diagnosis import Failure, diagnose
from spkit.checks.difficulties import DIFFICULTIES, Decode, Prefill
from spkit.checks.runner import Runner
from spkit.checks.verdict import Finding, Verdict, case_row, cases_table
from spkit.errors import Unsupported
from spkit.layout.chips import Chip
from spkit.layout.cost import decode_cost, predict
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, rank_and_size
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.harness import Attempt, Trial
from spkit.oracle.inputs import DIRT
from spkit.ranks.ranks import Ranks
from spkit.text.display import count_text


@dataclass(frozen=True, repr=False)
class Check(Verdict):
    """`table` has a row for each case."""

    failures: list[Failure]

    @property
    def bytes_ratio(self) -> float | None:
        """Forward bytes as a multiple of spkit's Ulysses or decode, over the cases that were right."""
        right = self.table[self.table.status == "ok"].dropna(subset=["bytes_sent", "bytes_spkit"])
        return float(right.bytes_sent.sum() / right.bytes_spkit.sum()) if right.bytes_spkit.sum() else None

    def _remarks(self) -> Iterator[str]:
        if self.bytes_ratio:
            yield f"Where right, it sent {self.bytes_ratio:.2f} times spkit's bytes."

    def _faults(self) -> Iterator[Finding]:
        alike = defaultdict(list)
        for failure in self.failures:
            alike[failure.status, failure.cause or failure.part].append(failure)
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
) -> Check:
    """Put `fn(q, k, v, *, seq_len, group, causal)` through awkward inputs, forward and backward.

    `fn` gets padded shards, [batch, seq/P, heads, dim], and returns one, whose pad rows may hold anything. Where it
    also names `cu_seqlens`, `window` or `scale`, it gets cases with those, and where it names `order` it is told that.
    An exception that every rank raises before any communication makes a case unsupported, which is no failure.

    Args:
        phase: With "decode", it judges `fn(q, k_cache, v_cache, *, cache_lens, group, interleave)` against what
            `spkit.decode_attention` promises. That may also name `window`, `scale` and `v_dim`.
        order: How the shards are cut. Under "per_document" and "balanced", `fn` is told each case's `Layout`. Given a
            `Layout`, all cases have its length.
        chip: Adds that chip's limits.
        timeout: The seconds after which a case whose ranks are only waiting counts as hung.
        backward: False for inference code, which is judged by its outputs alone.
    """
    own = OwnAttention(fn, phase)
    if phase == "decode" and order != "contiguous":
        raise ValueError(f'order={order!r} goes with phase="prefill". In decode, each case has its own interleave.')
    backward = backward if phase == "prefill" else False
    runner = Runner(
        ranks, chip=chip, dtype=dtype, order=order, seed=seed, timeout=timeout, backward=backward, refusals=(Exception,)
    )
    ranks.run(callable, fn)  # a function that cannot be loaded there is an error, and no verdict
    every: Sequence[Prefill | Decode]
    every = (
        prefill_cases(ranks.world_size, runner.seed, order) if phase == "prefill" else decode_cases(ranks.world_size)
    )

    def prepare(case: Prefill | Decode) -> Callable[[Group], Trial]:
        return partial(_prepare, own, case, runner.dtype, runner.chip, runner.seed, runner.backward)

    def run(case: Prefill | Decode) -> Attempt | None:
        traits = set(case.traits)
        if isinstance(case, Prefill):
            if not case.fits_layout:
                return None
            traits |= {f"S={case.seq_len}", *(["padded"] if case.padded else [])}
        return runner.run(prepare(case), case.members, traits)

    results = {case: found for case in every if all(map(own.names, case.needs)) and (found := run(case))}
    failures = diagnose(results, run, lambda case: runner.run_afresh(prepare(case), case.members), runner.dtype)
    return _verdict(own, runner, every, results, failures)


def _verdict(
    own: OwnAttention,
    runner: Runner,
    every: Sequence[Prefill | Decode],
    results: Mapping[Prefill | Decode, Attempt],
    failures: list[Failure],
) -> Check:
    rows = []
    for case, found in results.items():
        rows.append({"case": case.name, **case_row(str(case), case.seq_len, found), "bytes_spkit": None})
        with suppress(Unsupported):  # the function may cast its way round a limit that stops spkit
            rows[-1]["bytes_spkit"] = _our_bytes(case, runner.dtype, runner.chip)

    table, not_tried = cases_table(rows), runner.not_tried
    needed = {name for case in every for name in case.needs}
    optional = [difficulty.parameter for difficulty in DIFFICULTIES if difficulty.parameter in needed]
    if unnamed := [name for name in optional if not own.names(name)]:
        not_tried.append(f"{', '.join(unnamed)}, which the function does not name")
    if skipped := sum(all(map(own.names, case.needs)) for case in every) - len(results):
        not_tried.append(f"{count_text(skipped, 'case')} like those that hung")
    return Check(table, failures, str(runner), table, not_tried)


def _our_bytes(case: Prefill | Decode, dtype: str, chip: Chip | None) -> int:
    if isinstance(case, Prefill):
        return predict(case.problem(dtype, chip)).bytes_total
    cost = decode_cost(case.geometry, case.world_size, len(case.cache_lens), case.tokens, dtype, chip)
    return case.world_size * cost.bytes_sent


@lru_cache(maxsize=256)
def _data(case: Prefill, dtype: str, chip: Chip | None, seed: int) -> AttentionCase:
    """Kept on the ranks with its right answers, since a function is usually checked again after each edit."""
    seed += int(case.again)  # values that no earlier case has had
    return AttentionCase(case.problem(dtype, chip), seed, case.values, True, case.scale)


def _prepare(
    own: OwnAttention, case: Prefill | Decode, dtype: str, chip: Chip | None, seed: int, backward: bool, group: Group
) -> Trial:
    if isinstance(case, Decode):
        step = case.data(dtype, seed)
        return step.trial(own.bound_to(step, group), group)

    data = _data(case, dtype, chip, seed)
    trial = data.trial(own.bound_to(data, group), group, backward=backward, fill=DIRT if case.dirty else 0)
    if not case.earlier:
        return trial
    earlier = _data(case.earlier, dtype, chip, seed)
    inputs = [x.requires_grad_(backward) for x in earlier.shards(rank_and_size(group)[0], fill=0)]
    return replace(trial, setup=partial(own.bound_to(earlier, group), *inputs))
