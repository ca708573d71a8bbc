"""The lengths of the user's documents, read from a file, and the packs that are drawn from them."""

import csv
import json
import os
import random
import re
import reprlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from spkit.text.display import count_text
from spkit.text.tables import DELIMITERS, Rows, read_rows, read_text
from spkit.text.values import COUNT_UNITS, integer, is_none, items_of, number, without_thousands_marks

_LENGTH_NAME = re.compile(r"(?i)(?<![a-z])(?<!cu_)(seq|doc|n|num)?(len|length|token)s?(?![a-z])|长度")
_LIST_NAME = re.compile(r"(?i)(?!cu_).*(len(gth)?s?|sizes?|counts|_tokens|长度)|doc(ument)?s")  # a list may hold ids
_ID_NAME = re.compile(r"(?i)(?<![a-z])(ids?|idx|index|indices|tokens|labels|mask|cu|offsets?|bound\w*)(?![a-z])")
_COUNT_NAME = re.compile(r"(?i)counts?|freq|frequency|percent|weight")
_TOTAL = re.compile(r"(?i)((grand )?total|sum|合计|总计) ?:?")
_NUMERIC = re.compile(r"(?i)[-+]?\d([\d\W_km]|e[-+\d])*|nan")  # a cell of one number or several, and so not of a header
_COMMENT = re.compile(r"#(?!N/A|\S+[!?]$)")  # and not a spreadsheet's error, such as #REF!
_SERIES_HEADER = ["", "0"]  # from pandas, for an index and values that have no name
_SHOWN = 6


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...] = field(repr=False)
    name: str = ""  # for lengths that spkit brings
    source: str = field(default="the list", compare=False)  # or a file's column, with the lines that were left out

    def pack(self, seq_len: int, seed: int) -> list[int]:
        """cu_seqlens for documents drawn with replacement. The last is cut short to fit."""
        chance, bounds = random.Random(seed), [0]
        while bounds[-1] < seq_len:
            bounds.append(min(bounds[-1] + chance.choice(self.lengths), seq_len))
        return bounds

    @property
    def summary(self) -> str:
        count, shortest, longest = count_text(len(self.lengths), "document"), min(self.lengths), max(self.lengths)
        return f"Read {count}, of {shortest:,} to {longest:,} tokens, from {self.name or self.source}."

    def __str__(self) -> str:
        """What rows are stored under, so it tells different lengths apart."""
        if self.name:
            return self.name
        if len(self.lengths) <= _SHOWN:
            return f"lengths {' '.join(map(str, self.lengths))}"
        return f"{len(self.lengths)} lengths, CRC {zlib.crc32(repr(self.lengths).encode()):08x}"


def without_checksum(text: str) -> str:
    return re.sub(r", CRC [0-9a-f]{8}", "", text)


def parse_documents(name: str, value: Any) -> list[Documents | None]:
    """Lengths, a file of them, or None for one long document; or a list of such."""
    if isinstance(value, Documents) or value is None:
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        items = value.tolist() if hasattr(value, "tolist") else list(value)
        if all(number(item, COUNT_UNITS) is not None for item in items):
            return [_documents([(name, item) for item in items], "the list")]
        return list(dict.fromkeys(each for item in items for each in parse_documents(name, item)))
    text = str(value).strip()
    if is_none(value):
        return [None]
    if not os.path.exists(text) and re.fullmatch(r"[\d\s\W_kKmM]*\d[\s\W_kKmM]*", text):
        return [_documents([(name, item) for item in items_of(name, text)], "the list")]
    return [_read(text)]


def _documents(cells: list[tuple[str, Any]], source: str) -> Documents:
    """`cells` say where each value is from. Empty documents take no part in a pack."""
    lengths = [integer(where, value, 0, 2**63) for where, value in cells]
    if not any(lengths):
        raise ValueError(f"documents: {source} holds no lengths.")
    if empty := lengths.count(0):
        source += f", without {empty} of length 0"
    if len(lengths) > 2 and lengths[-1] == sum(lengths[:-1]):
        source += ". The last is the sum of the others: delete it if it is a total"
    return Documents(tuple(filter(None, lengths)), source=source)


class _Table(NamedTuple):
    names: list[str]
    rows: dict[str, list[Any]]  # by where each stands
    remarks: list[str]  # on what was left out or joined


def _read(text: str) -> Documents:
    """From a path, or `path:column`. Each line is read, or named as left out, or quoted in an error."""
    path, column = Path(text).expanduser(), ""
    if not path.exists() and ":" in text:
        file, column = text.rsplit(":", 1)
        path = Path(file).expanduser()
    if not path.exists() or path.is_dir():
        raise ValueError(f"documents: {text!r} is neither lengths nor a file that can be read.")
    content = read_text(path)
    table = (_from_json if re.match(r"\s*[\[{]", content) else _from_csv)(path, content)
    index, cells = _pick(path, table, column.strip()), []
    name = table.names[index]
    # A list in each of many records is most often that record's token ids.
    is_only_list = [type(row[index]) for row in table.rows.values()] == [list] and not _ID_NAME.search(name)
    lists_hold_lengths = bool(column or _LIST_NAME.fullmatch(name) or (name and is_only_list))
    for where, row in table.rows.items():
        value = row[index]
        if not isinstance(value, list | dict):
            cells.append((where, value))
        elif lists_hold_lengths or _is_series(value) or (not name and len(value) == 1):
            cells += [(where, each) for each in (value.values() if isinstance(value, dict) else value)]
        else:
            advice = f"If it holds lengths, pass {path}:{name}." if name else "Write one list of lengths."
            raise ValueError(f"{where}: {name or reprlib.repr(value)!r} may hold ids or offsets. {advice}")
    source = f"column {name!r} of {path}" if name else str(path)
    return _documents(cells, ", ".join([source, *table.remarks]))


def _from_json(path: Path, content: str) -> _Table:
    # One object, or one a line, becomes a list of records with the same line numbers.
    as_list = "[" + re.sub(r"}(?=\s*\n\s*{)", "},", content) + "]" if content.lstrip()[0] == "{" else content
    try:
        entries = json.loads(as_list)
    except json.JSONDecodeError as error:
        line = content.split("\n")[error.lineno - 1]
        raise ValueError(f"{path}, {line[:60]!r} on line {error.lineno}: this is not JSON ({error.msg}).") from None
    records = [entry if isinstance(entry, dict) and not _is_series(entry) else {"": entry} for entry in entries]
    names = list(records[0]) if records else [""]
    if len(records) == 1:  # whose single values only describe its lists
        names = [name for name in names if isinstance(records[0][name], list | dict)] or names
    return _Table(names, {f"{path}, entry {n}": list(map(each.get, names)) for n, each in enumerate(records, 1)}, [])


def _is_series(value: Any) -> bool:
    """As pandas writes one. With other keys, it may be a histogram."""
    return isinstance(value, dict) and set(value) == set(map(str, range(len(value))))


def _from_csv(path: Path, content: str) -> _Table:
    lines = dict(enumerate(content.split("\n"), 1))
    where = {number: f"{path}, {line[:60]!r} on line {number}" for number, line in lines.items()}
    parted = (_rows(content, delimiter) for delimiter in DELIMITERS)
    written = max(parted, key=lambda rows: sum(len(cells) > 1 for cells in rows.values()) / max(len(rows), 1))
    header, rows = _below_header(written)
    spaced = [len(cells) == 1 and " " in cells[0] for cells in rows.values()]
    if any(spaced) and (not header or (all(spaced) and " " in header[0])):  # or the spaces part thousands
        header, rows = _below_header(written := _rows(re.sub(r"\A# ", "", content), " "))  # as np.savetxt heads it
    left_out = [lines[number] for number in written if number not in rows and written[number] != header]
    remarks = [f"leaving out {count_text(len(left_out), 'line')}: {reprlib.repr(left_out)}"] if left_out else []

    if len(rows) == 1 and not any(header[1:]) and (not header or any(spaced) or rows[min(rows)][1:]):  # a list
        items = items_of(where[min(rows)], lines[min(rows)].replace("|", " "))
        return _Table([""], {f"{where[min(rows)]}, entry {n}": [item] for n, item in enumerate(items, 1)}, remarks)
    if any(spaced) and len(header) == 1:
        remarks.append("taking spaces for thousands separators")
    filled = sorted({index for cells in rows.values() for index, cell in enumerate(cells) if cell}) or [0]
    if len(filled) > 1 and not any(header[filled[-1] :]):
        raise ValueError(
            f"{where[max(rows, key=lambda number: len(rows[number]))]}: no header names all these columns. Write one "
            "length a line, without thousands separators, or name the columns."
        )

    def kept(cells: list[str]) -> list[str]:
        return [without_thousands_marks(cells[index]) if index < len(cells) else "" for index in filled]

    return _Table(kept(header), {where[number]: kept(cells) for number, cells in rows.items()}, remarks)


def _rows(content: str, delimiter: str) -> Rows:
    try:
        return read_rows(content, delimiter, strict=True)
    except csv.Error:  # a quote that is never closed would join all the lines after it
        return read_rows(content, delimiter, quoting=csv.QUOTE_NONE)


def _below_header(written: Rows) -> tuple[list[str], Rows]:
    """The header stands before the first number. It is a comment only where there is nothing else."""
    numeric = {line for line, cells in written.items() if any(map(_NUMERIC.fullmatch, cells))}
    rows = {line: cells for line, cells in written.items() if line in numeric or not _COMMENT.match(cells[0])}
    start = 2 if written.get(1) == _SERIES_HEADER else min(numeric, default=max(rows, default=0))
    above = [line for line in rows if line < start] or [line for line in written if line < start]
    # So that a first length that went wrong, such as "n/a", does not pass for the header.
    named = [line for line in above if any(" " not in cell and _LENGTH_NAME.search(cell) for cell in written[line])]
    if named and len(written[named[-1]]) == len(written[above[-1]]):
        above, start = named, named[-1] + 1
    header = written[above[-1]] if above else []
    if len(header) == 1 and header[0][0].isdigit():  # "512 tokens" is a length gone wrong
        header, start = [], above[-1]
    rows = {line: cells for line, cells in rows.items() if line >= start and cells != header}
    if rows and _TOTAL.fullmatch(rows[max(rows)][0]):
        del rows[max(rows)]
    return header, rows


def _pick(path: Path, table: _Table, column: str) -> int:
    names, rows = table.names, list(table.rows.values())
    if column:
        fitting = [index for index, name in enumerate(names) if name.lower() == column.lower()]
    elif len(names) == 1 or names == _SERIES_HEADER:
        return len(names) - 1
    else:
        fitting = [index for index, name in enumerate(names) if _LENGTH_NAME.search(name)]
        # Whatever its columns are called, a histogram has each length once and then a number.
        has_each_once = fitting == [0] and 1 < len(rows) == len({str(row[0]) for row in rows})
        is_tally = has_each_once and all(_NUMERIC.fullmatch(str(row[1])) for row in rows)
        if any(map(_COUNT_NAME.fullmatch, names)) or (is_tally and not _ID_NAME.search(names[1])):
            raise ValueError(
                f"documents: {path} looks like a histogram, and spkit would not weigh its rows. List each document's "
                f"length, or name the column as in {path}:NAME to draw its values evenly."
            )
    if len(fitting) != 1:
        raise ValueError(f"{path} has the columns {names[:20]}. Say which holds the lengths, as in {path}:NAME.")
    return fitting[0]
