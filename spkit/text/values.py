"""Numbers, flags and lists as people type them, in a parameter, on the command line or in a file's cell.

A parser takes the value's name, for its error, and then the value.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from spkit.errors import MAX_POINTS, MAX_SEQ_LEN, one_of

Parser = Callable[[str, Any], Any]

COUNT_UNITS = {"k": 2**10, "m": 2**20}
FLAGS = {  # with the words that spreadsheets write in other languages
    **dict.fromkeys(("true", "yes", "y", "on", "1", "wahr", "vrai", "verdadero", "vero"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0", "falsch", "faux", "falso"), False),
}
_NONE = ("", "none", "null", "~")


def word(value: Any) -> str:
    """In lower case and without quotes, with full-width characters as plain ones."""
    return unicodedata.normalize("NFKC", str(value)).strip().strip("'\"").lower()


def is_none(value: Any) -> bool:
    return word(value) in _NONE


def number(value: Any, units: Mapping[str, int] | None = None, decimal_mark: str = ".") -> Decimal | None:
    """The one grammar: 128, -0.5, 1e3, 1_024 or inf, perhaps with one of `units`. None for what is no number."""
    text = word(value).replace(decimal_mark, ".")
    digits = text.rstrip(ascii_lowercase)
    unit = (units or {}).get(text.removeprefix(digits))
    try:
        found = Decimal(digits) * unit if unit else Decimal(text)
    except ArithmeticError:
        return None
    return None if found.is_nan() else found


def is_whole(found: Decimal) -> bool:
    return found.is_finite() and found == found.to_integral_value()


def without_thousands_marks(text: str, decimal_mark: str = ".") -> str:
    """For a table's cell, within which a separator cannot part two values."""
    marks = "[%s'\u2019\\s]" % ("." if decimal_mark == "," else ",")
    is_grouped = re.fullmatch(rf"[1-9]\d{{0,2}}({marks}\d{{3}})+({re.escape(decimal_mark)}\d*)?", text)
    return re.sub(marks, "", text) if is_grouped else text


def integer(name: str, value: Any, least: int = 1, most: int = MAX_SEQ_LEN) -> int:
    """128, 1e3, 1_024, or 4k and 1M in powers of two."""
    is_ambiguous = re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+|0\d+", word(value))  # YAML cuts [1,024] in two
    if isinstance(value, str) and is_ambiguous:
        raise ValueError(f"{name}: {value!r} is ambiguous. Write numbers without separators or leading zeros.")
    found = number(value, COUNT_UNITS)
    if found is None or found < least or not is_whole(found):
        raise ValueError(f"{name}: {value!r} is not a whole number of at least {least}, such as 128, 1e3 or 4k.")
    if found > most:
        raise ValueError(f"{name}: {value!r} is past the limit of {most:,}.")
    return int(found)


def positive(name: str, value: Any) -> float:
    found = float(number(value) or 0)
    if not 0 < found < 1e9:
        raise ValueError(f"{name}: {value!r} is not a number above 0.")
    return found


def positive_or_zero(name: str, value: Any) -> float:
    return 0 if number(value) == 0 else positive(name, value)


def flag(name: str, value: Any) -> bool:
    if word(value) not in FLAGS:
        raise ValueError(f"{name}: {value!r} is neither true nor false.")
    return FLAGS[word(value)]


def choice(known: Collection[str]) -> Callable[[str, Any], str]:
    return lambda name, value: one_of(name, word(value).replace("-", "_"), known)


def path(name: str, value: Any) -> Path:
    if isinstance(value, bool | Mapping | list | tuple):
        raise ValueError(f"{name}: {value!r} is not a path.")
    return Path(str(value).strip()).expanduser()


def optional(parse: Parser) -> Parser:
    return lambda name, value: None if is_none(value) else parse(name, value)


def several(parse: Parser) -> Callable[[str, Any], list[Any]]:
    """One value, a list, or text that lists them. Repeats count once."""

    def parse_all(name: str, value: Any) -> list[Any]:
        items = list(islice(items_of(name, value), MAX_POINTS + 1))
        if not items:
            raise ValueError(f"{name}: {value!r} is empty. Give at least one value.")
        if len(items) > MAX_POINTS:
            raise ValueError(f"{name} has more than the limit of {MAX_POINTS:,} values.")
        parsed = [parse(name, item) for item in items]
        # Models of one geometry may still be different checkpoints.
        return list({(item, getattr(item, "source", "")): item for item in parsed}.values())

    return parse_all


def items_of(name: str, value: Any) -> Iterator[Any]:
    if getattr(value, "ndim", None) == 0:  # an entry of a tensor, which only seems iterable
        value = value.item()
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        value = ",".join(map(str, value))  # `seq_lens = 32,768` in a cell
    if isinstance(value, str):
        yield from _split(name, value.strip())
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        for item in value:
            yield from items_of(name, item)
    else:
        yield value


def _split(name: str, text: str) -> Iterator[str]:
    def is_path(text: str) -> bool:  # which may hold spaces and commas
        return name == "model" and os.path.exists(os.path.expanduser(text))

    if is_path(text):
        yield text
        return
    bracketed = text[:1] + text[-1:] in ("[]", "()")
    text = unicodedata.normalize("NFKC", text[1:-1] if bracketed else text).replace("、", ",")
    for run in re.findall(r"(?<![\w.,])\d+(?:,\d+)+|\d+ 0\d+", text):
        # 24,576 is a round number in binary, and 576 is not. Of 256,512 it is the parts that are round.
        grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", run) and int(run.replace(",", "")) % 512 == 0
        if (grouped and int(run[-3:]).bit_count() > 1 and not bracketed) or re.search(r"[, ]0\d", run):
            raise ValueError(
                f"{name}: {run!r} is ambiguous, since the separator may part thousands or values. Write a number "
                "without separators, as in 32768 or 32k, and a list in brackets, as in [32, 768]."
            )
    for part in re.split("[,;]", text):
        part = part.strip().strip("'\"")
        yield from [part] if is_path(part) else part.split()


def numbers_or_text(name: str, text: str) -> list[Any]:
    """Text that lists numbers, such as "64,128", as those numbers. Any other is one value."""
    numbers: list[Any] = []
    for item in items_of(name, text):
        if (found := number(item)) is None:
            return [text]
        numbers.append(int(found) if item.lstrip("+-").isdigit() else float(found))
    return numbers
