"""The results format: a CSV with a JSON file beside it. Writing rows, and reading those of any release."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from spkit.lab import spreadsheet
from spkit.lab.columns import COLUMNS, FORMAT_1_EXTRAS, STATUSES, cell_text, is_format_1, to_table
from spkit.lab.study import AXES
from spkit.oracle.harness import Row

FORMAT_VERSION = 2
_FORMULA = re.compile(r"['=+\-@\t\r]")  # a spreadsheet would run a cell that starts with one of these, or drop the '
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}


def _guarded(value: Any) -> str:
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else cell_text(value)


def csv_line(row: Mapping[str, Any], columns: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(_guarded(row.get(name)) for name in columns)
    return line.getvalue()


def load_results(*runs: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """One table from result CSVs or folders of them. The columns `run` and `notebook` say where each row is from."""
    paths = [Path(path).expanduser() for run in runs for path in ([run] if isinstance(run, str | Path) else run)]
    files = []
    for path in paths:
        found = list(filter(spreadsheet.holds_results, sorted(path.glob("*.csv")))) if path.is_dir() else [path]
        if not found or not path.exists():
            raise ValueError(f"There are no results at {path}.")
        files += [file.resolve() for file in found]
    if not files:
        raise ValueError("load_results needs at least one CSV file or folder.")
    folders = {file.parent for file in files}
    short = len({folder.name for folder in folders}) == len(folders)
    table = to_table(
        {**row, "run": file.parent.name if short else str(file.parent), "notebook": file.stem}
        for file in dict.fromkeys(files)
        for row in read_rows(file)
    )
    return table if len(table) else table.assign(run="", notebook="")


def read_description(path: Path) -> dict[str, Any]:
    """The JSON file that lies beside a results CSV."""
    try:
        description = json.loads(path.read_bytes())
        version = int(description["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} does not describe spkit results ({error!r}).") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in results format {version}, and this spkit reads {FORMAT_VERSION}. Upgrade spkit."
        )
    return description


def read_rows(path: Path) -> list[Row]:
    described = path.with_suffix(".json")
    own = read_description(described).get("columns", {}) if described.exists() else {}
    kinds = FORMAT_1_EXTRAS | {_guarded(name): _TYPES[kind] for name, kind in own.items()} | COLUMNS
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))  # the traffic matrix of many ranks is long
    try:
        rows = _read_as_written(path, kinds)
    except (ValueError, KeyError):
        rows = spreadsheet.read_rows(path, kinds)
    return [_from_format_1({_unguarded(name): _unguarded(value) for name, value in row.items()}) for row in rows]


def _read_as_written(path: Path, kinds: dict[str, type]) -> list[Row]:
    """Only what `csv_line` writes. What follows the last line end is a row that a kill cut short."""
    data = path.read_bytes()
    whole, _, rest = data.rpartition(b"\n")
    if rest.strip().lower().endswith(tuple(f",{status}".encode() for status in STATUSES)):
        whole = data
    names, *records = csv.reader(io.StringIO(whole.decode(), newline=""))
    if names[-len(COLUMNS) :] != list(COLUMNS):
        raise ValueError("not spkit's header")

    def value(name: str, text: str) -> Any:
        if kinds[name] is str:
            return text
        parsed = None if text == "" else text == "true" if kinds[name] is bool else kinds[name](text)
        if (cell_text(parsed) != text and kinds[name] is not float) or (
            parsed is None and name in spreadsheet.REQUIRED
        ):
            raise ValueError("not as spkit writes it")
        return parsed

    rows = [{name: value(name, text) for name, text in zip(names, record, strict=True)} for record in records]
    if any(row["status"] not in STATUSES for row in rows):
        raise ValueError("not as spkit writes it")
    return rows


def _unguarded(value: Any) -> Any:
    return value[1:] if isinstance(value, str) and value.startswith("'") and _FORMULA.match(value, 1) else value


def _from_format_1(row: Row) -> Row:
    """Format 1 measured everything at the optional axes' defaults, and kept a method's family in its name."""
    defaults = {axis.name: axis.default for axis in AXES if axis.optional}
    if not is_format_1(row):
        return row | {name: default for name, default in defaults.items() if name not in row}
    family = row["method"].partition(": ")[0] if row["dtype"] == "int64" and ": " in row["method"] else ""
    # A column of that name in such a file was the user's own note, and not what was measured.
    notes = {f"{name}_note": row[name] for name in defaults if name in row}
    return {**row, **notes, **defaults, "family": family}
