"""Reading the text files that people bring, and the tables in them as spreadsheets and scripts save those."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

DELIMITERS = "\t;|,"  # the comma is last, since numbers have commas too

Rows = dict[int, list[str]]  # the cells, by the number of their line


def read_text(path: Path) -> str:
    """With plain line ends."""
    data, encodings = path.read_bytes(), ["utf_8", "utf_16", "cp1252"]  # what editors and spreadsheets save
    if re.search(rb"[\xa1-\xfe]{2}", data):  # GBK would also take any lone accent and the letter after it
        encodings.append("gbk")
    text = from_bytes(data, cp_isolation=encodings, threshold=1, preemptive_behaviour=False).best()
    if text is None:
        raise ValueError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", str(text))


class Table(NamedTuple):
    header: list[str]  # empty where there is none
    rows: Rows  # below the header, without repeats of it


def read_rows(text: str, delimiter: str, **dialect: Any) -> Rows:
    """Without the empty rows, and without the spaces around a cell."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the traffic matrix of many ranks is one long cell
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, **dialect)
    rows = {}
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows[reader.line_num] = cells
    return rows


def below_header(rows: Rows, header_line: int) -> Table:
    """What stands above the header is a title. `header_line` is 0 for a table that has no header."""
    header = rows.get(header_line, [])
    return Table(header, {line: cells for line, cells in rows.items() if line > header_line and cells != header})
