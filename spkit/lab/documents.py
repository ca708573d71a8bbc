"""The lengths of the user's documents, read from a file, and the packs that are drawn from them."""

import json
import os
import random
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spkit.text.tables import DELIMITERS, below_header, read_rows, read_text
from spkit.text.values import COUNT_UNITS, integer, is_none, items_of, number, without_thousands_marks

_LENGTH_NAMES = re.compile(r"(?<![a-z])(seq|doc|n|num)?(len|length|token)s?(?![a-z])|长度", re.IGNORECASE)
_COUNT_NAMES = ("count", "counts", "freq", "frequency", "percent", "weight")
_TOTAL_NAMES = ("total", "sum", "合计", "总计")
_NUMERIC = re.compile(r"[-+]?\d[\d\W_]*[km]?")  # a cell of one number or several, and so not of a header
_SHOWN = 6


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...] = field(repr=False)
    name: str = ""  # for lengths that spkit brings

    def pack(self, seq_len: int, seed: int) -> list[int]:
        """cu_seqlens for documents drawn with replacement. The last is cut short to fit."""
        chance, bounds = random.Random(seed), [0]
        while bounds[-1] < seq_len:
            bounds.append(min(bounds[-1] + chance.choice(self.lengths), seq_len))
        return bounds

    def __str__(self) -> str:
        """What rows are stored under, so it tells different lengths apart."""
        if self.name:
            return self.name
        if len(self.lengths) <= _SHOWN:
            return f"lengths {' '.join(map(str, self.lengths))}"
        return f"{len(self.lengths)} lengths, CRC {zlib.crc32(repr(self.lengths).encode()):08x}"


def parse_documents(name: str, value: Any) -> list[Documents | None]:
    """Lengths, a file of them, or None for one long document; or a list of such."""
    if isinstance(value, Documents) or value is None:
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        items = value.tolist() if hasattr(value, "tolist") else list(value)
        if all(number(item, COUNT_UNITS) is not None for item in items):
            return [_documents([(name, item) for item in items], name)]
        return list(dict.fromkeys(each for item in items for each in parse_documents(name, item)))
    text = str(value).strip()
    if is_none(value):
        return [None]
    if not os.path.exists(text) and re.fullmatch(r"[\d\s\W_kKmM]*\d[\s\W_kKmM]*", text):
        return [_documents([(name, text)], name)]
    return [_documents(_read_lengths(text), f"{name}: {text}")]


def _documents(cells: list[tuple[str, Any]], source: str) -> Documents:
    """`cells` say where each value is from. Empty documents take no part in a pack."""
    lengths = (integer(where, item, 0, 2**63) for where, cell in cells for item in items_of(where, cell))
    if not (kept := tuple(filter(None, lengths))):
        raise ValueError(f"{source} holds no lengths.")
    return Documents(kept)


def _read_lengths(text: str) -> list[tuple[str, Any]]:
    """Each length in a file, unparsed, with where it stands. `text` is a path, or `path:column` for one of several."""
    path, column = Path(text).expanduser(), None
    if not path.exists() and ":" in text:
        name, column = text.rsplit(":", 1)
        path = Path(name).expanduser()
    try:
        content = read_text(path)
    except OSError as error:
        raise ValueError(
            f"documents: {text!r} is neither lengths nor a file that can be read ({error.strerror})."
        ) from None
    if content.lstrip()[:1] in ("[", "{"):
        return [(f"{path}, entry {n}", value) for n, value in enumerate(_from_json(path, content, column), 1)]
    return [(f"{path}, line {n}", cell) for n, cell in _from_csv(path, content, column)]


def _from_json(path: Path, content: str, column: str | None) -> list[Any]:
    try:
        lines = content.strip().split("\n")
        is_one_a_line = len(lines) > 1 and all(line.startswith("{") and line.endswith("}") for line in lines)
        data = list(map(json.loads, lines)) if is_one_a_line else json.loads(content)
    except ValueError as error:
        raise ValueError(f"documents: {path} cannot be read as JSON: {error}") from None
    if isinstance(data, dict):
        lists = [name for name, value in data.items() if isinstance(value, list | dict)]
        data = data[_pick(path, lists, column)]
        data = list(data.values()) if isinstance(data, dict) else data  # as pandas writes a column
    if data and all(isinstance(record, dict) for record in data):
        name = _pick(path, list(data[0]), column)
        return [record.get(name) for record in data]
    return data


def _from_csv(path: Path, content: str, column: str | None) -> list[tuple[int, str]]:
    text = re.sub(r'(?m)^(#.*|[ \t\xa0,;|"]*)$', "", content)  # comments, and rows of nothing but delimiters
    last_line = re.sub(r'"[^"]*"', "", text.rstrip("\n").rpartition("\n")[2])
    rows = read_rows(text, next((mark for mark in DELIMITERS if mark in last_line), ";"))
    if not rows:
        return []
    start = next((line for line, cells in rows.items() if any(map(_NUMERIC.fullmatch, cells))), max(rows))
    header, rows = below_header(rows, max((line for line in rows if line < start), default=0))
    if rows and rows[max(rows)][0].lower().strip(": ") in _TOTAL_NAMES:
        del rows[max(rows)]

    filled = sorted({index for row in rows.values() for index, cell in enumerate(row) if cell})
    if filled and any(header[filled[-1] :]):
        names = {header[index]: index for index in filled}
        index = names[_pick(path, list(names), column)]
    elif len(filled) == 1 and not column:
        index = filled[0]
    elif len(rows) == 1 and not column:
        return [(start, text.split("\n")[start - 1].replace("|", " "))]
    else:
        raise ValueError(
            f"documents: {path} has rows of {len(filled)} numbers, and no header that names them all. Write one length "
            "a line, without thousands separators, or name the columns."
        )
    return [(line, without_thousands_marks(row[index]) if index < len(row) else "") for line, row in rows.items()]


def _pick(path: Path, names: list[str], column: str | None) -> str:
    if column:
        fitting = [name for name in names if name.lower() == column.strip().lower()]
    else:
        fitting = names if len(names) == 1 else [name for name in names if _LENGTH_NAMES.search(name)]
    if not column and len(names) > 1 and any(name.lower() in _COUNT_NAMES for name in names):
        raise ValueError(
            f"documents: {path} looks like a histogram, and spkit would not weigh its rows. List each document's "
            f"length, or name the column as in {path}:NAME to draw its values evenly."
        )
    if len(fitting) != 1:
        raise ValueError(f"documents: {path} has the columns {names}. Say which holds the lengths, as in {path}:NAME.")
    return fitting[0]
