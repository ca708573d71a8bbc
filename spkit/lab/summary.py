"""A notebook's conclusion, computed from its table."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

import pandas as pd

from spkit.layout.display import count_text

WIRE_CHECKED_ABOVE = 2**20  # below, gloo's headers are a visible share


class Verdict(NamedTuple):
    ok: bool
    lines: list[str]

    @classmethod
    def of(cls, table: pd.DataFrame, findings: Iterable[str], ok: bool) -> "Verdict":
        real = table[~table.control]
        ok = bool(ok) and not real.status.isin(["wrong", "failed"]).any()
        return cls(ok, [*_points(real), *_bytes(real), *_controls(table[table.control]), *filter(None, findings)])

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def _repr_html_(self) -> str:
        return "<ul class='tex2jax_ignore'>" + "".join(f"<li>{escape(line)}</li>" for line in self.lines) + "</ul>"


def _points(real: pd.DataFrame) -> Iterator[str]:
    for source, rows in real.groupby("source", sort=False):
        counts = ", ".join(f"{count} {status}" for status, count in rows.status.value_counts().items())
        yield f"{count_text(len(rows), f'{source} point')}: {counts}."
    for status in ("wrong", "failed", "unsupported"):
        for method, rows in real[real.status == status].groupby("method", sort=False):
            first = rows.iloc[0]
            where = f"S = {first.seq_len}, P = {first.world_size}, {first['dtype']}"
            yield f"{method}: {status} at {count_text(len(rows), 'point')}, the first at {where}. {first.reason}"
    if (real.status == "failed").any():
        yield "A rerun keeps failed rows. To measure one again, delete its row from the CSV."


def _bytes(real: pd.DataFrame) -> Iterator[str]:
    both = real.dropna(subset=["bytes_predicted", "bytes_metered"])
    if len(both):
        equal = (both.bytes_predicted == both.bytes_metered).sum()
        yield f"Metered bytes equal the prediction at {equal} of {count_text(len(both), 'point')}."
    large = real[real.bytes_metered.fillna(0) > WIRE_CHECKED_ABOVE].dropna(subset="bytes_wire")
    if len(large):
        gap = (large.bytes_wire / large.bytes_metered - 1).abs().max()
        yield f"Above 1 MiB, wire bytes are within {gap:.2%} of metered bytes ({count_text(len(large), 'point')})."


def _controls(controls: pd.DataFrame) -> Iterator[str]:
    for method, rows in controls.groupby("method", sort=False):
        judged, caught = rows.status.isin(["ok", "wrong"]).sum(), (rows.status == "wrong").sum()
        if not judged:
            yield f'The control "{method}" did not run. {rows.reason.iloc[0]}'
        elif caught:
            yield f'The control "{method}" was caught at {caught} of {count_text(judged, "point")}.'
        else:
            yield f'The control "{method}" was not caught: these lengths and settings would hide that fault.'
