"""A notebook's verdict: from the rows that its run asked for and measured, to lines that a reader can take in."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from spkit.lab.columns import to_table
from spkit.lab.store import Key, Store
from spkit.lab.study import Point
from spkit.text.display import bytes_text, count_text

WIRE_CHECKED_ABOVE = 2**20  # below, gloo's headers are a visible share
# What a rank's sockets may carry beyond the payload: headers for each peer in each call, and a share of the payload.
_HEADER_BYTES, _WIRE_SLACK = 1024, 0.02


Formula = Callable[[Point], float | None]


class Verdict(NamedTuple):
    ok: bool
    lines: list[str]
    caveats: Sequence[str] = ()  # those of the lines that a reader of "passed" must know
    findings: Sequence[str] = ()  # those that say what was found: any faults, and then the notebook's own

    @property
    def conclusion(self) -> str:
        if self.ok and self.caveats:
            return f"The run passed, with {count_text(len(self.caveats), 'caveat')}."
        return "The run passed." if self.ok else "The run failed."

    def __str__(self) -> str:
        return "\n".join([*self.lines, self.conclusion])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(line)}</li>" for line in self.lines)
        return f"<p><b>{self.conclusion}</b></p><ul class='tex2jax_ignore'>{items}</ul>"


@dataclass
class Ledger:
    """What one run knows of its rows beyond the file."""

    store: Store
    asked: dict[Key, str] = field(default_factory=dict)  # by this run's sweeps, each with its method's name
    measured: set[Key] = field(default_factory=set)  # by this run. The rest were resumed.
    points: dict[Key, Point] = field(default_factory=dict)
    editable: set[str] = field(default_factory=set)  # the names of the user's own methods
    formulas: dict[str, Formula] = field(default_factory=dict)  # by method

    @property
    def missing(self) -> list[Key]:
        return [key for key in self.asked if key not in self.store.rows]

    @property
    def incomplete(self) -> str:
        """In words, or empty. The file may say so of a sweep that an earlier run left."""
        if not self.store.description["unfinished"]:
            return ""
        missing = f"{len(self.missing)} of {count_text(len(self.asked), 'point')}" if self.missing else "some points"
        return f"The run is incomplete: a sweep stopped with {missing} still to measure. Run it again."

    def formula_beside_meter(self, method: str) -> pd.DataFrame:
        rows = []
        for key, point in self.points.items():
            metered = self.store.rows.get(key, {}).get("bytes_metered")
            if self.asked.get(key) == method and metered is not None:
                value = self.formulas[method](point)
                if value is not None:
                    rows.append(
                        (point.world_size, point.seq_len, point.dtype, value, metered, abs(value - metered) < 0.5)
                    )
        return pd.DataFrame(rows, columns=["world_size", "seq_len", "dtype", "formula", "bytes_metered", "equal"])

    def verdict(
        self, findings: Iterable[str], notes: list[str], ok: bool, checks: Mapping[str, Any]
    ) -> tuple[Verdict, list[str]]:
        """On the rows that were asked for, or on all where none was. With it come its lines that count the points."""
        rows = {key: row for key, row in self.store.rows.items() if key in self.asked or not self.asked}
        table = to_table(rows.values()).assign(resumed=[key not in self.measured for key in rows])
        tally, wrong = list(_counts(table)), list(_faults(table, self.editable))
        formulas = {method: self.formula_beside_meter(method).equal for method in self.formulas}
        caveats, of_checks = list(_caveats(table)), [f"{name}: {check.summary}" for name, check in checks.items()]
        own = list(filter(None, findings))
        lines = [*of_checks, self.incomplete, *caveats, *wrong, *own, *(tally or ["No point was measured."])]
        lines += [*_remarks(table), *_formula_lines(formulas), *notes]
        caveats += [f"{name}: {caveat}." for name, check in checks.items() for caveat in check.caveats]
        if others := sorted({row["method"] for key, row in self.store.rows.items() if key not in rows}):
            lines.append(
                f"Left out, since no sweep of this run asked for them: stored rows of {', '.join(others)}. "
                "run.forget(name) deletes a method's rows."
            )
        ok = bool(ok) and not wrong and not self.incomplete and all(equal.all() for equal in formulas.values())
        ok = ok and all(check.ok for check in checks.values())
        missed = _formula_lines({method: equal for method, equal in formulas.items() if not equal.all()})
        found = [*of_checks, self.incomplete, *wrong, *missed, *own]
        return Verdict(ok, list(filter(None, lines)), caveats, list(filter(None, found))), tally


def _counts(table: pd.DataFrame) -> Iterator[str]:
    """The points by status. Those that an earlier run made are counted apart."""
    for (is_resumed, source), rows in table[~table.control].groupby(["resumed", "source"], sort=False):
        statuses = ", ".join(f"{count} {status}" for status, count in rows.status.value_counts().items())
        if is_resumed:
            yield f"{count_text(len(rows), 'resumed point')}, {source} by an earlier run: {statuses}."
        else:
            yield f"{count_text(len(rows), f'{source} point')}: {statuses}."


def _faults(table: pd.DataFrame, editable: Collection[str]) -> Iterator[str]:
    """All that makes a run fail. `editable` names the user's own methods."""
    real = table[~table.control]
    yield from (*_with_status(real, "wrong"), *_with_status(real, "failed"))
    if (real.status == "failed").any():
        yield "A rerun keeps failed rows. To measure one again, delete its row from the CSV."
    for method, rows in real[real.method.isin(editable)].groupby("method", sort=False):
        if rows.status.isin(["wrong", "failed"]).any():
            yield f"If you have since replaced {method}, run.forget({method!r}) deletes its rows."


def _caveats(table: pd.DataFrame) -> Iterator[str]:
    for method, rows in table[table.control].groupby("method", sort=False):
        if (rows.status == "ok").any() and not (rows.status == "wrong").any():
            yield f'The control "{method}" was not caught: these lengths and settings would hide that fault.'
    for (method, caveat), rows in table[~table.control & (table.caveat != "")].groupby(
        ["method", "caveat"], sort=False
    ):
        yield f"{method}, at {count_text(len(rows), 'point')}: {caveat}"


def _remarks(table: pd.DataFrame) -> Iterator[str]:
    real = table[~table.control]
    yield from (*_with_status(real, "unsupported"), *_bytes(real), *_controls(table[table.control]))


def _with_status(real: pd.DataFrame, status: str) -> Iterator[str]:
    for method, rows in real[real.status == status].groupby("method", sort=False):
        first = rows.iloc[0]
        where = f"S = {first.seq_len}, P = {first.world_size}, {first['dtype']}"
        yield f"{method}: {status} at {count_text(len(rows), 'point')}, the first at {where}. {first.reason}"


def _bytes(real: pd.DataFrame) -> Iterator[str]:
    both = real.dropna(subset=["bytes_predicted", "bytes_metered"])
    if len(both):
        equal = (both.bytes_predicted == both.bytes_metered).sum()
        yield f"Metered bytes equal the prediction at {equal} of {count_text(len(both), 'point')}."
    large = real[real.bytes_metered.fillna(0) > WIRE_CHECKED_ABOVE].dropna(subset="bytes_wire")
    if len(large):
        gap = (large.bytes_wire / large.bytes_metered - 1).abs().max()
        yield f"Above 1 MiB, wire bytes are within {gap:.2%} of metered bytes ({count_text(len(large), 'point')})."
    for method, rows in real[real.calls_missed.fillna(0) > 0].groupby("method", sort=False):
        yield (
            f"{method}: the meter's count is incomplete at {count_text(len(rows), 'point')}, and is left empty. Calls "
            "reached the backend unseen, as a functional collective does from another thread."
        )
    counted = real.dropna(subset=["bytes_metered", "bytes_wire", "calls_metered"])
    explained = _WIRE_SLACK * counted.bytes_metered + _HEADER_BYTES * (counted.calls_metered + 1) * counted.world_size
    contradicted = counted[(counted.bytes_wire - counted.bytes_metered).abs() > explained]
    for method, rows in contradicted.groupby("method", sort=False):
        last = rows.iloc[-1]
        yield (
            f"{method}: wire bytes contradict metered bytes at {count_text(len(rows), 'point')}, such as "
            f"{bytes_text(last.bytes_wire)} against {bytes_text(last.bytes_metered)} at S = {last.seq_len}, "
            f"P = {last.world_size}. Something sends past the meter, or the backend's algorithm is not the ideal one."
        )


def _controls(controls: pd.DataFrame) -> Iterator[str]:
    for method, rows in controls.groupby("method", sort=False):
        judged, caught = rows.status.isin(["ok", "wrong"]).sum(), (rows.status == "wrong").sum()
        if not judged:
            yield f'The control "{method}" did not run. {rows.reason.iloc[0]}'
        elif caught:
            yield f'The control "{method}" was caught at {caught} of {count_text(judged, "point")}.'


def _formula_lines(formulas: dict[str, pd.Series]) -> Iterator[str]:
    for method, equal in formulas.items():
        if len(equal):
            yield f"The formula for {method} equals the meter at {equal.sum()} of {count_text(len(equal), 'point')}."
        else:
            yield f"The formula for {method} was not checked, since it covers none of this run's points."
