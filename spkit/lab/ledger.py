"""What one run knows of its rows beyond the file: which it asked for and which it measured. Its verdict follows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pandas as pd

from spkit.lab.columns import to_table
from spkit.lab.store import Key, Store
from spkit.lab.study import Point
from spkit.lab.verdict import Verdict, counts, faults, remarks
from spkit.layout.display import count_text

Formula = Callable[[Point], float | None]


@dataclass
class Ledger:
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

    def verdict(self, findings: Iterable[str], ok: bool) -> tuple[Verdict, list[str]]:
        """On the rows that were asked for, or on all where none was. With it come its lines that count the points."""
        rows = {key: row for key, row in self.store.rows.items() if key in self.asked or not self.asked}
        table = to_table(rows.values()).assign(resumed=[key not in self.measured for key in rows])
        tally, wrong = list(counts(table)), list(faults(table, self.editable))
        formulas = {method: self.formula_beside_meter(method).equal for method in self.formulas}
        lines = [self.incomplete, *(tally or ["No point was measured."]), *wrong, *remarks(table)]
        lines += _formula_lines(formulas)
        if others := sorted({row["method"] for key, row in self.store.rows.items() if key not in rows}):
            lines.append(
                f"Left out, since no sweep of this run asked for them: stored rows of {', '.join(others)}. "
                "run.forget(name) deletes a method's rows."
            )
        ok = bool(ok) and not wrong and not self.incomplete and all(equal.all() for equal in formulas.values())
        return Verdict(ok, [line for line in (*lines, *findings) if line]), tally


def _formula_lines(formulas: dict[str, pd.Series]) -> Iterator[str]:
    for method, equal in formulas.items():
        if len(equal):
            yield f"The formula for {method} equals the meter at {equal.sum()} of {count_text(len(equal), 'point')}."
        else:
            yield f"The formula for {method} was not checked, since it covers none of this run's points."
