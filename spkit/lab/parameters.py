"""Parameters as people type them, from papermill, YAML, a notebook cell or the command line, to plain values."""

import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from spkit.errors import MAX_POINTS, MAX_SEQ_LEN, MAX_TRACED_RANKS, MAX_WORLD_SIZE, one_of, suggestion
from spkit.lab.documents import Documents, read_lengths
from spkit.lab.study import STUDIED
from spkit.layout.chips import DEVICES, Chip, find_chip
from spkit.layout.padding import ALL_ORDERS
from spkit.layout.problem import float_dtype
from spkit.models import Geometry, find_model

_NONE = ("", "none", "null", "~")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}


def _word(value: Any) -> str:
    return str(value).strip().strip("'\"").lower()


def integer(name: str, value: Any, least: int = 1, most: int = MAX_SEQ_LEN) -> int:
    """128, 1e3, 1_024, or 4k and 1M in powers of two."""
    text = _word(value).replace("_", "")
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+|0\d+", text):  # YAML cuts [1,024] in two
        raise ValueError(f"{name}: {value!r} is ambiguous. Write numbers without separators or leading zeros.")
    parts = re.fullmatch(r"\+?(\d+(?:\.\d*)?(?:e\+?\d{1,2})?)([km]?)", text)
    number = Decimal(parts[1]) * {"": 1, "k": 2**10, "m": 2**20}[parts[2]] if parts else None
    if number is None or number < least or number != int(number):
        raise ValueError(f"{name}: {value!r} is not a whole number of at least {least}, such as 128, 1e3 or 4k.")
    if number > most:
        raise ValueError(f"{name}: {value!r} is past the limit of {most:,}.")
    return int(number)


def positive(name: str, value: Any) -> float:
    with suppress(ValueError):
        if 0 < float(_word(value)) < 1e9:
            return float(_word(value))
    raise ValueError(f"{name}: {value!r} is not a number above 0.")


def flag(name: str, value: Any) -> bool:
    if _word(value) not in _FLAGS:
        raise ValueError(f"{name}: {value!r} is neither true nor false.")
    return _FLAGS[_word(value)]


def dtype(name: str, value: Any) -> str:
    return float_dtype(_word(value), name)


def choice(known: Collection[str]) -> Callable[[str, Any], str]:
    return lambda name, value: one_of(name, _word(value).replace("-", "_"), known)


def path(name: str, value: Any) -> Path:
    if isinstance(value, bool | Mapping | list | tuple):
        raise ValueError(f"{name}: {value!r} is not a path.")
    return Path(str(value).strip()).expanduser()


def optional(parse: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if _word(value) in _NONE else parse(name, value)


def several(parse: Callable[[str, Any], Any]) -> Callable[[str, Any], list[Any]]:
    """One value, a list, or text that lists them. Repeats count once."""

    def parse_all(name: str, value: Any) -> list[Any]:
        items = list(islice(_items(name, value), MAX_POINTS + 1))
        if not items:
            raise ValueError(f"{name}: {value!r} is empty. Give at least one value.")
        if len(items) > MAX_POINTS:
            raise ValueError(f"{name} has more than the limit of {MAX_POINTS:,} values.")
        parsed = [parse(name, item) for item in items]
        # Models of one geometry may still be different checkpoints.
        return list({(item, getattr(item, "source", "")): item for item in parsed}.values())

    return parse_all


def _items(name: str, value: Any) -> Iterator[Any]:
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        value = ",".join(map(str, value))  # `seq_lens = 32,768` in a cell
    if isinstance(value, str):
        yield from _split(name, value.strip())
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        for item in value:
            yield from _items(name, item)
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
        grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", run) and int(run.replace(",", "")).bit_count() == 1
        if (grouped and not bracketed) or re.search(r"[, ]0\d", run):
            raise ValueError(
                f"{name}: {run!r} is ambiguous, since the separator may part thousands or values. Write a number "
                "without separators, as in 32768 or 32k, and a list in brackets, as in [32, 768]."
            )
    for part in re.split("[,;]", text):
        part = part.strip().strip("'\"")
        yield from [part] if is_path(part) else part.split()


def own_values(name: str, text: str) -> list[Any]:
    """Text that lists numbers, such as "64,128", as those numbers. Any other is one value."""
    items = list(_split(name, text.strip()))
    with suppress(ValueError):
        return [int(item) if item.lstrip("+-").isdigit() else float(item) for item in items]
    return [text]


def documents(name: str, value: Any) -> list[Documents | None]:
    """Lengths, a file of them, or None for one long document; or a list of such."""
    if isinstance(value, Documents) or value is None:
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        items = value.tolist() if hasattr(value, "tolist") else list(value)
        if all(_is_number(item) for item in items):
            return [_documents([(name, item) for item in items], name)]
        return list(dict.fromkeys(each for item in items for each in documents(name, item)))
    text = str(value).strip()
    if _word(value) in _NONE:
        return [None]
    if not os.path.exists(text) and re.fullmatch(r"[\d\s\W_kKmM]*\d[\s\W_kKmM]*", text):
        return [_documents([(name, text)], name)]
    return [_documents(read_lengths(text), f"{name}: {text}")]


def _is_number(value: Any) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d._e+]*[km]?", _word(value)))


def _documents(cells: list[tuple[str, Any]], source: str) -> Documents:
    """`cells` say where each value is from. Empty documents take no part in a pack."""
    lengths = (integer(where, item, 0, 2**63) for where, cell in cells for item in _items(where, cell))
    if not (kept := tuple(filter(None, lengths))):
        raise ValueError(f"{source} holds no lengths.")
    return Documents(kept)


_lengths = several(integer)
_world_sizes = several(partial(integer, most=MAX_WORLD_SIZE))
PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "seq_lens": _lengths,
    "world_size": _world_sizes,
    "model": several(lambda name, value: find_model(value)),
    "dtype": several(dtype),
    "causal": several(flag),
    "order": several(choice(ALL_ORDERS)),
    "batch": several(integer),
    "window": several(optional(integer)),
    "documents": documents,
    "strategies": several(choice(STUDIED)),
    "device": choice(DEVICES),
    "chip": optional(lambda name, value: find_chip(value)),
    "seed": partial(integer, least=0, most=2**63 - 1),
    "repeats": partial(integer, most=1000),
    "timeout": positive,
    "out_dir": optional(path),
    "overwrite": flag,
    # Of single notebooks, whose released copies hand them to Run to be read.
    "planned_seq_len": integer,
    "planned_world_sizes": _world_sizes,
    "traced_world_sizes": optional(several(partial(integer, most=MAX_TRACED_RANKS))),
    "grad_seq_lens": optional(_lengths),
    "encoder": optional(lambda name, value: find_model(value)),
    "text_file": optional(path),
}


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """Names of the user's own pass through as they are, unless they look like a slip for one of ours."""
    for name in given.keys() - PARSERS.keys():
        if hint := suggestion(name, PARSERS, cutoff=0.8):
            raise ValueError(f"There is no parameter {name!r}.{hint}")
    return {name: PARSERS[name](name, value) if name in PARSERS else value for name, value in given.items()}


def plain(value: Any) -> Any:
    """A parsed value as JSON, with all that would make results differ."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Geometry):
        sizes = f"{value.heads}/{value.kv_heads} heads of {value.head_dim}/{value.v_dim}, hidden {value.hidden_size}"
        return f"{value.name} ({sizes})"
    if isinstance(value, Chip):
        probe = zlib.crc32(repr((value.probed_ranks, sorted(value.worked), sorted(value.failed))).encode())
        return f"{value.name} (probe {probe:08x})" if value.probed_ranks else value.name
    if isinstance(value, Path) and value.is_file():
        return f"{value} (CRC {zlib.crc32(value.read_bytes()):08x})"
    return value if isinstance(value, str | int | float | None) else str(getattr(value, "__name__", value))
