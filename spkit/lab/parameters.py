"""Parameters as people type them, from papermill, YAML, a notebook cell or the command line, to plain values."""

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from spkit.errors import MAX_TRACED_RANKS, MAX_WORLD_SIZE, suggestion
from spkit.lab.documents import parse_documents
from spkit.lab.study import STUDIED
from spkit.layout.chips import DEVICES, Chip, find_chip
from spkit.layout.padding import ALL_ORDERS
from spkit.layout.problem import float_dtype
from spkit.models import Geometry, find_model
from spkit.text.values import choice, flag, integer, optional, path, positive, several

_lengths = several(integer)
_world_sizes = several(partial(integer, most=MAX_WORLD_SIZE))
PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "seq_lens": _lengths,
    "world_size": _world_sizes,
    "model": several(lambda name, value: find_model(value)),
    "dtype": several(lambda name, value: float_dtype(value, name)),
    "causal": several(flag),
    "order": several(choice(ALL_ORDERS)),
    "batch": several(integer),
    "window": several(optional(integer)),
    "documents": parse_documents,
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
