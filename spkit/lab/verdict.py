"""Verdicts: on one point, from its errors, and on a notebook, from its table."""

from collections.abc import Collection, Iterable, Iterator
from html import escape
from math import inf
from typing import NamedTuple

import pandas as pd

from spkit.lab.comparison import Comparison
from spkit.layout.display import bytes_text, count_text

WIRE_CHECKED_ABOVE = 2**20  # below, gloo's headers are a visible share
# What a rank's sockets may carry beyond the payload: headers for each peer in each call, and a share of the payload.
_HEADER_BYTES, _WIRE_SLACK = 1024, 0.02


class Errors(NamedTuple):
    """The worst errors of a point's outputs and of its gradients. An exact method needs only the first two."""

    max_abs_error: float
    tolerance: float
    grad_error: float | None = None
    grad_tolerance: float | None = None
    row_error: float | None = None
    row_tolerance: float | None = None
    grad_row_error: float | None = None
    grad_row_tolerance: float | None = None
    comparisons: tuple[Comparison, ...] = ()  # what the numbers come from

    @classmethod
    def of(cls, comparisons: Iterable[Comparison]) -> "Errors":
        comparisons = tuple(comparisons)
        numbers: dict[str, float] = {}
        for kind, names in _COLUMNS_OF.items():
            if found := [c for c in comparisons if c.part.kind == kind]:
                # Only float64's rows have an absolute error, but no row may be anything but finite.
                error = max(c.error for c in found if c.tolerance is not None or c.error == inf)
                tolerance = max(c.tolerance or 0.0 for c in found)
                worst = max(found, key=lambda c: c.row_error / c.row_tolerance)
                numbers |= dict(zip(names, (error, tolerance, worst.row_error, worst.row_tolerance)))
        return cls(**numbers, comparisons=comparisons)

    @property
    def columns(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for names in _COLUMNS_OF.values() for name in names}

    @property
    def first_bad(self) -> Comparison | None:
        """The first output that is wrong, or failing that the first gradient, at its first bad row."""
        for kind in _COLUMNS_OF:
            if bad := [c for c in self.comparisons if c.part.kind == kind and not c.ok]:
                return min((c for c in bad if c.part == bad[0].part), key=lambda c: c.row or 0)
        return None

    @property
    def faults(self) -> list[str]:
        if self.comparisons:
            return [str(self.first_bad)] if self.first_bad else []
        parts = {"output": (self.max_abs_error, self.tolerance), "gradient": (self.grad_error, self.grad_tolerance)}
        return [
            f"The {part} error {error:.3g} is above the tolerance {limit:.3g}."
            for part, (error, limit) in parts.items()
            if error is not None and limit is not None and not error <= limit
        ]

    @property
    def ok(self) -> bool:
        return not self.faults


_COLUMNS_OF = {
    "output": ("max_abs_error", "tolerance", "row_error", "row_tolerance"),
    "gradient": ("grad_error", "grad_tolerance", "grad_row_error", "grad_row_tolerance"),
}


class Verdict(NamedTuple):
    ok: bool
    lines: list[str]

    @property
    def conclusion(self) -> str:
        return "The run passed." if self.ok else "The run failed."

    def __str__(self) -> str:
        return "\n".join([*self.lines, self.conclusion])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(line)}</li>" for line in self.lines)
        return f"<ul class='tex2jax_ignore'>{items}</ul><p><b>{self.conclusion}</b></p>"


def counts(table: pd.DataFrame) -> Iterator[str]:
    """The points by status. Those that an earlier run made are counted apart."""
    for (is_resumed, source), rows in table[~table.control].groupby(["resumed", "source"], sort=False):
        statuses = ", ".join(f"{count} {status}" for status, count in rows.status.value_counts().items())
        if is_resumed:
            yield f"{count_text(len(rows), 'resumed point')}, {source} by an earlier run: {statuses}."
        else:
            yield f"{count_text(len(rows), f'{source} point')}: {statuses}."


def faults(table: pd.DataFrame, editable: Collection[str]) -> Iterator[str]:
    """All that makes a run fail. `editable` names the user's own methods."""
    real = table[~table.control]
    yield from (*_with_status(real, "wrong"), *_with_status(real, "failed"))
    if (real.status == "failed").any():
        yield "A rerun keeps failed rows. To measure one again, delete its row from the CSV."
    for method, rows in real[real.method.isin(editable)].groupby("method", sort=False):
        if rows.status.isin(["wrong", "failed"]).any():
            yield f"If you have since replaced {method}, run.forget({method!r}) deletes its rows."


def remarks(table: pd.DataFrame) -> Iterator[str]:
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
        else:
            yield f'The control "{method}" was not caught: these lengths and settings would hide that fault.'
