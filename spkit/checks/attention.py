"""A verdict on someone's own sequence-parallel attention."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape

import pandas as pd

from spkit.checks.attempt import Attempt, Attention, Setting, attempt
from spkit.checks.cases import Case, cases
from spkit.checks.diagnosis import likely_cause, shrink
from spkit.lab import parameters
from spkit.lab.measure import is_emulated
from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.layout.cost import predict
from spkit.layout.display import count_text, html_table
from spkit.layout.errors import Unsupported, seconds
from spkit.ranks.ranks import Ranks

_FAILING = ("wrong", "hung", "crashed")
_SHRINK_S = 20  # in all, for finding smaller failing inputs
_LEAST_DEADLINE_S = 2
_SLIP = re.compile(r"(Name|UnboundLocal|Attribute|Type|Index|Key|ZeroDivision|Runtime)Error: ")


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

    def __bool__(self) -> bool:
        return self.ok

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
        if slips := sum(bool(_SLIP.match(message)) for message in self.table.message):
            caveat += f" What it raised in {count_text(slips, 'unsupported case')} looks more like a bug than a limit."
        return f"{'Passed' if self.ok else 'Failed'} on {self.setting}: {counts}.{caveat}{ratio}"

    def _findings(self) -> Iterator[tuple[str, int, object, str, str]]:
        for failure, count in Counter(replace(failure, case=failure.smallest) for failure in self.failures).items():
            values = f" Expected {list(failure.expected)}, got {list(failure.got)}." if failure.expected else ""
            yield failure.status, count, failure.smallest, failure.message + values, failure.cause
        refused = self.table[self.table.status == "unsupported"]
        for _, rows in refused.groupby(refused.message.str.replace(r"\d+", "", regex=True), sort=False):
            message = rows.message.iloc[0]
            cause = "This may be a bug. A limit is usually a ValueError." if _SLIP.match(message) else ""
            yield "unsupported", len(rows), rows.input.iloc[0], message, cause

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
    backward: bool = True,
) -> Check:
    """Put `fn(q, k, v, *, seq_len, group, causal)` through awkward inputs, forward and backward.

    `fn` gets padded contiguous shards, [batch, seq/P, heads, dim], and returns one. Its pad rows may hold anything.
    An exception that every rank raises before any communication makes a case unsupported, which is no failure.
    `chip` adds that chip's limits, and `timeout` is the seconds after which a case counts as hung.
    `backward=False` is for inference code, and checks outputs only.
    """
    if not callable(fn):
        raise ValueError(f"check takes a function fn(q, k, v, *, seq_len, group, causal), not {fn!r}.")
    if not isinstance(ranks, Ranks):
        raise ValueError(f"ranks must be a spkit.Ranks, such as spkit.Ranks(4), not {ranks!r}.")
    timeout = seconds("timeout", timeout)
    limits, precision = find_chip(chip) if chip else CHIPS.get(ranks.chip), parameters.dtype("dtype", dtype)
    emulated, tried = is_emulated(limits, ranks), dict[Case, Attempt]()
    setting, slowest_s = Setting(precision, limits, emulated, seed, backward), 0.0

    def run(case: Case) -> Attempt:
        nonlocal slowest_s
        if case not in tried:
            ranks.run(callable, fn)  # restarts and imports are not the case's time
            # Once one case has hung, waiting as long for each of its like would only make the check slow.
            impatient = any(earlier.status == "hung" for earlier in tried.values())
            start = time.monotonic()
            with ranks.deadline(min(timeout, max(_LEAST_DEADLINE_S, 5 * slowest_s)) if impatient else timeout):
                tried[case] = attempt(ranks, fn, case, setting)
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
            smallest = shrink(case, tried[case], run_in_time)
            found, cause = tried[smallest], likely_cause(smallest, tried[smallest], run_in_time, precision)
            failures.append(Failure(case, found.status, smallest, found.message, found.expected, found.got, cause))
    on = (f", emulating the {limits.name.upper()}" if limits and emulated else "") + ", forward only" * (not backward)
    return Check(table, failures, f"{count_text(ranks.world_size, f'{ranks.device} rank')} in {precision}{on}")
