"""The results table: its columns, and reading it back, even after a spreadsheet has saved it."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import pandas as pd

FORMAT_VERSION = 1
STATUSES = ("ok", "wrong", "unsupported", "failed")
COLUMNS: dict[str, type] = {
    "method": str, "control": bool, "model": str, "world_size": int, "seq_len": int, "dtype": str, "causal": bool,
    "order": str, "device": str, "chip": str, "source": str,
    "max_abs_error": float, "tolerance": float, "grad_error": float, "grad_tolerance": float,
    "row_error": float, "row_tolerance": float, "grad_row_error": float, "grad_row_tolerance": float,
    "bytes_predicted": int, "bytes_metered": int, "bytes_wire": int, "bytes_backward": int,
    "calls_metered": int, "calls_missed": int,
    "time_ms": float, "busbw_gb_s": float, "peak_memory_bytes": int, "traffic": str, "plan": str,
    "work_imbalance": float, "expert_load": str, "pad_rows_routed": int,
    "top1_agreement": float, "loss": float, "loss_unsharded": float,
    "reason": str,
    "status": str,  # last, so that a row cut short can be told from a whole one
}  # fmt: skip
KEY = ("method", "model", "world_size", "seq_len", "dtype", "causal", "order", "device", "chip", "source")

Row = dict[str, Any]

_FORMULA = re.compile(r"['=+\-@\t\r]")  # a spreadsheet would run a cell that starts with one of these, or drop the '
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "wahr", "vrai", "verdadero", "vero"), True),
    **dict.fromkeys(("false", "0", "no", "falsch", "faux", "falso"), False),
}


def on_one_line(row: Row) -> Row:
    return {k: re.sub(r"\s*[\r\n\0]\s*", " ", v).strip() if isinstance(v, str) else v for k, v in row.items()}


def csv_line(row: Mapping[str, Any], columns: Iterable[str] = COLUMNS) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, bool):
            return str(value).lower()
        return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value

    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cell(row.get(name)) for name in columns)
    return line.getvalue()


def to_table(rows: Iterable[Row], *more_columns: str) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), dtype=object)
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table, *more_columns])))
    for name, kind in COLUMNS.items():
        column = table[name].astype(object)
        table[name] = (
            column.where(column.notna(), "") if kind is str else column.astype("Int64" if kind is int else kind)
        )
    return table


def load_results(*runs: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """One table from result CSVs or folders of them. The columns `run` and `notebook` say where each row is from."""
    paths = [Path(path).expanduser() for run in runs for path in ([run] if isinstance(run, str | Path) else run)]
    files = []
    for path in paths:
        found = (
            [file for file in sorted(path.glob("*.csv")) if _find_header(read_text(file, guess=True))]
            if path.is_dir()
            else [path]
        )
        if not found or not path.exists():
            raise ValueError(f"There are no results at {path}.")
        files += [file.resolve() for file in found]
    if not files:
        raise ValueError("load_results needs at least one CSV file or folder.")
    folders = {file.parent for file in files}
    short = len({folder.name for folder in folders}) == len(folders)
    rows = (
        {**row, "run": file.parent.name if short else str(file.parent), "notebook": file.stem}
        for file in dict.fromkeys(files)
        for row in read_rows(file)
    )
    return to_table(rows, "run", "notebook")


def read_text(path: Path, *, guess: bool = False) -> str:
    """A text file in the encodings that editors and spreadsheets save, with plain line ends."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        if not guess and re.search(rb"[\x80-\xff]{4}", data):  # Western text has no such runs
            raise ValueError(f"{path} is in an encoding that cannot be told, such as GBK. Save it as UTF-8.") from None
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n|\r", "\n", text)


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


def _find_header(text: str) -> tuple[int, str, list[str]] | None:
    """The header's line number, its delimiter and its names. A title may stand above it."""
    for number, line in enumerate(text.split("\n", 20)[:20]):
        for delimiter in ",;\t|":
            names = [re.sub(r"[\s-]+", "_", name.strip(' "\xa0').lower()) for name in line.split(delimiter)]
            if {"method", "seq_len"} <= set(names):
                return number, delimiter, names
    return None


def read_rows(path: Path) -> list[Row]:
    if path.with_suffix(".json").exists():
        read_description(path.with_suffix(".json"))
    text = read_text(path)
    if not (header := _find_header(text)):
        raise ValueError(f"{path} is not a CSV of spkit results: no header row names the columns method and seq_len.")
    start, delimiter, names = header
    if missing := [name for name in (*KEY, "control", "status") if name not in names]:
        raise ValueError(f"{path} has no column {missing[0]}.")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}.")

    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the traffic matrix of many ranks is long
    reader = csv.reader(io.StringIO(text.split("\n", start + 1)[-1]), delimiter=delimiter, skipinitialspace=True)
    numbered = ((start + 1 + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    lines = {number: cells for number, cells in numbered if any(cells)}
    records = {n: dict(zip(names, cells)) for n, cells in lines.items() if cells[0].lower() != names[0] or not names[0]}
    if records and not text.endswith("\n") and records[max(records)].get("status", "").lower() not in STATUSES:
        del records[max(records)]  # the writer was killed in the middle of it
    marks = _decimal_marks(records.values())
    usual = next(iter(marks.values()), "," if delimiter == ";" else ".")

    rows = []
    for number, record in records.items():
        if any(lines[number][len(names) :]):
            raise ValueError(f"{path}, line {number}: {len(lines[number])} cells, under a header of {len(names)}.")
        row = {}
        for name in filter(None, names):
            try:
                row[name] = _value(name, record.get(name, ""), marks.get(name, usual))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {name} is {record.get(name, '')!r}, {error}.") from None
        rows.append(row)
    return rows


def _decimal_marks(records: Iterable[dict[str, str]]) -> dict[str, str]:
    """By column, the mark of its first number that can be read only one way."""
    marks: dict[str, str] = {}
    for record in records:
        for name, text in record.items():
            if COLUMNS.get(name) is float and (mark := re.search(r"([.,])(\d\d?|\d{4,}|\d+[eE].*)$|^0([.,])", text)):
                marks.setdefault(name, mark[1] or mark[3])
    return marks


def _value(name: str, text: str, mark: str) -> Any:
    kind = COLUMNS.get(name, str)
    if name == "status":
        if text.lower() not in STATUSES:
            raise ValueError(f"which is not one of {', '.join(STATUSES)}")
        return text.lower()
    if kind is str:
        return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("which is neither true nor false")
        return _BOOLEANS[text.lower()]
    if text.lower() in ("", "nan", "na", "n/a", "#n/a", "<na>", "null") and name not in KEY:
        return None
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
