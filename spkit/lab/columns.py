"""The columns of a results table, and what tells one row from another."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from spkit.lab.study import AXES, Row

STATUSES = ("ok", "wrong", "unsupported", "failed")
KEY = ("method", *(axis.name for axis in AXES), "device", "chip", "source")  # and the axes that the row itself names
COLUMNS: dict[str, type] = {
    "method": str, "control": bool, "family": str, **{axis.name: axis.kind for axis in AXES},
    "device": str, "chip": str, "source": str, "axes": str,
    "max_abs_error": float, "tolerance": float, "grad_error": float, "grad_tolerance": float,
    "row_error": float, "row_tolerance": float, "grad_row_error": float, "grad_row_tolerance": float,
    "bytes_predicted": int, "bytes_metered": int, "bytes_wire": int, "bytes_backward": int,
    "calls_metered": int, "calls_missed": int,
    "time_ms": float, "busbw_gb_s": float, "backward_ms": float, "exchange_ms": float, "exchange_gb_s": float,
    "peak_memory_bytes": int, "traffic": str,
    "caveat": str, "reason": str,
    "status": str,  # last, so that a row cut short can be told from a whole one
}  # fmt: skip
# Format 1 had these in every file, and so programs may count on them in every table.
FORMAT_1_EXTRAS: dict[str, type] = {
    "plan": str, "work_imbalance": float, "expert_load": str, "pad_rows_routed": int,
    "top1_agreement": float, "loss": float, "loss_unsharded": float,
}  # fmt: skip
_PANDAS_TYPES: dict[type, Any] = {int: "Int64", float: float, bool: "boolean"}


def is_format_1(names: Iterable[str]) -> bool:
    """By its columns, since a CSV may travel without its JSON file, and may have lost an empty column or two."""
    return {"family", "axes", "row_error", "calls_metered"}.isdisjoint(names)


def plain_cell(value: Any) -> Any:
    """A value as a row stores it: None, a flag, a number, or text on one line."""
    if hasattr(value, "tolist"):  # a tensor, or numpy's
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, default=str, ensure_ascii=False)
    if value is None or isinstance(value, int | float):
        return value
    return re.sub(r"\s*[\r\n\0]\s*", " ", str(getattr(value, "__name__", value))).strip()


def joined(*parts: Row) -> Row:
    """One row from its parts. A study's column must not take the place of another."""
    row: Row = {}
    for part in parts:
        for name, value in part.items():
            if name in ("run", "notebook") or (name in row and cell_text(row[name]) != cell_text(value)):
                raise ValueError(f"A method returned a column {name!r}, a name that spkit uses itself. Rename it.")
        row |= part
    return row


def cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None or value is pd.NA or value != value else str(value)


def own_axes(names: Iterable[str]) -> list[str]:
    """From the `axes` column of some rows."""
    return list(dict.fromkeys(name for cell in names for name in cell.split()))


def key_of(row: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """As text, so that a row is the same before it is saved and after it is read back."""
    names = (*KEY, *sorted(own_axes([row.get("axes") or ""])))
    return tuple((name, key_text(row.get(name))) for name in names)


def key_text(value: Any) -> str:
    """A column of whole numbers may come back as floats."""
    return cell_text(int(value) if isinstance(value, float) and value.is_integer() else value)


class OwnColumns:
    """The columns that a study has added, from the rows seen so far."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._seen: dict[str, set[type]] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        for name, value in row.items():
            if name not in COLUMNS:
                seen = self._seen.setdefault(name, set())
                if value not in (None, ""):  # an empty cell fits any type
                    seen.add(type(value))

    @property
    def kinds(self) -> dict[str, type]:
        """For each, the type that holds all its values."""
        return {name: _widest(seen) if seen else FORMAT_1_EXTRAS.get(name, float) for name, seen in self._seen.items()}


def _widest(kinds: set[type]) -> type:
    if len(kinds) == 1:
        return next(iter(kinds))
    return float if kinds == {int, float} else str


def to_table(rows: Iterable[Row]) -> pd.DataFrame:
    rows = list(rows)
    columns = {}
    for name, kind in (COLUMNS | FORMAT_1_EXTRAS | OwnColumns(rows).kinds).items():
        values = [row.get(name) for row in rows]
        if kind is str:
            columns[name] = pd.Series([cell_text(value) for value in values], dtype=object)
        else:
            dtype = bool if kind is bool and name in COLUMNS else _PANDAS_TYPES[kind]
            columns[name] = pd.Series([None if value == "" else value for value in values], dtype=dtype)
    table = pd.DataFrame(columns)
    table.attrs["methods"] = list(table.method.unique())  # so that each keeps its colour in a part of the table
    return table
