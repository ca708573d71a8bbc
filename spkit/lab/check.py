"""A verdict on someone's own sequence-parallel attention."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape

import pandas as pd

from spkit.lab import parameters
from spkit.lab.attempt import Attempt, Attention, attempt
from spkit.lab.cases import Case, cases
from spkit.lab.measure import is_emulated
from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.layout.cost import predict
from spkit.layout.display import count_text, html_table
from spkit.layout.errors import Unsupported
from spkit.runtime.ranks import Ranks

_FAILING = ("wrong", "hung", "crashed")
_SHRINK_S = 20  # in all, for finding smaller failing inputs
_LEAST_DEADLINE_S = 2


@dataclass(frozen=True)
class Failure:
    """`message`, `expected` and `got` are those of `smallest`, the simplest input found that fails as `case` does."""

    case: Case
    status: str
    smallest: Case
    message: str
    expected: tuple[float, ...]
    got: tuple[float, ...]
    cause: str  # empty where the evidence points to none


@dataclass(frozen=True, repr=False)
class Check:
    table: pd.DataFrame  # a row for each case
    failures: list[Failure]
    setting: str

    @property
    def ok(self) -> bool:
        """False where a case was wrong, hung or crashed, or where none ran."""
        return not self.failures and bool((self.table.status == "ok").any())

    @property
    def bytes_ratio(self) -> float | None:
        """Forward bytes as a multiple of spkit's Ulysses, over the cases that were right."""
        right = self.table[self.table.status == "ok"].dropna()
        return float(right.bytes_sent.sum() / right.bytes_spkit.sum()) if right.bytes_spkit.sum() else None

    @property
    def headline(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(self.table.status).most_common())
        ratio = f" Where right, it sent {self.bytes_ratio:.2f} times spkit's bytes." if self.bytes_ratio else ""
        thin = self.ok and (self.table.status == "ok").mean() < 0.5
        caveat = " Most cases did not run, so this shows little." if thin else ""
        return f"{'Passed' if self.ok else 'Failed'} on {self.setting}: {counts}.{caveat}{ratio}"

    def _findings(self) -> Iterator[tuple[str, int, object, str, str]]:
        for failure, count in Counter(replace(failure, case=failure.smallest) for failure in self.failures).items():
            values = f" Expected {list(failure.expected)}, got {list(failure.got)}." if failure.expected else ""
            yield failure.status, count, failure.smallest, failure.message + values, failure.cause
        refused = self.table[self.table.status == "unsupported"]
        for _, rows in refused.groupby(refused.message.str.replace(r"\d+", "", regex=True), sort=False):
            yield "unsupported", len(rows), rows.input.iloc[0], rows.message.iloc[0], ""

    def __repr__(self) -> str:
        lines = (
            f"- {status} in {count_text(count, 'case')}, such as {case}\n  {what}"
            + (f"\n  Likely cause: {cause}" if cause else "")
            for status, count, case, what, cause in self._findings()
        )
        return "\n".join([self.headline, *lines])

    def _repr_html_(self) -> str:
        header, findings = (
            ("status", "cases", "smallest input", "what happened", "likely cause"),
            list(self._findings()),
        )
        top = html_table(self.headline, header, findings) if findings else f"<p>{escape(self.headline)}</p>"
        every = html_table("", list(self.table), self.table.astype(object).fillna("").itertuples(index=False))
        return f"{top}<details><summary>Every case</summary>{every}</details>"


def check(
    fn: Attention,
    ranks: Ranks,
    *,
    chip: str | Chip | None = None,
    dtype: object = "float32",
    seed: int = 0,
    timeout: float = 10,
) -> Check:
    """Put `fn(q, k, v, *, seq_len, group, causal)` through awkward inputs, forward and backward.

    `fn` gets padded contiguous shards, [batch, seq/P, heads, dim], and returns one. Its pad rows may hold anything.
    An exception that every rank raises before any communication makes a case unsupported, which is no failure.
    `chip` adds that chip's limits, and `timeout` is the seconds after which a case counts as hung.
    """
    if not callable(fn):
        raise ValueError(f"check takes a function fn(q, k, v, *, seq_len, group, causal), not {fn!r}.")
    limits, precision = find_chip(chip) if chip else CHIPS.get(ranks.chip), parameters.dtype("dtype", dtype)
    emulated, tried = is_emulated(limits, ranks), dict[Case, Attempt]()
    slowest_s = 0.0

    def run(case: Case) -> Attempt:
        nonlocal slowest_s
        if case not in tried:
            ranks.run(callable, fn)  # restarts and imports are not the case's time
            # Once one case has hung, waiting as long for each of its like would only make the check slow.
            impatient = any(earlier.status == "hung" for earlier in tried.values())
            start = time.monotonic()
            with ranks.deadline(min(timeout, max(_LEAST_DEADLINE_S, 5 * slowest_s)) if impatient else timeout):
                tried[case] = attempt(ranks, fn, case, precision, limits, emulated, seed)
            if tried[case].status in ("ok", "wrong"):
                slowest_s = max(slowest_s, time.monotonic() - start)
        return tried[case]

    rows, listed = [], cases(ranks.world_size, seed)
    for case in listed:
        found = run(case)
        ours = None
        with suppress(Unsupported):  # `fn` may cast its way round a limit that stops spkit
            ours = predict(case.problem(precision, limits)).bytes_total
        rows.append((case.name, str(case), found.status, found.message, found.bytes_sent, ours))
    table = pd.DataFrame(rows, columns=["case", "input", "status", "message", "bytes_sent", "bytes_spkit"])
    table = table.astype({"bytes_sent": "Int64", "bytes_spkit": "Int64"})

    stop = time.monotonic() + _SHRINK_S

    def run_in_time(case: Case) -> Attempt | None:
        return run(case) if time.monotonic() < stop else tried.get(case)

    failures = []
    for case in listed:
        if tried[case].status in _FAILING:
            smallest = _shrink(case, tried[case], run_in_time)
            found, cause = tried[smallest], _cause(smallest, tried[smallest], run_in_time)
            failures.append(Failure(case, found.status, smallest, found.message, found.expected, found.got, cause))
    on = f", emulating a {limits.name.upper()}" if limits and emulated else ""
    return Check(table, failures, f"{count_text(ranks.world_size, f'{ranks.device} rank')} in {precision}{on}")


def _shrink(case: Case, found: Attempt, run: Callable[[Case], Attempt | None]) -> Case:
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


def _cause(case: Case, found: Attempt, run: Callable[[Case], Attempt | None]) -> str:
    """By experiment: which one change to the smallest failing input makes it pass?"""

    def cured(**changes: object) -> bool:
        other = replace(case, **changes)  # type: ignore[arg-type]
        if other == case:
            return False
        again = run(replace(other, values="random"))
        return again is not None and again.status == "ok"

    p = case.world_size
    even = p * -(-case.seq_len // p)
    if found.part == "no gradient" or (found.part != "output" and found.factor == 0):
        return "The exchange is not differentiable: torch.distributed's own calls are invisible to autograd."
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
    if case.padded and cured(seq_len=even):
        if found.status != "wrong":
            return "Only where P does not divide S: ranks with pad rows take another path than the rest."
        if found.part == "shape":
            return "Only where P does not divide S: the output must keep the shard's length, pad rows included."
        if not case.causal and cured(causal=True):
            return "Non-causal only, and only where P does not divide S: pad keys are being attended."
        return "Only where P does not divide S: the last tokens are dropped or misplaced."
    if found.status != "wrong" or found.part == "shape":
        return ""
    if found.bytes_sent == 0 and p > 1:
        return "Nothing was sent: each rank attends within its own shard."
    if found.part != "output":
        if found.factor is not None:
            return f"{found.part} is {found.factor:.3g} times the right one: ranks' losses add, not average."
        return "The output is right, so backward is not the transpose of the forward exchange."
    if cured(causal=not case.causal):
        if case.causal:
            return "Causal only: the mask is missing, or goes by positions within the shard."
        return "Non-causal only: a causal mask is applied regardless."
    if cured(heads=p, kv_heads=p):
        return "Only with several heads a rank: heads come back in another order than they left."
    return ""
