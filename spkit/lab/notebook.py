"""What the running notebook's parameter cells say, read from IPython's history."""

import ast
import sys
from collections.abc import Collection, Iterable
from typing import Any

from spkit.errors import suggestion

_HEADING = "# Parameters"  # alone on its line, this starts the cell that papermill injects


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
