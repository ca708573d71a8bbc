"""What the verdicts of `check` and `check_module` have in common, and how they read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from html import escape
from math import isclose
from typing import Any, NamedTuple

import pandas as pd

from spkit.checks import never_tried
from spkit.oracle import conventions
from spkit.oracle.comparison import NOT_FINITE
from spkit.oracle.harness import Attempt
from spkit.text.display import count_text, html_table

FAILING = ("wrong", "hung", "crashed")


class Finding(NamedTuple):
    status: str
    cases: int
    smallest_input: str
    what_happened: str
    likely_cause: str


@dataclass(frozen=True, repr=False)
class Verdict(ABC):
    table: pd.DataFrame
    failures: Sequence[Any]
    setting: str
    cases: pd.DataFrame  # a row for each input that was tried
    not_tried: Sequence[str]
    not_judged: Sequence[str] = ()  # those of them that came back, and could not be judged
    readings: Mapping[str, str] = field(default_factory=dict)  # how the ranks held each value that is no shard

    @property
    def ok(self) -> bool:
        """False where a case was wrong, hung or crashed, or was refused in a strict check, or where none ran."""
        return not self.failures and bool((self.cases.status == "ok").any())

    def __bool__(self) -> bool:
        return self.ok

    @property
    def longest(self) -> int | None:
        """The longest sequence whose result was judged."""
        return max(self._judged_lengths, default=None)

    @property
    def _judged_lengths(self) -> list[int]:
        return self.cases.seq_len[self.cases.status.isin(["ok", "wrong"])].tolist()

    @property
    def caveats(self) -> list[str]:
        """What a reader of "Passed" must know."""
        caveats = []
        if bugs := self.cases.looks_like_a_bug.sum():
            caveats.append(f"it refused {count_text(bugs, 'case')} for what looks more like a bug than a limit")
        if self.ok and (self.cases.status == "ok").mean() < 0.5:
            caveats.append("most cases did not run, so this shows little")
        if self.not_judged:
            caveats.append("not all that came back could be judged")
        if rounded := ((self.cases.status == "ok") & (self.cases.excess.astype(float) > 1)).sum():
            caveats.append(f"its rounding is past the tolerance in {count_text(rounded, 'case')}")
        return caveats

    @property
    def headline(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(self.cases.status).most_common())
        caveats = ", and ".join(self.caveats)
        if self.ok and caveats:
            sentences = [f"Passed, but {caveats}.", f"On {self.setting}: {counts}."]
        else:
            sentences = [f"{'Passed' if self.ok else 'Failed'} on {self.setting}: {counts}."]
            sentences += [f"Also, {caveats}."] if caveats else []
        if missed := (self.cases.calls_missed > 0).sum():
            sentences.append(f"The meter's count is incomplete in {count_text(missed, 'case')}, and is left empty.")
        return " ".join([*sentences, *conventions.in_words(self.readings), *self._remarks()])

    @property
    def summary(self) -> str:
        """The headline and the commonest fault, for a notebook's conclusion."""
        found = max(self._faults(), key=lambda each: each.cases, default=None)
        if not found:
            return self.headline
        cause = f"Likely cause: {found.likely_cause}" if found.likely_cause else found.what_happened
        return f"{self.headline} The smallest input is {found.smallest_input}. {cause}"

    @abstractmethod
    def _remarks(self) -> Iterator[str]: ...

    @abstractmethod
    def _faults(self) -> Iterator[Finding]: ...

    def _findings(self) -> Iterator[Finding]:
        yield from self._faults()
        refused = self.cases[self.cases.status == "unsupported"]
        for _, rows in refused.groupby(refused.message.str.replace(r"\d+", "", regex=True), sort=False):
            first = rows.iloc[0]
            cause = f"This may be a bug: no raise or assert made it{first.place}." if first.looks_like_a_bug else ""
            yield Finding("unsupported", len(rows), first.input, first.message, cause)
        rounded = self.cases[(self.cases.status == "ok") & (self.cases.message != "")]
        for first in rounded.head(1).itertuples():
            yield Finding("ok", len(rounded), first.input, first.message, "")

    def _other_lengths(self) -> str:
        return f"lengths above {self.longest:,}"

    def _scope(self) -> Iterator[str]:
        if self.ok and (widest := self.cases.row_tolerance.max()) > 0:
            advice = " In float32, smaller ones show." if widest > 1e-3 and "float16" in self.setting else ""
            yield (
                f"An error of up to {widest:.2g} of a row's size may pass as rounding without remark, even in a tiny "
                f"entry. A row or a scalar at or near 0 may be held to the size of the others, or of its terms.{advice}"
            )
        if self.cases.message.str.contains(NOT_FINITE).any():
            yield "spkit fills what torch.empty gives with NaN and other dirt, so that reading unwritten memory shows."
        if any(found.likely_cause for found in self._faults()):
            yield "A likely cause comes from a few experiments, and need not hold at other inputs."
        gaps = [self._other_lengths()] if self.longest else []
        gaps += [words for words in self.not_tried if words not in self.not_judged and words not in never_tried.ALL]
        always = [words for words in self.not_tried if words in never_tried.ALL]
        for heading, items in {"Not judged": self.not_judged, "Not tried": gaps, "Never tried": always}.items():
            if items:
                yield f"{heading}: {'; '.join(items)}."

    def __repr__(self) -> str:
        lines = [self.headline]
        for found in self._findings():
            lines.append(f"- {found.status} in {count_text(found.cases, 'case')}, such as {found.smallest_input}")
            lines.append(f"  {found.what_happened}")
            if found.likely_cause:
                lines.append(f"  Likely cause: {found.likely_cause}")
        return "\n".join([*lines, *self._scope()])

    def _repr_html_(self) -> str:
        header, findings = [name.replace("_", " ") for name in Finding._fields], list(self._findings())
        top = html_table(self.headline, header, findings) if findings else f"<p>{escape(self.headline)}</p>"
        every = self.table.astype(object).fillna("").to_html(index=False, float_format="{:.3g}".format, justify="left")
        details = f"<details class='tex2jax_ignore'><summary>The whole table</summary>{every}</details>"
        return top + "".join(f"<p>{escape(line)}</p>" for line in self._scope()) + details


def case_row(description: str, seq_len: int, found: Attempt) -> dict[str, Any]:
    """One row of `Verdict.cases`."""
    bad = found.first_bad
    judged = [each for each in found.errors.comparisons if not each.why_unjudged] if found.samples else []
    return {
        "input": description,
        "status": found.status,
        "message": found.reason,
        "bytes_sent": found.bytes_sent,
        "seq_len": seq_len,
        "excess": found.excess,
        "row_tolerance": max((each.row_tolerance for each in judged), default=0.0),
        "first_bad_row": bad.row if bad else None,
        "rank": bad.rank if bad else found.rank,
        "refusal": found.crash.site.exception if found.crash and found.was_refused else "",
        "looks_like_a_bug": found.looks_like_a_bug,
        "place": found.crash.site.place if found.crash else "",
        "calls_missed": found.calls_missed,
    }


def cases_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    counts = [name for name in rows[0] if name.startswith("bytes_") or name in ("first_bad_row", "rank")]
    return pd.DataFrame(rows).astype(dict.fromkeys(counts, "Int64"))


def factor_text(factor: float) -> str:
    """'1/3 of the right one', '4 times the right one'"""
    simple = Fraction(factor).limit_denominator(64)
    if simple.numerator == 1 and simple < 1 and isclose(simple, factor, rel_tol=0.01):
        return f"{factor:.3g} times, or {simple} of the right one"
    return f"{factor:.3g} times the right one"
