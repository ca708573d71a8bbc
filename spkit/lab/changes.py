"""What changed between two runs, point by point."""

from collections import defaultdict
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
_SOURCES = ("measured", "emulated", "traced", "predicted")  # from the best evidence down
_WHERE = ("device", "chip", "source")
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

    A point that was predicted and has now run is the same point. So is one that ran on CPU ranks and now on cards: the
    old run is then a rehearsal, whose other points the new one need not repeat.
    """
    ratios = {"error_ratio": error_ratio, "time_ratio": time_ratio}
    error_ratio, time_ratio = (None if value is None else _ratio(name, value) for name, value in ratios.items())
    tables = [run if isinstance(run, pd.DataFrame) else load_results(run) for run in (old, new)]
    # Two single files are compared whatever their names.
    by_notebook = any("notebook" in table and table.notebook.nunique() > 1 for table in tables)
    before, after = (_by_point(table, side, by_notebook) for table, side in zip(tables, ("old", "new")))
    is_rehearsal = _devices(before) == {"cpu"} and bool(_devices(after)) and "cpu" not in _devices(after)
    pairs = _pairs(before, after, is_rehearsal)
    in_both = sum(bool(was and now) for was, now in pairs)
    if not in_both:
        why = _differences(tables[0], tables[1], is_rehearsal)
        raise ValueError(f"The two runs have no point in common, so there is nothing to compare.{why}")

    found = [
        (now or was, change._replace(regression=False) if is_rehearsal and not now else change)
        for was, now in pairs
        for change in _changes(was, now, error_ratio, time_ratio)
    ]
    axes = own_axes(cell for table in tables for cell in table.get("axes", []))
    names = ["notebook", *KEY, *axes, "control"]
    points = to_table({name: row.get(name) for name in names} for row, _ in found).reindex(columns=names)
    changes = pd.DataFrame([change for _, change in found], columns=_Change._fields, dtype=object)
    table = pd.concat([points, changes.astype({"regression": bool})], axis=1)
    table.attrs |= {"points": in_both, "rehearsal": is_rehearsal}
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


def _has_run(row: Row) -> bool:
    return row["source"] in _SOURCES[:2]


def _devices(by_point: dict[Any, Row]) -> set[str]:
    return {row["device"] for row in by_point.values() if _has_run(row)}


def _pairs(before: dict[Any, Row], after: dict[Any, Row], is_rehearsal: bool) -> list[tuple[Row, Row]]:
    """Each old row with the new one of its point, and then the new rows that are left. A missing one is empty."""

    def anywhere(key: Any) -> Any:
        notebook, cells = key
        return notebook, tuple(cell for cell in cells if cell[0] not in _WHERE)

    by_evidence = defaultdict(list)
    for key in sorted(after, key=lambda key: [*_SOURCES, after[key]["source"]].index(after[key]["source"])):
        by_evidence[anywhere(key)].append(key)

    def partner(key: Any, was: Row) -> Any:
        if key in after:
            return key
        for other in by_evidence[anywhere(key)]:
            now = after[other]
            if (is_rehearsal or (_has_run(now) and not _has_run(was))) and was["chip"] in ("", now["chip"]):
                return other
        return None

    partners = {key: partner(key, was) for key, was in before.items()}
    taken = set(partners.values())
    pairs = [(was, after.get(partners[key], {})) for key, was in before.items()]
    return pairs + [({}, now) for key, now in after.items() if key not in taken]


def _differences(old: pd.DataFrame, new: pd.DataFrame, is_rehearsal: bool) -> str:
    names = [name for name in KEY if not (is_rehearsal and name in _WHERE)]
    for name in names if len(old) and len(new) else ():
        ours, theirs = (sorted({str(value) for value in table[name]}) for table in (old, new))
        if not set(ours) & set(theirs):
            return f" {name} was {', '.join(ours)}, and is now {', '.join(theirs)}."
    return ""


def _changes(old: Row, new: Row, error_ratio: float | None, time_ratio: float | None) -> Iterator[_Change]:
    if not (old and new):
        yield _Change("added" if new else "missing", old.get("status"), new.get("status"), regression=not new)
        return
    if _has_run(new) and not _has_run(old):  # what it sent is set against what it was to send
        yield _Change("source", old["source"], new["source"], False)
        old = old | {"bytes_metered": old.get("bytes_predicted"), "bytes_backward": old.get("bytes_backward_predicted")}
    elif _has_run(old) and not _has_run(new):
        yield _Change("source", old["source"], new["source"], False)
        old = old | {"bytes_metered": new.get("bytes_metered"), "bytes_backward": None}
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
