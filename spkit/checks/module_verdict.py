"""What `spkit.check_module` returns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from spkit.checks.verdict import Finding, Verdict
from spkit.oracle.crash import Site
from spkit.text.display import bytes_text, count_text, some_text

COLUMNS = ["seq_len", "name", "kind", "status", "error", "tolerance", "excess", "bytes_sent", "note"]


@dataclass(frozen=True)
class ModuleFailure:
    seq_len: int
    status: str
    message: str
    first_divergence: str | None  # a submodule, "" for the module itself, a parameter or a buffer, if known
    cause: str  # empty where the evidence points to none
    part: str = ""  # what is wrong: output, buffer or gradient
    row: int | None = None  # the first bad one, as a position in the whole sequence
    rank: int | None = None
    factor: float | None = None  # where what is wrong is one multiple of the right value
    site: Site | None = None  # of a crash: the exception, phase, file and line
    inside: str | None = None  # the submodule that crashed


@dataclass(frozen=True, repr=False)
class ModuleCheck(Verdict):
    """`table` has a row for each submodule, buffer and gradient at each length, and `cases` one for each length."""

    failures: list[ModuleFailure]  # the shortest first
    cut_inputs: Sequence[str] = ()
    uncut_inputs: Sequence[str] = ()  # whose shape follows S all the same

    @property
    def smallest_failing_len(self) -> int | None:
        return self.failures[0].seq_len if self.failures else None

    @property
    def first_divergence(self) -> str | None:
        """The earliest submodule whose result differs although what came before it agreed, or else the parameter."""
        located = [failure for failure in self.failures if failure.first_divergence is not None]
        # A fault in forward spoils the gradients too, and at some lengths it shows only there.
        in_forward = [failure for failure in located if failure.part == "output"]
        # The longest length goes first, since at the shortest one layout looks like another. A shorter one may still
        # point further inside.
        place = None
        for other in reversed([failure.first_divergence or "" for failure in in_forward or located]):
            if not place or other.startswith(f"{place}."):
                place = other
        return place

    def _remarks(self) -> Iterator[str]:
        if self.failures:
            yield f"Of the lengths tried, the smallest that fails is {self.smallest_failing_len}."
        if self.first_divergence is not None:
            yield f"It first diverges at {place_text(self.first_divergence)}."
        if self.failures and len(self.cut_inputs) > 1:
            yield f"spkit cut {some_text(self.cut_inputs)}. If some should be whole, pass sharded_inputs."
        if self.failures and self.uncut_inputs:
            yield f"Each rank got all of {some_text(self.uncut_inputs)}, whose shape follows S."
        for last in self.cases.dropna(subset="bytes_sent").tail(1).itertuples():
            backward = "" if pd.isna(last.bytes_backward) else f" and {bytes_text(last.bytes_backward)} backward"
            yield f"At S = {last.seq_len} the meter counted {bytes_text(last.bytes_sent)} forward{backward}."
        is_lined_up = (self.table.status != "not lined up").groupby(self.table["name"], sort=False).any()
        if names := [name or "the module itself" for name in is_lined_up.index[~is_lined_up]]:
            yield f"{count_text(len(names), 'submodule')} could not be lined up: {some_text(names)}."
            if self.first_divergence is not None:
                yield "The fault may also be there."

    def _other_lengths(self) -> str:
        tried = self.cases.seq_len[self.cases.status != "unsupported"]
        return f"lengths other than {', '.join(map(str, tried))}"

    def _faults(self) -> Iterator[Finding]:
        alike = defaultdict(list)
        for failure in self.failures:
            if failure.status != "unsupported":
                alike[failure.status, failure.part, failure.first_divergence, failure.site].append(failure)
        for first, *others in alike.values():
            place = first.first_divergence
            where = "" if place is None else f"It first diverges at {place_text(place)}. "
            if place and place in set(self.table["name"][self.table.kind == "submodule"]):
                where += (
                    "The fault is there or in what it is given or reads. It may be further on if that difference is "
                    "meant, as where the caller reorders tokens, or completes or cancels it. "
                )
                if first.part == "gradient":
                    where += "It may also be in a later layer that uses this one's tensors, as through a cache. "
            elif place == "" and self.table["name"][self.table.kind == "submodule"].any():
                where += "The fault may still be inside one, if it is within tolerance there, in pad rows, "
                where += "or in a result that it does not return as a tensor, as one that works in place. "
            elif place and first.part == "gradient":
                where += "The fault may be in a later layer, as in one that lets pad rows into backward. "
            elif place and first.part == "buffer":
                where += "That is where it shows. The fault may be in any layer that feeds it. "
            yield Finding(first.status, 1 + len(others), f"S={first.seq_len}", where + first.message, first.cause)


def place_text(name: str) -> str:
    return name or "the module itself, and at no submodule that spkit could follow"
