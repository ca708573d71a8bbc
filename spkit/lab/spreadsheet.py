"""Reading a results CSV that a spreadsheet or a person has saved: other delimiters, decimal commas, a title above."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NamedTuple

from spkit.lab.columns import KEY, STATUSES, is_format_1
from spkit.lab.study import OPTIONAL_AXES
from spkit.oracle.harness import Row
from spkit.text.tables import read_text

REQUIRED = (*(name for name in KEY if name not in OPTIONAL_AXES), "control", "status")
_TITLE_LINES = 20  # at most, above the header
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "<na>", "null")
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "wahr", "vrai", "verdadero", "vero"), True),
    **dict.fromkeys(("false", "0", "no", "falsch", "faux", "falso"), False),
}


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]  # as they stand


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find_header(text: str) -> _Header | None:
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in ",;\t|" if "method" in line.lower() else "":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if {"method", "seq_len"} <= set(map(_plain, names)):
                return _Header(number, delimiter, names)
    return None


def holds_results(path: Path) -> bool:
    with suppress(ValueError):
        return _find_header(read_text(path)) is not None
    return False


def read_rows(path: Path, kinds: Mapping[str, type]) -> list[Row]:
    """`kinds` are the types of the known columns. Any other holds numbers if all its cells are, and otherwise text."""
    text = read_text(path)
    if not (header := _find_header(text)):
        raise ValueError(f"{path} is not a CSV of spkit results: no header row names the columns method and seq_len.")
    known = {_plain(name): name for name in kinds}
    names = [name if name in kinds else known.get(_plain(name), name) for name in header.names]
    if missing := [name for name in REQUIRED if name not in names]:
        raise ValueError(f"{path} has no column {missing[0]}.")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}.")
    if is_format_1(names):  # which had no such axes
        kinds = {name: kind for name, kind in kinds.items() if name not in OPTIONAL_AXES}

    records = _records(path, text, header, names)
    marks = _decimal_marks(records.values(), kinds)
    usual = next((mark for name, mark in marks.items() if name in kinds), "," if header.delimiter == ";" else ".")
    rows: dict[int, Row] = {number: {} for number in records}
    for name in filter(None, names):
        mark = marks.get(name, usual)
        kind = kinds.get(name) or _kind_of([record.get(name, "") for record in records.values()], mark)
        for number, record in records.items():
            try:
                rows[number][name] = _value(name, kind, record.get(name, ""), mark)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {name} is {record.get(name, '')!r}, {error}.") from None
    return list(rows.values())


def _records(path: Path, text: str, header: _Header, names: list[str]) -> dict[int, dict[str, str]]:
    """By line number, without empty rows and repeats of the header."""
    body = io.StringIO(text.split("\n", header.line + 1)[-1])
    reader, records = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True), {}
    for cells in reader:
        number, cells = header.line + 1 + reader.line_num, [cell.strip() for cell in cells]
        if any(cells[len(names) :]):
            raise ValueError(f"{path}, line {number}: {len(cells)} cells, under a header of {len(names)}.")
        record = dict(zip(names, cells))
        if any(cells) and _plain(record.get("seq_len", "")) != "seq_len":
            records[number] = record
    if records and not text.endswith("\n") and records[max(records)].get("status", "").lower() not in STATUSES:
        del records[max(records)]  # the writer was killed in the middle of it
    return records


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
        return text
    if text.lower() in _EMPTY and name not in REQUIRED:
        return None
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("which is neither true nor false")
        return _BOOLEANS[text.lower()]
    grouping = "[%s' \xa0\u202f\u2019]" % ("." if mark == "," else ",")
    if re.fullmatch(rf"[1-9]\d{{0,2}}({grouping}\d{{3}})+({re.escape(mark)}\d*)?", text):
        text = re.sub(grouping, "", text)
    try:
        number = Decimal(text.replace(mark, "."))
    except InvalidOperation:
        raise ValueError(f"which is not a number with the decimal mark {mark!r}") from None
    if kind is float:
        return float(number)
    if not math.isfinite(number) or number != int(number):
        raise ValueError("which is not a whole number")
    if int(number.as_tuple().exponent) > 0:
        raise ValueError("which a spreadsheet has rounded. Format the column as a number, and save it again")
    return int(number)
