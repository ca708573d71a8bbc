"""What changed between two runs, point by point."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from spkit.lab.columns import KEY, key_of, own_axes, to_table
from spkit.lab.results import load_results
from spkit.lab.study import Row
from spkit.text.values import positive

Results: TypeAlias = str | Path | pd.DataFrame

_BYTES = ("bytes_metered", "bytes_backward", "bytes_predicted")
_ERRORS = ("max_abs_error", "grad_error", "row_error", "grad_row_error")
_NOTABLE = 2  # with no threshold, an error is listed where it has grown or shrunk by more than this factor


class _Change(NamedTuple):
    what: str  # a column, "missing" or "added"
    old: Any
    new: Any
    regression: bool


def compare(
    old: Results, new: Results, *, error_ratio: float | None = None, time_ratio: float | None = None
) -> pd.DataFrame:
    """A row for each change from `old` to `new`, which are folders, CSV files or tables of results.

    `regression` is true where a point stopped being ok, went missing or sends more bytes; and, where the threshold is
    given, where its error or its time grew by more than that factor. A control's status and errors are no regression.
    """
    ratios = {"error_ratio": error_ratio, "time_ratio": time_ratio}
    error_ratio, time_ratio = (None if value is None else _ratio(name, value) for name, value in ratios.items())
    tables = [run if isinstance(run, pd.DataFrame) else load_results(run) for run in (old, new)]
    # Two single files are compared whatever their names.
    by_notebook = any("notebook" in table and table.notebook.nunique() > 1 for table in tables)
    before, after = (_by_point(table, side, by_notebook) for table, side in zip(tables, ("old", "new")))
    if not before.keys() & after.keys():
        raise ValueError(
            f"The two runs have no point in common, so there is nothing to compare.{_differences(*tables)}"
        )

    found = [
        (before.get(key) or after[key], change)
        for key in before | after
        for change in _changes(before.get(key), after.get(key), error_ratio, time_ratio)
    ]
    axes = own_axes(cell for table in tables for cell in table.get("axes", []))
    names = ["notebook", *KEY, *axes, "control"]
    points = to_table({name: row.get(name) for name in names} for row, _ in found).reindex(columns=names)
    changes = pd.DataFrame([change for _, change in found], columns=_Change._fields, dtype=object)
    table = pd.concat([points, changes.astype({"regression": bool})], axis=1)
    table.attrs["points"] = len(before.keys() & after.keys())
    return table


def _ratio(name: str, value: Any) -> float:
    if (ratio := positive(name, value)) < 1:
        raise ValueError(f"{name} is a factor of at least 1, such as 1.2 for 20% more, not {value!r}.")
    return ratio


def _by_point(table: pd.DataFrame, side: str, by_notebook: bool) -> dict[Any, Row]:
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    by_key = {(row.get("notebook") if by_notebook else None, key_of(row)): row for row in rows}
    if len(by_key) < len(rows):
        raise ValueError(f"The {side} run has some points twice, so it is not one run.")
    return by_key


def _differences(old: pd.DataFrame, new: pd.DataFrame) -> str:
    for name in KEY if len(old) and len(new) else ():
        ours, theirs = (sorted({str(value) for value in table[name]}) for table in (old, new))
        if not set(ours) & set(theirs):
            return f" {name} was {', '.join(ours)}, and is now {', '.join(theirs)}."
    return ""


def _changes(
    old: Row | None, new: Row | None, error_ratio: float | None, time_ratio: float | None
) -> Iterator[_Change]:
    if new is None or old is None:
        statuses = (row and row["status"] for row in (old, new))
        yield _Change("added" if new else "missing", next(statuses), next(statuses), regression=not new)
        return
    is_real = not old["control"]
    if old["status"] != new["status"]:
        yield _Change("status", old["status"], new["status"], is_real and old["status"] == "ok")
    for name in _BYTES:
        was, now = old.get(name), new.get(name)
        is_repeat = name == "bytes_predicted" and new.get("bytes_metered") is not None
        if was != now and not is_repeat:
            if was is not None and now is not None:
                yield _Change(name, was, now, now > was)
            elif was is not None and old["status"] == new["status"]:  # a count that could no longer be had
                yield _Change(name, was, now, False)
    for name, threshold in (*((name, error_ratio) for name in _ERRORS), ("time_ms", time_ratio)):
        was, now, factor = old.get(name), new.get(name), threshold or _NOTABLE
        if was is None or now is None or (name == "time_ms" and not threshold):
            continue
        if now > factor * was or was > factor * now:
            yield _Change(name, was, now, bool(threshold) and is_real and now > was)
