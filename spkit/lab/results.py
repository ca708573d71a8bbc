"""The results format, a CSV with a JSON file beside it: as any release wrote it, or as a spreadsheet saved it since."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from spkit.lab.columns import COLUMNS, FORMAT_1_EXTRAS, KEY, STATUSES, cell_text, is_format_1, to_table
from spkit.lab.study import AXES, OPTIONAL_AXES, Row
from spkit.text import tables
from spkit.text.values import FLAGS, is_whole, number, without_thousands_marks

FORMAT_VERSION = 2
FIGURE_DATA = ".data.csv"  # ends the name of a file with one figure's numbers
_FORMULA = re.compile(r"['=+\-@\t\r]")  # a spreadsheet would run a cell that starts with one of these, or drop the '
_REQUIRED = (*(name for name in KEY if name not in OPTIONAL_AXES), "control", "status")
_END_OF_HEADER = b",peak_memory_bytes,traffic,reason,status\n"
_TITLE_LINES = 20  # at most, above the header
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "<na>", "null")
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}


def _guarded(value: Any) -> str:
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else cell_text(value)


def csv_line(row: Mapping[str, Any], columns: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(_guarded(row.get(name)) for name in columns)
    return line.getvalue()


def write_figure_data(path: Path, table: pd.DataFrame) -> None:
    rows = [{name: name for name in table}, *table.to_dict("records")]
    path.write_text("".join(csv_line(row, table.columns) for row in rows), encoding="utf-8")


def load_results(*runs: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """One table from result CSVs or folders of them. The columns `run` and `notebook` say where each row is from."""
    paths = [Path(path).expanduser() for run in runs for path in ([run] if isinstance(run, str | Path) else run)]
    files = []
    for path in paths:
        found = list(filter(_holds_results, sorted(path.glob("*.csv")))) if path.is_dir() else [path]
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
    described = (read_description(path) for file in files if (path := file.with_suffix(".json")).exists())
    first_seen = [method for description in described for method in description.get("methods", [])]
    table.attrs["methods"] = list(dict.fromkeys([*first_seen, *table.method]))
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
    """A column whose type is not known holds numbers if all its cells are, and otherwise text."""
    text = _read_text(path)
    if not (found := _find_header(text)):
        raise ValueError(f"{path} is not a CSV of spkit results: no header row names the columns method and seq_len.")
    delimiter, header_line = found
    header, lines = tables.below_header(tables.read_rows(text, delimiter), header_line)
    kinds = _known_kinds(path)
    names = _column_names(path, header, kinds)
    if is_format_1(names):  # which had no such axes
        kinds = {name: kind for name, kind in kinds.items() if name not in OPTIONAL_AXES}

    records = {}
    for line, cells in lines.items():
        if any(cells[len(names) :]):
            raise ValueError(f"{path}, line {line}: {len(cells)} cells, under a header of {len(names)}.")
        records[line] = dict(zip_longest(names, cells[: len(names)], fillvalue=""))
    if records and not text.endswith("\n") and records[max(records)]["status"].lower() not in STATUSES:
        del records[max(records)]  # the writer was killed in the middle of it

    marks = _decimal_marks(records.values(), kinds)
    usual_mark = next((mark for name, mark in marks.items() if name in kinds), "," if delimiter == ";" else ".")
    rows: dict[int, Row] = {line: {} for line in records}
    for name in filter(None, names):
        mark = marks.get(name, usual_mark)
        kind = kinds.get(name) or _kind_of([record[name] for record in records.values()], mark)
        for line, record in records.items():
            try:
                rows[line][_unguarded(name)] = _value(name, kind, record[name], mark)
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {name} is {record[name]!r}, {error}.") from None
    return list(map(_from_format_1, rows.values()))


def _read_text(path: Path) -> str:
    """spkit's own files are UTF-8, with the last character perhaps cut short. Their encoding is never guessed."""
    data = path.read_bytes()
    if _END_OF_HEADER in data:
        with suppress(UnicodeDecodeError):
            return codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    return tables.read_text(path)


def _holds_results(path: Path) -> bool:
    with suppress(ValueError):
        return not path.name.endswith(FIGURE_DATA) and _find_header(_read_text(path)) is not None
    return False


def _find_header(text: str) -> tuple[str, int] | None:
    """Its delimiter and its line."""
    for line, written in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        for delimiter in tables.DELIMITERS:
            if {"method", "seq_len"} <= set(map(_plain, tables.read_rows(written, delimiter).get(1, []))):
                return delimiter, line
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lower())


def _known_kinds(path: Path) -> dict[str, type]:
    described = path.with_suffix(".json")
    own = read_description(described).get("columns", {}) if described.exists() else {}
    return FORMAT_1_EXTRAS | {_guarded(name): _TYPES[kind] for name, kind in own.items()} | COLUMNS


def _column_names(path: Path, header: list[str], kinds: Mapping[str, type]) -> list[str]:
    """In spkit's own spelling, where someone has made "seq_len" into "Seq Len"."""
    known = {_plain(name): name for name in kinds}
    names = [name if name in kinds else known.get(_plain(name), name) for name in header]
    if missing := [name for name in _REQUIRED if name not in names]:
        raise ValueError(f"{path} has no column {missing[0]}.")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}.")
    return names


def _decimal_marks(records: Iterable[dict[str, str]], kinds: Mapping[str, type]) -> dict[str, str]:
    """By column, the mark of its first number that can be read only one way."""
    marks: dict[str, str] = {}
    for record in records:
        for name, text in record.items():
            if kinds.get(name, float) is float and (
                mark := re.search(r"([.,])(\d\d?|\d{4,}|\d+[eE].*)$|^0([.,])", text)
            ):
                marks.setdefault(name, mark[1] or mark[3])
    return marks


def _kind_of(cells: list[str], mark: str) -> type:
    filled = [cell for cell in cells if cell]
    if filled and all(cell.lower() in ("true", "false") for cell in filled):
        return bool
    if filled and all(re.fullmatch(r"-?(0|[1-9]\d{0,18})", cell) for cell in filled):
        return int
    decimal = rf"-?((0|[1-9]\d{{0,14}})({re.escape(mark)}\d+)?([eE][-+]?\d+)?|inf)"
    return float if filled and all(re.fullmatch(decimal, cell) for cell in filled) else str


def _value(name: str, kind: type, text: str, mark: str) -> Any:
    if name == "status":
        if text.lower() not in STATUSES:
            raise ValueError(f"which is not one of {', '.join(STATUSES)}")
        return text.lower()
    if kind is str:
        return _unguarded(text)
    if text.lower() in _EMPTY and name not in _REQUIRED:
        return None
    if kind is bool:
        if text.lower() not in FLAGS:
            raise ValueError("which is neither true nor false")
        return FLAGS[text.lower()]

    found = number(without_thousands_marks(text, mark), decimal_mark=mark)
    if found is None:
        raise ValueError(f"which is not a number with the decimal mark {mark!r}")
    if kind is float:
        return float(found)
    if not is_whole(found):
        raise ValueError("which is not a whole number")
    if int(found.as_tuple().exponent) > 0:
        raise ValueError("which a spreadsheet has rounded. Format the column as a number, and save it again")
    return int(found)


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _from_format_1(row: Row) -> Row:
    """Format 1 measured everything at the optional axes' defaults, and kept a method's family in its name."""
    defaults = {axis.name: axis.default for axis in AXES if axis.optional}
    if not is_format_1(row):
        return row | {name: default for name, default in defaults.items() if name not in row}
    family = row["method"].partition(": ")[0] if row["dtype"] == "int64" and ": " in row["method"] else ""
    # A column of that name in such a file was the user's own note, and not what was measured.
    notes = {f"{name}_note": row[name] for name in defaults if name in row}
    return {**row, **notes, **defaults, "family": family}
