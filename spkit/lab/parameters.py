"""A run's parameters: what each takes, and which of them the running notebook's cells have set."""

import ast
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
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

_HEADING = "# Parameters"  # alone on its line, this starts the cell that papermill injects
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
    "control_lengths": optional(integer),
    "timeout": positive,
    "out_dir": optional(path),
    "overwrite": flag,
    # Of single notebooks, which hand them to Run to be read.
    "planned_seq_len": integer,
    "planned_seq_lens": optional(_lengths),
    "planned_world_sizes": optional(_world_sizes),
    "traced_world_sizes": optional(several(partial(integer, most=MAX_TRACED_RANKS))),
    "grad_seq_lens": optional(_lengths),
    "block_seq_lens": optional(_lengths),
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


def names_assigned(cell: str) -> list[str]:
    from IPython.core.inputtransformer2 import TransformerManager

    names = []
    for statement in ast.parse(TransformerManager().transform_cell(cell)).body:  # magics become plain Python
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            parts = (part for target in targets for part in getattr(target, "elts", [target]))
            names += [part.id for part in parts if isinstance(part, ast.Name)]
    return names


def _namespace() -> dict[str, Any]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.user_ns if shell else {}


def _parameter_cells() -> list[str]:
    """From IPython's history."""
    return [cell for cell in _namespace().get("_ih", []) if cell.startswith(_HEADING)]


def names_set_in_notebook() -> list[str]:
    """The names in the latest parameter cell, which under papermill is the one that it injected.

    papermill itself runs on after a misspelt name, and leaves no other trace of what it was given.
    """
    cells = _parameter_cells()
    return names_assigned(cells[-1]) if cells else []


def notebook_parameters() -> dict[str, Any]:
    """The present value of each name in the notebook's own parameter cell, for `spkit.Run(name, **...)`."""
    cells = [cell for cell in _parameter_cells() if cell.startswith(f"{_HEADING}:")]
    if not cells:
        raise ValueError(
            f"No cell that starts with '{_HEADING}: ...' has been run. Run that cell first. Outside a notebook, pass "
            "the parameters to spkit.Run by name."
        )
    return {name: _namespace()[name] for name in names_assigned(cells[-1])}


def require_declared(names: Iterable[str], declared: Collection[str]) -> None:
    for name in names:
        if name not in declared:
            known = ", ".join(declared)
            raise ValueError(f"There is no parameter {name!r}.{suggestion(name, declared)} The parameters are {known}.")
